package server_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

const (
	parameters = pb.Slot_SLOT_PARAMETERS
	velocity   = pb.Slot_SLOT_VELOCITY
	probe      = pb.Slot_SLOT_PROBE
)

func TestNesterovRepliesCarryTheProbeAcrossRestarts(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("nesterov", 0.5, 0.5, 4))
	at := 4.0 // On f = x²/2 the gradient is the probe. The values are worked by hand.
	for step, want := range [][2]float64{{2, 1}, {0.5, -0.25}, {-0.125, -0.4375}, {-0.21875, -0.265625}} {
		a := h.stepWith(&pb.StepHeader{Session: "run", Step: uint64(step)}, values("w", at))
		at = gather(a.chunks, "w", probe)[0]
		require.Equal(t, want, [2]float64{a.parameters("w")[0], at})
		h.restart()
	}
}

func TestANewMomentumTakesEffectWithTheNextProbe(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("nesterov", 0.5, 0.5, 4))
	h.step("run", 0, 4) // x = 2, v = −2, and the probe is 1.
	h.restart()
	a := h.stepWith(&pb.StepHeader{Session: "run", Step: 1, Hyperparameters: &pb.Hyperparameters{Momentum: new(0.25)}}, values("w", 1))
	require.Equal(t, []float64{0.5}, a.parameters("w"), "v = 0.5·−2 − 0.5·1")
	require.Equal(t, []float64{0.5 + 0.25*-1.5}, gather(a.chunks, "w", probe))
}

func TestNesterovIssuesAProbeBeforeAGradientAtNewParameters(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("nesterov", 0.5, 0.5, 4))
	before := h.stepWith(&pb.StepHeader{Session: "run"}, values("w", 4)).GetPosition()
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 1}, slotValues("w", parameters, 10), values("w", 1))), "INVALID", "probe", "amendment")

	a := h.stepWith(&pb.StepHeader{Session: "run", Step: 1, Amend: true}, slotValues("w", parameters, 10))
	require.Equal(t, []float64{9}, gather(a.chunks, "w", probe))
	require.EqualValues(t, 1, a.GetPosition().GetStep())
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 1, Timeline: before.GetTimeline()}, values("w", 1))), "TIMELINE_CHANGED", "amendment")
}

func TestTheTwoConventionsPartWhenTheRateChanges(t *testing.T) {
	h := start(t, server.Config{})
	for rule, want := range map[string]float64{"momentum": -0.119, "heavy-ball": -0.2} {
		h.create(rule, vector(rule, 0.1, 0.9, 0))
		h.step(rule, 0, 1)
		a := h.stepWith(&pb.StepHeader{Session: rule, Step: 1, Hyperparameters: &pb.Hyperparameters{Lr: new(0.01)}}, values("w", 1))
		require.InDelta(t, want, a.parameters("w")[0], 1e-15)
		h.restart()
		require.Equal(t, 0.01, h.show(rule).GetGroups()[0].GetLr(), "the change persists")
	}
}

func TestSuppliedVelocityIsUsedAndAbsentVelocityIsSeeded(t *testing.T) {
	h := start(t, server.Config{})
	damped := func(chunks ...*pb.Chunk) *pb.State {
		state := vector("sgd", 1, 0.5, 0)
		state.Groups[0].Dampening, state.Chunks = new(0.75), append(state.Chunks, chunks...)
		return state
	}
	h.create("none", damped())
	h.create("copy", h.state("none", nil))
	h.create("zero", damped(slotValues("w", velocity, 0)))
	h.create("some", damped(slotValues("w", velocity, 2)))
	h.restart()
	for name, want := range map[string]float64{"none": -8, "copy": -8, "zero": -2, "some": -3} {
		require.Equal(t, []float64{want}, h.step(name, 0, 8), name)
	}
}

func TestAStepCanLeaveOutAddReplaceAndRestart(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("heavy-ball", 1, 0.5, 10))
	h.step("run", 0, 2) // w = 8, v = −2.

	a := h.stepWith(&pb.StepHeader{
		Session: "run", Step: 1, Groups: []*pb.Hyperparameters{{}, {Lr: new(0.25)}},
		AddTensors: []*pb.Tensor{{Name: "u", Group: 1}, {Name: "seen", Buffer: true, Dtype: pb.DType_D_TYPE_INT64}, {Name: "none", Shape: []uint64{0, 3}}},
	}, slotValues("u", parameters, 1), values("u", 4), values("seen", 7))
	require.Equal(t, []float64{0}, a.parameters("u"))
	require.Empty(t, a.parameters("w"))
	require.Equal(t, []float64{8}, h.w("run", nil), "a tensor that is left out does not move")

	require.Equal(t, []float64{7}, h.step("run", 2, 0), "a zero gradient does move it")

	a = h.stepWith(&pb.StepHeader{Session: "run", Step: 3, Restart: true, ReplySlots: []pb.Slot{parameters, velocity}},
		slotValues("w", parameters, 100), values("w", 1))
	require.Equal(t, []float64{98.5}, a.parameters("w"))
	require.Equal(t, []float64{0}, gather(a.chunks, "w", velocity))
	require.Equal(t, []float64{0}, gather(a.chunks, "u", velocity), "a restart reaches tensors that were left out")

	live := h.digest("run", nil)
	h.restart()
	require.Equal(t, live, h.digest("run", nil))
	var updates []uint64
	for _, tensor := range h.show("run").GetTensors() {
		updates = append(updates, tensor.GetUpdates())
	}
	require.Equal(t, []uint64{3, 1, 0, 0}, updates)
}

func TestHarnessStateAndBuffersCommitBetweenSteps(t *testing.T) {
	h := start(t, server.Config{})
	state := vector("momentum", 1, 0, 0)
	state.Tensors = append(state.Tensors, &pb.Tensor{Name: "mask", Buffer: true, Dtype: pb.DType_D_TYPE_FLOAT16, Shape: []uint64{2}})
	state.Chunks = append(state.Chunks, values("mask", 0, 0))
	created := h.create("run", state)
	h.stepWith(&pb.StepHeader{Session: "run", Extra: []byte("mid")}, values("w", 1))
	a := h.stepWith(&pb.StepHeader{Session: "run", Step: 1, Amend: true, Extra: []byte("end")}, values("mask", math.Inf(-1), 0.5))
	require.Equal(t, created.GetPosition().GetTimeline(), a.GetPosition().GetTimeline())
	h.step("run", 1, 1)
	h.restart()

	kept := h.state("run", atStep(1))
	require.Equal(t, "end", string(kept.GetExtra()))
	require.Equal(t, []float64{math.Inf(-1), 0.5}, gather(kept.GetChunks(), "mask", parameters))
}

func TestTheCommitReportsNormsAndMetrics(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0.9, 0, 0))
	summary := h.stepWith(&pb.StepHeader{Session: "run", Metrics: map[string]float64{"loss": 2.5}}, values("w", 3, 4)).GetSummary()
	require.Equal(t, []float64{5, 5, 2.5, 0.5, 2.5},
		[]float64{summary.GetGradientNorm(), summary.GetVelocityNorm(), summary.GetDisplacementNorm(), summary.GetLr(), summary.GetMetrics()["loss"]})
}

func TestHalfPrecisionOnTheWireLeavesTheStateWhole(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 1, 0, 1+0x1p-20))
	h.create("huge", vector("momentum", 1, 0, 1e6))
	half := &pb.Chunk{Tensor: "w", Data: []byte{0x00, 0x3f}, Encoding: pb.DType_D_TYPE_BFLOAT16} // 0.5
	format := &pb.Format{Encoding: pb.DType_D_TYPE_FLOAT16}

	require.Equal(t, []byte{0x00, 0x38}, h.stepWith(&pb.StepHeader{Session: "run", ReplyFormat: format}, half).chunks[0].GetData())
	require.Equal(t, []float64{0.5 + 0x1p-20}, h.w("run", nil))
	require.Len(t, h.stepWith(&pb.StepHeader{Session: "huge", ReplyFormat: format}, half).chunks[0].GetData(), 8, "what float16 cannot hold comes whole")
}

func TestARepeatGetsTheOriginalAnswer(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 2})
	h.createWith("run", vector("momentum", 1, 0.5, 0, 0), &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))}})
	header := &pb.StepHeader{Session: "run", Id: id("a", 1), ReplyFormat: &pb.Format{Values: true}}
	first := h.stepWith(header, values("w", 1, 2))
	for range 2 {
		again := h.stepWith(header, values("w", 1), &pb.Chunk{Tensor: "w", Offset: 1, Values: []float64{2}})
		require.True(t, again.GetRepeated())
		require.Equal(t, first.parameters("w"), again.parameters("w"))
		require.Equal(t, first.GetSummary().String(), again.GetSummary().String())
		refused(t, second(h.tryStep(header, values("w", 1, 3))), "REQUEST_REUSED", "other content")
		h.restart()
	}

	for step := range uint64(9) {
		h.stepWith(&pb.StepHeader{Session: "run", Step: step + 1, Id: id("b", step+5)}, values("w", 0, 0))
		h.restart()
	}
	refused(t, second(h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 1})), "STEP_NOT_KEPT")
	again := h.stepWith(header, values("w", 1, 2))
	require.EqualValues(t, 1, again.GetSummary().GetPosition().GetStep())
	require.EqualValues(t, 10, again.GetPosition().GetStep())
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 10, Id: id("b", 5)}, values("w", 0, 0))), "REQUEST_REUSED", "older")
}

func TestCheckpointDurabilityKeepsStepsThroughACleanStop(t *testing.T) {
	h := start(t, server.Config{})
	created := h.createWith("run", vector("momentum", 1, 0, 0), &pb.Settings{Durability: pb.Durability_DURABILITY_CHECKPOINT})
	h.step("run", 0, 1)
	h.checkpoint("run", "one")
	h.step("run", 1, 1)
	h.step("run", 2, 1)
	h.restart()
	require.Equal(t, created.GetPosition().GetTimeline(), h.show("run").GetPosition().GetTimeline())
	require.Equal(t, []float64{-3}, h.w("run", nil))
	require.Equal(t, []float64{-1}, h.w("run", atCheckpoint("one")))
	refused(t, second(h.tryState("run", atStep(2))), "STEP_NOT_KEPT", "only its checkpoints")
}
