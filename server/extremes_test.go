package server_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/internal/offheap"
)

func TestASessionWithTheLongestDescriptionStillLoadsOnceItHasCounts(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 1})
	state := &pb.State{Rule: "nesterov", Groups: vector("", 1, 0.5).GetGroups()}
	for size := 0; ; {
		next := &pb.Tensor{Name: fmt.Sprintf("%0400d", len(state.GetTensors())), Dtype: pb.DType_D_TYPE_FLOAT32}
		if size += proto.Size(&pb.State{Tensors: []*pb.Tensor{next}}); size > 1536<<10 {
			break
		}
		state.Tensors, state.Chunks = append(state.Tensors, next), append(state.Chunks, values(next.GetName(), 1))
	}
	h.create("run", state)
	h.stepWith(&pb.StepHeader{Session: "run"}, state.GetChunks()...)
	digest := h.digest("run", nil)
	h.restart()
	require.Equal(t, digest, h.digest("run", nil))
	require.NoError(t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "branch"})))
}

func TestNoStepTakesACountPastWhatCanBeLoaded(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 1})
	old, worn := vector("momentum", 1, 0, 0), vector("momentum", 1, 0, 0)
	old.Step, worn.Tensors[0].Updates = 1<<53-1, 1<<53-1
	for name, state := range map[string]*pb.State{"old": old, "worn": worn} {
		h.create(name, state)
		h.step(name, state.GetStep(), 1)
		_, err := h.tryStep(&pb.StepHeader{Session: name, Step: state.GetStep() + 1}, values("w", 1))
		h.restart()
		require.Equal(t, []float64{-1}, h.w(name, nil))
		refused(t, err, "LIMIT", "2^53")
	}
}

func TestARoundWithMoreHarnessStateThanARecordHoldsIsRefusedClearly(t *testing.T) {
	const workers = 33
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: workers})
	var streams []pb.OptimizerService_StepClient
	for i := range workers {
		header := from(fmt.Sprint("w", i), 0, 1)
		header.Extra = make([]byte, 1<<20)
		streams = append(streams, h.open(h.ctx, &pb.StepRequest{Header: header, Chunks: []*pb.Chunk{values("w", 1)}}))
	}
	for _, stream := range streams {
		refused(t, second(readAnswer(stream)), "LIMIT", "harness state")
	}
	require.Equal(t, []float64{0}, h.w("fed", nil))
}

func TestAWorkerIsNotLateForStepsThatACrashHasLost(t *testing.T) {
	h := start(t, server.Config{})
	h.createWith("fed", vector("momentum", 1, 0, 0), &pb.Settings{Rounds: &pb.Rounds{Workers: 1}, Durability: pb.Durability_DURABILITY_CHECKPOINT})
	h.stepWith(from("a", 0, 1), values("w", 1))
	h.join("a", "successor") // Unlike the step, this is written at once.

	crashed := t.TempDir()
	require.NoError(t, os.CopyFS(crashed, os.DirFS(h.config.Data)))
	h = start(t, server.Config{Data: crashed})
	require.Nil(t, h.join("a", "a").CountedStep)
	require.False(t, h.stepWith(from("a", 0, 1), values("w", 2)).GetLate())
	require.Equal(t, []float64{-2}, h.w("fed", nil))
}

func TestValuesTooLargeForHalfPrecisionStillFitAMessage(t *testing.T) {
	const size = 600_000
	h := start(t, server.Config{})
	half := slices.Repeat([]float64{1e6}, size/2)
	state := vector("momentum", 1, 0, half...)
	state.Tensors[0].Shape[0] = size
	rest := &pb.State{Chunks: []*pb.Chunk{{Tensor: "w", Offset: size / 2, Values: half}}}
	require.NoError(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: state}, &pb.CreateSessionRequest{State: rest})))

	stream, err := h.DownloadState(h.ctx, &pb.DownloadStateRequest{Session: "run", Format: &pb.Format{Encoding: pb.DType_D_TYPE_FLOAT16, ChunkBytes: 1 << 20}})
	require.NoError(t, err)
	for received := 0; received < 8*size; {
		response, err := stream.Recv()
		require.NoError(t, err)
		for _, chunk := range response.GetState().GetChunks() {
			received += len(chunk.GetData())
		}
	}
}

func TestUploadsToOneSessionDoNotEachTakeAStateOfMemory(t *testing.T) {
	const stateBytes = 8 * 100_000
	h := start(t, server.Config{})
	state := vector("momentum", 1, 0, make([]float64, stateBytes/8)...)
	h.create("run", state)
	before := offheap.Mapped()
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	begun := proto.CloneOf(state)
	begun.Chunks = []*pb.Chunk{values("w", 1)}
	for range 8 {
		stream, err := h.UploadState(ctx)
		require.NoError(t, err)
		require.NoError(t, stream.Send(&pb.UploadStateRequest{Session: "run", State: begun}))
	}
	require.Never(t, func() bool { return offheap.Mapped() > before+stateBytes }, 200*time.Millisecond, 10*time.Millisecond)
	cancel()
	require.NoError(t, second(h.tryUpload(&pb.UploadStateRequest{Session: "run", State: state})))
}
