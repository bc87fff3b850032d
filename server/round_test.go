package server_test

import (
	"context"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// federate creates "fed", in which a step subtracts the mean.
func (h *harness) federate(rounds *pb.Rounds) {
	h.createWith("fed", vector("momentum", 1, 0, 0), &pb.Settings{Rounds: rounds})
}

// from is a worker's header. Its writer id is its name.
func from(worker string, step uint64, weight float64) *pb.StepHeader {
	return &pb.StepHeader{Session: "fed", Step: step, Worker: worker, Weight: &weight, Id: id(worker, step+1), ReplyFormat: &pb.Format{Values: true}}
}

// contribute returns once the contribution is in the round, which it must not close.
func (h *harness) contribute(header *pb.StepHeader, chunks ...*pb.Chunk) (pb.OptimizerService_StepClient, *pb.Round) {
	h.t.Helper()
	stream := h.open(h.ctx, &pb.StepRequest{Header: header, Chunks: chunks})
	response, err := stream.Recv()
	require.NoError(h.t, err)
	require.Contains(h.t, response.GetWaiting().GetContributed(), header.GetWorker())
	return stream, response.GetWaiting()
}

func (h *harness) answered(stream pb.OptimizerService_StepClient) answer {
	h.t.Helper()
	a, err := readAnswer(stream)
	require.NoError(h.t, err)
	return a
}

func (h *harness) join(worker, writer string) *pb.JoinResponse {
	h.t.Helper()
	joined, err := h.Join(h.ctx, &pb.JoinRequest{Session: "fed", Worker: worker, Id: id(writer, 0)})
	require.NoError(h.t, err)
	return joined
}

func contributors(a answer) (workers []string) {
	for _, c := range a.GetSummary().GetContributors() {
		workers = append(workers, c.GetWorker())
	}
	return workers
}

func TestTheMeanDoesNotDependOnTheOrderOfArrival(t *testing.T) {
	gradients := map[string]float64{"a": 1e20, "b": 1, "c": -1e20}
	for i, order := range []string{"abc", "acb", "bac", "bca", "cab", "cba"} {
		h := start(t, server.Config{RoundMemory: int64(8 * (1 + i%3))}) // Some contributions wait on disk.
		h.federate(&pb.Rounds{Workers: 3})
		first, _ := h.contribute(from(order[:1], 0, 1), values("w", gradients[order[:1]]))
		h.contribute(from(order[1:2], 0, 1), values("w", gradients[order[1:2]]))
		last := h.stepWith(from(order[2:], 0, 1), values("w", gradients[order[2:]]))
		require.Equal(t, []float64{0}, last.parameters("w"), "(1e20 + 1) − 1e20 in float64")
		require.Equal(t, []float64{0}, h.answered(first).parameters("w"))
		require.Equal(t, []string{"a", "b", "c"}, contributors(last))
	}
}

func TestTheMeanOfManyTensorsOfOddSizes(t *testing.T) {
	sizes := map[string]int{"a": 3, "b": 131_071, "c": 0, "d": 65_537, "e": 1, "f": 100_001}
	state := &pb.State{Rule: "momentum", Groups: []*pb.Hyperparameters{{Lr: new(1.0), Momentum: new(0.0)}}}
	ramp := func(size int, slope float64) []float64 {
		line := make([]float64, size)
		for i := range line {
			line[i] = slope * float64(i+1)
		}
		return line
	}
	ramps := func(slope float64) (chunks []*pb.Chunk) {
		for name, size := range sizes {
			chunks = append(chunks, values(name, ramp(size, slope)...))
		}
		return chunks
	}
	for i, name := range []string{"a", "b", "c", "d", "e", "f"} {
		dtype := []pb.DType{pb.DType_D_TYPE_FLOAT32, pb.DType_D_TYPE_FLOAT32, pb.DType_D_TYPE_FLOAT64, pb.DType_D_TYPE_FLOAT64}[i%4]
		state.Tensors = append(state.Tensors, &pb.Tensor{Name: name, Dtype: dtype, Shape: []uint64{uint64(sizes[name])}})
	}
	state.Chunks = ramps(0)
	h := start(t, server.Config{RoundMemory: 2 << 20}) // All contributions but one wait on disk.
	h.createWith("fed", state, &pb.Settings{Rounds: &pb.Rounds{Workers: 5}})
	h.contribute(from("a", 0, 3), ramps(1)...)
	h.contribute(from("b", 0, 1), ramps(5)...)
	h.contribute(from("c", 0, 2), ramps(-3)...)
	h.contribute(from("d", 0, 1), ramps(4)...)
	closed := h.stepWith(from("e", 0, 1), ramps(10)...) // (3 + 5 − 6 + 4 + 10) ÷ 8 = 2
	for name, size := range sizes {
		require.True(t, slices.Equal(ramp(size, -2), closed.parameters(name)), name)
	}
}

func TestWeightsOfAnySizeGiveTheWeightedMean(t *testing.T) {
	for _, unit := range []float64{200, 0x1p1022, 0x1p-1074} {
		h := start(t, server.Config{})
		h.federate(&pb.Rounds{Workers: 2})
		a, b := from("a", 0, 3*unit), from("b", 0, unit)
		a.Metrics, b.Metrics = map[string]float64{"loss": 1}, map[string]float64{"loss": 5, "own": 7}
		h.contribute(a, values("w", 0.5))
		closed := h.stepWith(b, values("w", 8.5))
		require.Equal(t, []float64{-2.5}, closed.parameters("w"))
		require.Equal(t, map[string]float64{"loss": 2, "own": 7}, closed.GetSummary().GetMetrics())
		require.Equal(t, 3*unit, closed.GetSummary().GetContributors()[0].GetWeight())
	}
}

func TestBuffersAreAveragedApartFromTheRule(t *testing.T) {
	h := start(t, server.Config{})
	state := vector("sgd", 1, 0.9, 0)
	state.Tensors = append(state.Tensors,
		&pb.Tensor{Name: "var", Buffer: true, Shape: []uint64{3}}, &pb.Tensor{Name: "batches", Buffer: true, Dtype: pb.DType_D_TYPE_INT64})
	state.Chunks = append(state.Chunks, values("var", 1, 1, 1), values("batches", 0))
	h.createWith("fed", state, &pb.Settings{Rounds: &pb.Rounds{Workers: 2}})
	for step := range uint64(3) {
		h.contribute(from("a", step, 3), values("w", 1), values("var", 0.01, math.Inf(1), 1), values("batches", float64(10*step+7)))
		a := h.stepWith(from("b", step, 7), values("w", 1), values("var", 0.01, math.Inf(1), 11), values("batches", 2))
		require.Equal(t, []float64{0.01, math.Inf(1), 8}, a.parameters("var"))
		require.Equal(t, []float64{float64(10*step + 7)}, a.parameters("batches"))
	}
	refused(t, second(h.tryStep(from("a", 3, 1), values("w", 1), values("batches", 1))), "INVALID", `worker "a"`, `lacks tensor "var"`)
}

func TestABadContributionHarmsNoOtherWorker(t *testing.T) {
	h := start(t, server.Config{})
	h.createWith("fed", vector("momentum", 1, 0, 0, 0), &pb.Settings{Rounds: &pb.Rounds{Workers: 3, Quorum: new(uint32(2))}})
	h.contribute(from("a", 0, 1), values("w", 1, 1))

	for _, weight := range []float64{0, -1, math.NaN(), math.Inf(1)} {
		refused(t, second(h.tryStep(from("c", 0, weight), values("w", 1, 1))), "INVALID", `worker "c"`, "weight")
	}
	require.Equal(t, "c", refused(t, second(h.tryStep(from("c", 0, 1), values("w", 1, math.NaN()))), "NOT_FINITE", `worker "c"`, "element 1")["worker"])
	refused(t, second(h.tryStep(from("c", 0, 1), values("w", 1))), "INVALID", `worker "c"`, "1 were sent")
	refused(t, second(h.tryStep(from("c", 0, 1))), "INVALID", "lacks")
	refused(t, second(h.tryStep(from("c", 1, 1), values("w", 1, 1))), "STALE_STEP")
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "fed"}, values("w", 1, 1))), "INVALID", "worker's name")
	faster := from("c", 0, 1)
	faster.Hyperparameters = &pb.Hyperparameters{Lr: new(2.0)}
	refused(t, second(h.tryStep(faster, values("w", 1, 1))), "INVALID", "lr was 1 and is now 2")
	ctx, disconnect := context.WithCancel(h.ctx)
	h.open(ctx, &pb.StepRequest{Header: from("c", 0, 1), Chunks: []*pb.Chunk{values("w", 1000)}, More: true})
	disconnect()

	closed := h.stepWith(from("b", 0, 1), values("w", 3, 5))
	require.Equal(t, []float64{-2, -3}, closed.parameters("w"))
	require.Equal(t, []string{"a", "b"}, contributors(closed))
}

func TestARoundThatOverflowsIsDiscardedForAll(t *testing.T) {
	h := start(t, server.Config{})
	h.createWith("fed", vector("momentum", 100, 0, 0), &pb.Settings{Rounds: &pb.Rounds{Workers: 2}})
	waiting, _ := h.contribute(from("a", 0, 1), values("w", 1e307))
	refused(t, second(h.tryStep(from("b", 0, 1), values("w", 1e307))), "ROUND_DISCARDED", `"w"`)
	refused(t, second(readAnswer(waiting)), "ROUND_DISCARDED")
	h.contribute(from("a", 0, 1), values("w", 1))
	require.Equal(t, []float64{-100}, h.stepWith(from("b", 0, 1), values("w", 1)).parameters("w"))
}

func TestAQuorumClosesTheRoundAtTheDeadline(t *testing.T) {
	const deadline = 200 * time.Millisecond
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 4, Quorum: new(uint32(2)), Deadline: durationpb.New(deadline)})
	h.join("c", "c")
	began := time.Now()
	_, round := h.contribute(from("a", 0, 1), values("w", 1))
	require.Equal(t, []string{"c"}, round.GetMissing())
	require.EqualValues(t, 2, round.GetUnnamed())
	require.Equal(t, []float64{-2}, h.stepWith(from("b", 0, 1), values("w", 3)).parameters("w"))
	require.GreaterOrEqual(t, time.Since(began), deadline)

	alone := from("a", 1, 1)
	alone.WaitFor = durationpb.New(2 * deadline)
	_, err := h.tryStep(alone, values("w", 1))
	require.ErrorContains(t, err, "wait_for has passed", "one contribution is no quorum, also after the deadline")
	h.contribute(from("a", 1, 1), values("w", 1))

	late := h.stepWith(from("c", 0, 1), values("w", 1000))
	require.True(t, late.GetLate())
	require.Equal(t, []float64{-2}, late.parameters("w"))
	require.Equal(t, []float64{-5}, h.stepWith(from("c", late.GetPosition().GetStep(), 1), values("w", 5)).parameters("w"), "its next try counts")
}

func TestAContributionCountsOnceThroughRestartsAndLostReplies(t *testing.T) {
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 2})
	h.contribute(from("a", 0, 1), values("w", 1))
	h.restart()
	first, _ := h.contribute(from("a", 0, 1), values("w", 1))
	h.contribute(from("a", 0, 1), values("w", 1))
	refused(t, second(readAnswer(first)), "INTERRUPTED")
	refused(t, second(h.tryStep(from("a", 0, 1), values("w", 2))), "REQUEST_REUSED")
	h.stepWith(from("b", 0, 1), values("w", 3))
	for step := uint64(1); step < 3; step++ {
		h.contribute(from("b", step, 1), values("w", 1))
		h.stepWith(from("c", step, 1), values("w", 1))
	}
	h.restart()

	again := h.stepWith(from("a", 0, 1), values("w", 1))
	require.True(t, again.GetRepeated())
	require.EqualValues(t, 1, again.GetSummary().GetPosition().GetStep())
	require.Equal(t, []float64{-4}, again.parameters("w"))
	require.Empty(t, h.show("fed").GetRound().GetContributed())
}

func TestTakingOverANameSaysWhatCounted(t *testing.T) {
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 2})
	header := from("a", 0, 1)
	header.Extra = []byte("a's place in its data")
	h.contribute(header, values("w", 1))
	h.stepWith(from("b", 0, 1), values("w", 1))
	h.restart()
	old, _ := h.contribute(from("a", 1, 1), values("w", 1000))

	joined := h.join("a", "successor")
	require.True(t, joined.GetDropped())
	require.EqualValues(t, 1, joined.GetCountedStep())
	require.Equal(t, header.GetExtra(), joined.GetExtra())
	refused(t, second(readAnswer(old)), "DISPLACED")
	refused(t, second(h.tryStep(from("a", 1, 1), values("w", 1000))), "DISPLACED")

	header = from("a", 1, 1)
	header.Id = id("successor", 1)
	h.contribute(header, values("w", 2))
	require.Equal(t, []float64{-4}, h.stepWith(from("b", 1, 1), values("w", 4)).parameters("w"))
}

func TestARoundDoesNotWaitForAWorkerThatLeft(t *testing.T) {
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 3, Quorum: new(uint32(2)), Deadline: durationpb.New(time.Hour)})
	h.join("c", "c")
	h.contribute(from("a", 0, 1), values("w", 1))
	waiting, _ := h.contribute(from("b", 0, 1), values("w", 3))
	refused(t, second(h.Leave(h.ctx, &pb.LeaveRequest{Session: "fed", Worker: "c"})), "DISPLACED")
	require.NoError(t, second(h.Leave(h.ctx, &pb.LeaveRequest{Session: "fed", Worker: "c", Force: true})))
	require.Equal(t, []float64{-2}, h.answered(waiting).parameters("w"))

	h.join("d", "d")
	h.contribute(from("a", 1, 1), values("w", 1))
	waiting, round := h.contribute(from("b", 1, 1), values("w", 1))
	require.Equal(t, []string{"d"}, round.GetMissing(), "the seat is taken again")
	h.rewind("fed", atStep(0))
	refused(t, second(readAnswer(waiting)), "TIMELINE_CHANGED")
}

func TestStaleContributionsCountOnceWithinTheBound(t *testing.T) {
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 4, Quorum: new(uint32(1)), MaxStaleness: 2})
	var counted []bool
	for _, header := range []*pb.StepHeader{from("a", 0, 1), {Session: "fed", Worker: "a", Id: id("a", 9)}, from("b", 0, 1), from("c", 0, 1), from("d", 0, 1)} {
		counted = append(counted, !h.stepWith(header, values("w", 1)).GetLate())
	}
	require.Equal(t, []bool{true, false, true, true, false}, counted)
	require.Equal(t, []float64{-3}, h.w("fed", nil))
	listed, err := h.ListSteps(h.ctx, &pb.ListStepsRequest{Session: "fed"})
	require.NoError(t, err)
	require.True(t, slices.EqualFunc([]string{"a", "b", "c"}, listed.GetSteps(), func(worker string, step *pb.StepSummary) bool {
		return step.GetContributors()[0].GetWorker() == worker && step.GetContributors()[0].GetStep() == 0
	}))
}
