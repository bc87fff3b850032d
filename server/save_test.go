package server_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

func TestSavesComeBackAsTheyWere(t *testing.T) {
	h := start(t, server.Config{MemoryBudget: 4 << 20})
	h.createSaved("run", nil)
	states := map[uint64]blobs{
		0:   {},
		7:   {"large": blob(1, 9<<20+13), "small": blob(2, 5), "empty": {}},
		8:   {"small": blob(3, 700), "new": blob(4, 4<<20)},
		900: {"large": blob(1, 9<<20+13)},
	}
	for _, step := range []uint64{7, 8, 900} {
		assert.Equal(t, step, h.save("run", step, states[step]).GetPosition().GetStep())
	}
	h.restart()
	assert.Equal(t, []uint64{0, 7, 8, 900}, h.keptSaves())
	for step, want := range states {
		h.requireSaved("run", atStep(step), want)
	}
	_, err := h.tryLoad("run", atStep(800))
	assert.Equal(t, "900", refused(t, err, "STEP_NOT_KEPT", "was not saved")["nearest"])
	assert.Empty(t, h.verify("run").GetProblems())

	h.save("run", 900, states[8], &pb.SaveRequest{Commit: &pb.SaveCommit{Extra: []byte("again")}})
	h.restart()
	h.requireSaved("run", atStep(900), states[8])
	assert.Equal(t, "again", string(h.state("run", nil).GetExtra()))
}

func TestUnchangedBlocksAreStoredAndSentOnce(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	frozen := blob(1, 6<<20)
	first := h.save("run", 1, blobs{"frozen": frozen, "trained": blob(2, 40_000)})
	h.restart()

	edited := slices.Clone(frozen)
	edited[5<<20]++
	second := blobs{"frozen": frozen, "trained": blob(3, 40_000)}
	assert.Less(t, h.save("run", 2, second).GetWrittenBytes(), uint64(45_000))
	assert.Less(t, partBytes(t, h.config.Data), int64(6<<20+90_000))

	var checksums []byte
	for block := range slices.Chunk(frozen, 4<<20) {
		sum := xxh3.Hash128(block).Bytes()
		checksums = append(checksums, sum[:]...)
	}
	ask := func(previous string, hint func(*pb.SavedTensor)) []uint32 {
		header, tensor := saveHeader("run", 2, 3), byteTensor("frozen", frozen)
		header.Previous = previous
		hint(tensor)
		response, err := h.trySave(&pb.SaveRequest{Header: header, Tensors: []*pb.SavedTensor{tensor}, Ask: true})
		require.NoError(t, err)
		return response.GetWanted().GetTensors()
	}
	head, _, err := h.tryRead(&pb.LoadRequest{Session: "run"})
	require.NoError(t, err)
	assert.Empty(t, ask("", func(t *pb.SavedTensor) { t.Checksums = checksums }))
	assert.Empty(t, ask(head.GetContent(), func(t *pb.SavedTensor) { t.Unchanged = true }))
	assert.Equal(t, []uint32{0}, ask(first.GetContent(), func(t *pb.SavedTensor) { t.Unchanged = true }))

	requests := blobs{"frozen": edited}.requests(saveHeader("run", 2, 3))
	requests[0].Tensors[0].Checksums = checksums
	_, err = h.trySave(append(requests, commitRequest())...)
	refused(t, err, "INVALID", "do not match the checksums")
	assert.EqualValues(t, 2<<20, h.save("run", 3, blobs{"frozen": edited}).GetWrittenBytes())
	h.requireSaved("run", atStep(2), second)
	h.requireSaved("run", nil, blobs{"frozen": edited})
}

func TestARefusedSaveChangesNothing(t *testing.T) {
	h := start(t, server.Config{MaxTensors: 3, MaxSessionBytes: 20 << 20})
	h.createSaved("run", nil)
	h.create("stepped", vector("momentum", 0.5, 0.5, 4))
	kept := blobs{"w": blob(1, 100)}
	h.save("run", 5, kept)
	h.checkpoint("run", "taken")
	files := partFiles(t, h.config.Data)

	large := blobs{"w": blob(2, 5<<20)}
	whole := func(header *pb.SaveHeader, last ...*pb.SaveRequest) []*pb.SaveRequest {
		return slices.Concat(large.requests(header), last, []*pb.SaveRequest{commitRequest()})
	}
	header := saveHeader("run", 5, 6)
	listing := func(tensors ...*pb.SavedTensor) []*pb.SaveRequest {
		return []*pb.SaveRequest{{Header: header, Tensors: tensors, Commit: &pb.SaveCommit{}}}
	}
	metric := func(steps ...uint64) *pb.SaveRequest {
		return &pb.SaveRequest{Metrics: []*pb.MetricSeries{{Name: "loss", Steps: steps, Values: make([]float64, len(steps))}}}
	}
	committing := func(commit *pb.SaveCommit) []*pb.SaveRequest { return whole(header, &pb.SaveRequest{Commit: commit}) }
	shaped := func(dtype pb.DType, shape ...uint64) *pb.SavedTensor {
		return &pb.SavedTensor{Name: "w", Dtype: dtype, Shape: shape}
	}
	for _, c := range []struct {
		reason, words string
		requests      []*pb.SaveRequest
	}{
		{"STALE_STEP", "load its state again", whole(saveHeader("run", 4, 6))},
		{"TIMELINE_CHANGED", "new timeline", whole(&pb.SaveHeader{Session: "run", After: &pb.Position{Step: 5, Timeline: "old"}, Step: 6})},
		{"INVALID", "rewind it", whole(saveHeader("run", 5, 4))},
		{"INVALID", "2^53", whole(saveHeader("run", 5, math.MaxUint64))},
		{"INVALID", "advances by steps", whole(saveHeader("stepped", 0, 1))},
		{"SESSION_NOT_FOUND", "absent", whole(saveHeader("absent", 0, 1))},
		{"INVALID", "ended before", large.requests(header)},
		{"INVALID", "but 1000003 were sent", append(large.requests(header)[:2], commitRequest())},
		{"INVALID", "beyond", whole(header, &pb.SaveRequest{Data: []byte{1}})},
		{"INVALID", "must ascend", whole(header, metric(6, 5))},
		{"INVALID", "from 5 to 6", whole(header, metric(7))},
		{"INVALID", "begins with a header", []*pb.SaveRequest{commitRequest()}},
		{"INVALID", "twice", []*pb.SaveRequest{{Header: header, Tensors: []*pb.SavedTensor{byteTensor("w", []byte{1}), byteTensor("w", []byte{1})}, Data: []byte{1, 2}, Commit: &pb.SaveCommit{}}}},
		{"INVALID", "reserved", listing(byteTensor("optstate/x", nil))},
		{"INVALID", "unknown type", listing(shaped(99))},
		{"INVALID", "whole number of bytes", listing(shaped(pb.DType_D_TYPE_FLOAT4_E2M1FN, 3))},
		{"LIMIT", "any limit", listing(shaped(pb.DType_D_TYPE_UINT8, 1<<40, 1<<40))},
		{"LIMIT", "blocks", listing(shaped(pb.DType_D_TYPE_UINT8, 1<<50))},
		{"LIMIT", "--max-session-bytes", listing(shaped(pb.DType_D_TYPE_UINT8, 21<<20))},
		{"LIMIT", "--max-tensors", listing(byteTensor("a", nil), byteTensor("b", nil), byteTensor("c", nil), byteTensor("d", nil))},
		{"LIMIT", "harness state", committing(&pb.SaveCommit{Extra: make([]byte, 1<<20+1)})},
		{"CHECKPOINT_EXISTS", "taken", committing(&pb.SaveCommit{Checkpoints: []*pb.NewCheckpoint{{Name: "taken"}}})},
		{"INVALID", "not a contribution", committing(&pb.SaveCommit{Contributions: []string{"../x"}})},
		{"INVALID", "handed none", whole(&pb.SaveHeader{Session: "run", After: header.GetAfter(), Step: 6, Shared: true})},
	} {
		_, err := h.trySave(c.requests...)
		refused(t, err, c.reason, c.words)
	}
	_, err := h.tryStep(&pb.StepHeader{Session: "run", Step: 5})
	refused(t, err, "INVALID", "takes saves")
	_, err = h.tryUpload(&pb.UploadStateRequest{Session: "run", State: vector("momentum", 0.5, 0.5, 4)})
	refused(t, err, "INVALID", "steps or saves")
	_, err = h.tryCreate(&pb.CreateSessionRequest{Session: "stepped", State: &pb.State{Rule: "none"}, Resume: true})
	refused(t, err, "RESUME_MISMATCH", "momentum")
	_, err = h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 5})
	refused(t, err, "INVALID", "no rule")

	h.requireSaved("run", nil, kept)
	assert.Equal(t, files, partFiles(t, h.config.Data))
}

func TestASaveIsAppliedOnce(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	header := saveHeader("run", 0, 3)
	header.Id = id("w", 1)
	try := func(b blobs) (*pb.SaveResponse, error) {
		return h.trySave(append(b.requests(header), commitRequest())...)
	}
	first, later := blobs{"w": blob(1, 100)}, blobs{"w": blob(2, 100)}

	// A try that has stalled is in nobody's way, and counts for nothing once another has committed.
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stalled := h.openSave(ctx, later.requests(saveHeader("run", 0, 9))...)
	response, err := try(first)
	require.NoError(t, err)
	assert.False(t, response.GetSaved().GetRepeated())
	_ = stalled.Send(commitRequest())
	_, err = stalled.Recv()
	refused(t, err, "STALE_STEP")

	h.save("run", 4, later)
	h.restart()
	response, err = try(first)
	require.NoError(t, err)
	assert.True(t, response.GetSaved().GetRepeated())
	assert.EqualValues(t, 3, response.GetSaved().GetPosition().GetStep())
	_, err = try(later)
	refused(t, err, "REQUEST_REUSED")
	h.requireSaved("run", nil, later)
}

func TestRetentionThinsSaves(t *testing.T) {
	const size = 64 << 10
	h := start(t, server.Config{})
	h.createSaved("run", &pb.Retention{Bytes: new(uint64(9 * size))})
	at := func(step uint64) blobs { return blobs{"frozen": blob(0, size), "w": blob(step, size)} }
	for step := uint64(1); step <= 100; step++ {
		commit := &pb.SaveCommit{}
		if step == 37 {
			commit.Checkpoints = []*pb.NewCheckpoint{{Name: "good"}}
		}
		h.save("run", step, at(step), &pb.SaveRequest{Commit: commit})
	}
	h.restart()
	kept := h.keptSaves()
	assert.Subset(t, kept, []uint64{0, 37, 99, 100})
	assert.Less(t, len(kept), 11)
	assert.Greater(t, kept[len(kept)-4], uint64(80), "dense near the present: %v", kept)
	for _, step := range kept[1:] {
		h.requireSaved("run", atStep(step), at(step))
	}
	assert.Empty(t, h.verify("run").GetProblems())
	assert.LessOrEqual(t, partBytes(t, h.config.Data), int64(10*size))
	assert.Greater(t, h.show("run").GetStoredBytes(), uint64(9*size))

	_, err := h.UpdateSession(h.ctx, &pb.UpdateSessionRequest{Session: "run", Retention: &pb.Retention{Bytes: new(uint64(0))}})
	require.NoError(t, err)
	assert.Equal(t, []uint64{37, 99, 100}, h.keptSaves())
	assert.EqualValues(t, 5*size, partBytes(t, h.config.Data), "the first save's part holds the frozen tensor")

	h.rewind("run", atCheckpoint("good"))
	h.save("run", 38, at(1038))
	h.requireSaved("run", atStep(37), at(37))
	h.requireSaved("run", atCheckpoint(h.show("run").GetCheckpoints()[1].GetName()), at(100))
	assert.Equal(t, []uint64{37, 38}, h.keptSaves())
}

func TestTensorsThatStopChangingDoNotHoardRoom(t *testing.T) {
	const size, count = 128 << 10, 32
	h := start(t, server.Config{})
	h.createSaved("run", &pb.Retention{Bytes: new(uint64(0))})
	state := blobs{}
	for step := range uint64(count) {
		for i := step; i < count; i++ {
			state[string(rune('A'+i))] = blob(step*count+i, size)
		}
		h.save("run", step+1, state)
	}
	h.restart()
	h.requireSaved("run", nil, state)
	assert.Less(t, h.show("run").GetStoredBytes(), uint64(40<<20), "all parts together have 66 MiB")
}

func TestSavedSessionsForkExportAndImport(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	state := blobs{"w": blob(1, 5<<20), "none": {}, "n": blob(2, 3)}
	h.save("run", 10, state, &pb.SaveRequest{Commit: &pb.SaveCommit{Extra: []byte("extra")}})
	h.save("run", 20, state.with("n", blob(3, 3)))
	digest := h.digest("run", atStep(10))

	changes := &pb.Changes{Hyperparameters: &pb.Hyperparameters{Lr: new(0.01)}}
	_, err := h.Fork(h.ctx, &pb.ForkRequest{Session: "run", At: atStep(10), NewSession: "fork", Changes: changes})
	require.NoError(t, err)
	_, err = h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "no", Changes: &pb.Changes{Rule: "adam"}})
	refused(t, err, "INVALID", "--weights")
	_, err = h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "run"})
	require.NoError(t, err)
	h.restart()

	export, err := h.Export(h.ctx, &pb.ExportRequest{Session: "fork"})
	require.NoError(t, err)
	requests := []*pb.ImportRequest{{Session: "copy"}}
	for {
		response, err := export.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		requests = append(requests, &pb.ImportRequest{Data: response.GetData()})
	}
	stream, err := h.Import(h.ctx)
	_, err = sendAll(stream, err, requests[:len(requests)-1]...)
	refused(t, err, "INVALID", "copied whole")
	assert.Len(t, partFiles(t, h.config.Data), 1)
	stream, err = h.Import(h.ctx)
	_, err = sendAll(stream, err, requests...)
	require.NoError(t, err)

	for _, name := range []string{"fork", "copy"} {
		h.requireSaved(name, nil, state)
		assert.Equal(t, digest, h.digest(name, nil))
		head, _, err := h.tryRead(&pb.LoadRequest{Session: name})
		require.NoError(t, err)
		assert.Equal(t, "extra", string(head.GetState().GetExtra()))
		assert.InDelta(t, 0.01, head.GetState().GetGroups()[0].GetLr(), 0)
		assert.Zero(t, h.save(name, 11, state).GetWrittenBytes())
		assert.Empty(t, h.show(name).GetGroups(), "the script has taken the change up")
	}
}

func TestEveryTypeIsSavedAsItIs(t *testing.T) {
	h := start(t, server.Config{})
	bits := map[pb.DType]int{
		pb.DType_D_TYPE_FLOAT64: 64, pb.DType_D_TYPE_BFLOAT16: 16, pb.DType_D_TYPE_BOOL: 8, pb.DType_D_TYPE_COMPLEX64: 64,
		pb.DType_D_TYPE_FLOAT8_E5M2: 8, pb.DType_D_TYPE_FLOAT4_E2M1FN: 4, pb.DType_D_TYPE_FLOAT6_E2M3FN: 6,
	}
	state, request := &pb.State{Rule: "none"}, &pb.LoadRequest{Session: "run"}
	var want []byte
	for dtype, width := range bits {
		data := bytes.Repeat([]byte{0xff}, width) // Not a number, in the types that have one.
		state.Tensors = append(state.Tensors, &pb.Tensor{Name: dtype.String(), Dtype: dtype, Shape: []uint64{2, 4}})
		state.Chunks = append(state.Chunks, &pb.Chunk{Tensor: dtype.String(), Data: data})
		request.Reads, want = append(request.Reads, &pb.Read{Tensor: dtype.String()}), append(want, data...)
	}
	h.create("run", state)
	h.restart()
	_, got, err := h.tryRead(request)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestDamageToASaveIsFoundAndRecovered(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	at := func(step uint64) blobs { return blobs{"frozen": blob(0, 5000), "w": blob(step, 5000)} }
	var files []string
	for step := uint64(1); step <= 3; step++ {
		h.save("run", step, at(step))
		for path := range maps.Keys(partFiles(t, h.config.Data)) {
			if !slices.Contains(files, path) {
				files = append(files, path)
			}
		}
	}
	h.checkpoint("run", "last")
	flip := func(path string, offset int) {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		data[offset] ^= 1
		require.NoError(t, os.WriteFile(path, data, 0o600))
	}
	flip(files[0], 7000) // The first save's "w", beside the tensor that all of them share.
	flip(files[2], 10)

	_, err := h.tryLoad("run", nil)
	refused(t, err, "DAMAGED", `"w"`)
	report := h.verify("run")
	assert.Len(t, report.GetProblems(), 3, "two files and the checkpoint")
	assert.EqualValues(t, 2, report.GetLastGoodStep())
	assert.False(t, report.GetCurrent())
	_, err = h.RecoverSession(h.ctx, &pb.RecoverSessionRequest{Session: "run", Step: 2})
	require.NoError(t, err)
	h.restart()
	h.requireSaved("run", nil, at(2))
	assert.Equal(t, []uint64{0, 2}, h.keptSaves())
	assert.Empty(t, h.verify("run").GetProblems())

	flip(files[0], 10)
	require.NotEmpty(t, h.verify("run").GetProblems())
	h.save("run", 3, at(3))
	h.requireSaved("run", nil, at(3)) // A block that is known to be bad was stored afresh.
}
