package server_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// This file holds what format 2 added to the fixture.

var fixtureGrid = newGrid(7, 3, 2, 5)

// writeSaves leaves the session "run" with saves that share a tensor, a save of shards, and a fork.
func (h *harness) writeSaves() {
	h.createSaved("run", &pb.Retention{KeepEvery: new(uint64(10)), KeepBest: map[string]string{"loss": "min"}})
	frozen := blobs{"frozen": blob(1, 5000)}
	for i, loss := range []float64{3, 1, 2} {
		step := uint64(10*i + 10)
		series := &pb.MetricSeries{Name: "loss", Steps: []uint64{step - 1, step}, Values: []float64{9, loss}}
		h.save("run", step, frozen.with("trained", blob(step, 100)), &pb.SaveRequest{Metrics: []*pb.MetricSeries{series}})
	}
	h.checkpoint("run", "unsharded")
	require.NoError(h.t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "branch"})))

	header := saveHeader("branch", 30, 31)
	require.NoError(h.t, second(h.trySave(&pb.SaveRequest{
		Header: header, Data: blob(2, 10), Commit: &pb.SaveCommit{Extra: []byte("epoch 1")},
		Tensors: []*pb.SavedTensor{
			{Name: "complex", Dtype: pb.DType_D_TYPE_COMPLEX64},
			{Name: "float8", Dtype: pb.DType_D_TYPE_FLOAT8_E4M3FN, Shape: []uint64{2}},
		},
	})))

	ticket := h.ticket()
	left := h.contributeShard(ticket, fixtureGrid, &pb.Box{Offsets: []uint64{0, 0, 0}, Sizes: []uint64{3, 2, 2}})
	right := h.contributeShard(ticket, fixtureGrid, &pb.Box{Offsets: []uint64{0, 0, 2}, Sizes: []uint64{3, 2, 3}})
	require.NoError(h.t, h.commitShards(ticket, 31, left, right))
}

// writeLongLife leaves a session whose first records are gone, and which stopped within an iteration.
func (h *harness) writeLongLife() {
	retention := &pb.Retention{
		Bytes: new(uint64(1)), Snapshots: new(uint32(1)),
		KeepEvery: new(uint64(8)), KeepBest: map[string]string{"score": "max"},
	}
	state := counter()
	state.Tensors = append(state.Tensors, &pb.Tensor{Name: "spare"})
	state.Chunks = append(state.Chunks, values("spare", 1))
	h.createWith("long", state, &pb.Settings{Retention: retention})
	for step := range uint64(20) {
		header := &pb.StepHeader{Session: "long", Step: step, Metrics: map[string]float64{"score": float64(step % 7)}}
		if step == 19 {
			header.RemoveTensors, header.Unfinished = []string{"spare"}, true
		}
		h.stepWith(header, values("w", -1))
	}
}

func (h *harness) writeElasticRounds() {
	h.createWith("elastic", vector("nesterov", 0.7, 0.9, 1, 2), &pb.Settings{Rounds: &pb.Rounds{
		Workers: 2, Aggregate: pb.Aggregate_AGGREGATE_MEDIAN, Clip: new(2.0), MaxWeight: new(2.0), Outlier: new(100.0),
	}})
	for step := range uint64(2) {
		a, b := from("a", step, 3), from("b", step, 1)
		a.Session, b.Session, a.InnerSteps, a.Metrics = "elastic", "elastic", 5, map[string]float64{"loss": 1}
		h.contribute(a, values("w", 1, 0.5))
		h.stepWith(b, values("w", 5, -1))
	}
}

// account returns what digests leave out: each session's settings, checkpoints and curves.
func (h *harness) account() map[string]proto.Message {
	account := map[string]proto.Message{}
	for _, name := range []string{"run", "branch", "long", "elastic"} {
		shown := h.show(name)
		account[name] = &pb.Session{
			Rule: shown.GetRule(), Position: shown.GetPosition(), Settings: shown.GetSettings(), Parent: shown.GetParent(),
			Tensors: shown.GetTensors(), Checkpoints: shown.GetCheckpoints(), WholeStep: shown.WholeStep,
		}
		curves, err := h.GetCurve(h.ctx, &pb.GetCurveRequest{Session: name, Buckets: 4})
		require.NoError(h.t, err)
		curves.Curves = slices.DeleteFunc(curves.Curves, func(curve *pb.Curve) bool { return !curve.GetMetric() })
		account[name+" curves"] = curves
	}
	return account
}

func (h *harness) writeAccount(dir string) {
	texts := map[string]json.RawMessage{}
	for name, message := range h.account() {
		texts[name] = json.RawMessage(protojson.Format(message))
	}
	text, err := json.MarshalIndent(texts, "", "  ")
	require.NoError(h.t, err)
	require.NoError(h.t, os.WriteFile(filepath.Join(dir, "account.json"), append(text, '\n'), 0o600))
}

func readStored(t testing.TB, dir, name string) []byte {
	data, err := os.ReadFile(filepath.Join(dir, name))
	require.NoError(t, err)
	return data
}

func (h *harness) requireFormat2(dir string, digests map[string]string) {
	var texts map[string]json.RawMessage
	require.NoError(h.t, json.Unmarshal(readStored(h.t, dir, "account.json"), &texts))
	for name, got := range h.account() {
		want := got.ProtoReflect().New().Interface()
		require.NoError(h.t, protojson.Unmarshal(texts[name], want))
		require.True(h.t, proto.Equal(want, got), "%s is\n%v\nand was\n%v", name, got, want)
	}

	h.requireBox("", fixtureGrid, fixtureGrid.whole())
	require.NoError(h.t, second(h.tryImport(&pb.ImportRequest{Session: "copy"}, readStored(h.t, dir, "saved.safetensors"))))
	require.Equal(h.t, digests["run@31"], h.digest("copy", nil))
	h.rewind("run", atCheckpoint("unsharded"))
	next := blobs{"frozen": blob(1, 5000), "trained": blob(40, 100)}
	require.Less(h.t, h.save("run", 40, next).GetWrittenBytes(), uint64(5000), "the stored tensor is used again")
	h.requireSaved("run", nil, next)
}
