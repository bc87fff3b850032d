package server_test

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// half is as much of a tensor as the server combines at a time.
const half = 32 << 10

// pipelined is a worker that sends its gradient, one number throughout, in two halves.
type pipelined struct {
	h        *harness
	stream   pb.OptimizerService_StepClient
	breakOff context.CancelFunc
	received []float64
	discards int
}

func (h *harness) federateWide(rounds *pb.Rounds) {
	h.createWith("fed", vector("momentum", 1, 0, make([]float64, 2*half)...), &pb.Settings{Rounds: rounds})
}

func halfOf(index uint64, value float64) []*pb.Chunk {
	return []*pb.Chunk{{Tensor: "w", Offset: index * half, Values: slices.Repeat([]float64{value}, half)}}
}

func (h *harness) sendFirstHalf(header *pb.StepHeader, value float64) *pipelined {
	ctx, cancel := context.WithCancel(h.ctx)
	header.Pipelined = true
	return &pipelined{h: h, breakOff: cancel, stream: h.open(ctx, &pb.StepRequest{Header: header, Chunks: halfOf(0, value), More: true})}
}

func (p *pipelined) sendSecondHalf(value float64) {
	require.NoError(p.h.t, p.stream.Send(&pb.StepRequest{Chunks: halfOf(1, value)}))
}

func (p *pipelined) receive() *pb.Commit {
	response, err := p.stream.Recv()
	require.NoError(p.h.t, err)
	if response.GetDiscard() {
		p.received = nil
		p.discards++
	}
	p.received = append(p.received, gather(response.GetChunks(), "w", pb.Slot_SLOT_PARAMETERS)...)
	return response.GetCommit()
}

func (p *pipelined) expectFirstHalf(value float64) {
	for len(p.received) < half {
		require.Nil(p.h.t, p.receive())
	}
	require.Equal(p.h.t, []float64{value}, slices.Compact(slices.Clone(p.received)))
}

func (p *pipelined) expectAll(value float64) (commit *pb.Commit) {
	for commit == nil {
		commit = p.receive()
	}
	require.Len(p.h.t, p.received, 2*half)
	require.Equal(p.h.t, []float64{value}, slices.Compact(p.received))
	return commit
}

func TestTheResultStartsDownWhileContributionsComeUp(t *testing.T) {
	h := start(t, server.Config{})
	h.federateWide(&pb.Rounds{Workers: 2})
	a, b := h.sendFirstHalf(from("a", 0, 1), 1), h.sendFirstHalf(from("b", 0, 3), 5)
	a.expectFirstHalf(-4)
	b.expectFirstHalf(-4)
	require.Zero(t, h.w("fed", nil)[0], "nothing is committed yet")
	a.sendSecondHalf(1)
	b.sendSecondHalf(5)
	require.Equal(t, pb.Outcome_OUTCOME_COUNTED, a.expectAll(-4).GetOutcome())
	b.expectAll(-4)
	require.Zero(t, a.discards+b.discards)
}

func TestARoundStaysAllOrNothingWhenAWorkerBreaksOff(t *testing.T) {
	h := start(t, server.Config{})
	h.federateWide(&pb.Rounds{Workers: 3})
	old, _ := h.contribute(from("old", 0, 1), slices.Concat(halfOf(0, 2), halfOf(1, 2))...)
	a, b := h.sendFirstHalf(from("a", 0, 1), 1), h.sendFirstHalf(from("b", 0, 1), 897)
	a.expectFirstHalf(-300)
	b.breakOff()
	for a.discards == 0 {
		a.receive()
	}
	b = h.sendFirstHalf(from("b", 0, 1), 6)
	a.sendSecondHalf(1)
	b.sendSecondHalf(6)
	a.expectAll(-3)
	b.expectAll(-3)
	require.Equal(t, slices.Repeat([]float64{-3}, 2*half), h.answered(old).parameters("w"), "it is sent no draft")
	require.Empty(t, h.verify("fed").GetProblems())
}

func TestAWorkerThatUnderstatesItsNormIsFoundOut(t *testing.T) {
	h := start(t, server.Config{})
	h.federateWide(&pb.Rounds{Workers: 2, Outlier: new(100.0)})
	honest, lying := from("a", 0, 1), from("x", 0, 1)
	honest.Norm, lying.Norm = new(256.0), new(256.0)
	a, x := h.sendFirstHalf(honest, 1), h.sendFirstHalf(lying, 1)
	a.expectFirstHalf(-1)
	x.expectFirstHalf(-1)
	a.sendSecondHalf(1)
	x.sendSecondHalf(1e6)
	a.expectAll(-1)
	commit := x.expectAll(-1)
	require.Equal(t, 1, a.discards)
	require.True(t, commit.GetLate())
	require.Contains(t, commit.GetNotice(), "over 100 times the usual 256")
}

func TestAWorkerThatFreezesInADraftHoldsUpNothingElse(t *testing.T) {
	h := start(t, server.Config{})
	h.federateWide(&pb.Rounds{Quorum: new(uint32(1))})
	h.join("a", "a")
	h.join("frozen", "frozen")
	a := h.sendFirstHalf(from("a", 0, 1), 1)
	h.sendFirstHalf(from("frozen", 0, 1), 3)
	a.expectFirstHalf(-2)
	a.sendSecondHalf(1)
	h.checkpoint("fed", "meanwhile")
	require.NoError(t, second(h.Leave(h.ctx, &pb.LeaveRequest{Session: "fed", Worker: "frozen", Force: true})))
	a.expectAll(-1)
}
