package client_test

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
)

// plainMean is a state whose step subtracts the mean of the contributions.
func plainMean() *client.State {
	return &client.State{Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(1.0)}}, Parameters: w(0)}
}

func meanWithBuffer() *client.State {
	state := plainMean()
	state.Parameters["variance"] = client.NewBuffer([]float64{1})
	return state
}

func withRounds(rounds client.Rounds) client.SessionOption {
	return client.WithSettings(client.Settings{Rounds: &rounds})
}

// waitingWorker joins as "a", and contributes in the background. It returns once the contribution waits for others.
func waitingWorker(ctx context.Context, t *testing.T, c *client.Client, gradients client.Tensors, options ...client.StepOption) (
	s *client.Session, round *client.Round, result <-chan error,
) {
	rounds, done := make(chan *client.Round, 16), make(chan error, 1)
	s = open(t, c, "fed", client.AsWorker("a"), client.OnWait(func(round *client.Round) { rounds <- round }))
	go func() {
		_, err := s.Step(ctx, gradients, options...)
		done <- err
	}()
	select {
	case round = <-rounds:
	case err := <-done:
		t.Fatalf("the step did not wait: %v", err)
	}
	return s, round, done
}

func TestWorkersShareAWeightedMean(t *testing.T) {
	c := connect(t)
	b := create(t, c, "fed", meanWithBuffer(), withRounds(client.Rounds{Workers: 2}), client.AsWorker("b"))
	a, round, done := waitingWorker(t.Context(), t, c, client.Tensors{"w": vector(4), "variance": vector(2)},
		client.WithWeight(3), client.WithExtra([]byte("a's")))
	assert.Equal(t, []string{"b"}, round.GetMissing())

	_, err := b.Step(t.Context(), client.Tensors{"w": vector(math.NaN()), "variance": vector(6)})
	require.ErrorIs(t, err, client.ErrNotFinite)
	_, err = b.Step(t.Context(), client.Tensors{"w": vector(8), "variance": vector(6)}, client.WithWeight(0))
	require.ErrorIs(t, err, client.ErrInvalid)
	commit := step(t, b, client.Tensors{"w": vector(8), "variance": vector(6)})
	require.NoError(t, <-done)
	assert.Len(t, commit.GetSummary().GetContributors(), 2)
	for _, s := range []*client.Session{a, b} {
		assert.Equal(t, []float64{-5}, s.Parameters()["w"].Float64s())
		assert.Equal(t, []float64{3}, s.Parameters()["variance"].Float64s())
	}

	require.NoError(t, a.Refresh(t.Context()))
	assert.Equal(t, "a's", string(a.Extra()))
	assert.Empty(t, b.Extra())
	successor := open(t, c, "fed", client.AsWorker("a"))
	assert.Equal(t, uint64(1), successor.Joined().GetCountedStep())
	assert.Equal(t, "a's", string(successor.Extra()))
}

func TestLateWorkerCatchesUp(t *testing.T) {
	c := connect(t)
	slow := create(t, c, "fed", meanWithBuffer(), withRounds(client.Rounds{Workers: 2, Quorum: 1, Deadline: time.Millisecond}), client.AsWorker("slow"))
	step(t, open(t, c, "fed", client.AsWorker("fast")), client.Tensors{"w": vector(1), "variance": vector(1)})

	commit := step(t, slow, client.Tensors{"w": vector(100), "variance": vector(100)}, client.WithExtra([]byte("lost")))
	assert.True(t, commit.GetLate())
	assert.Empty(t, slow.Extra())
	requireInSync(t, c, slow)
	assert.False(t, step(t, slow, client.Tensors{"w": vector(2), "variance": vector(1)}).GetLate())
	assert.Equal(t, []float64{-3}, slow.Parameters()["w"].Float64s())
}

func TestTakingANameDisplacesItsHolder(t *testing.T) {
	c := connect(t)
	create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 2}))
	old, _, done := waitingWorker(t.Context(), t, c, w(100))
	successor := open(t, c, "fed", client.AsWorker("a"))
	require.ErrorIs(t, <-done, client.ErrDisplaced)
	assert.True(t, successor.Joined().GetDropped())

	require.NoError(t, old.Join(t.Context()))
	must(old.SetRounds(t.Context(), client.Rounds{Workers: 1}))
	step(t, old, w(2))
	assert.Equal(t, []float64{-2}, old.Parameters()["w"].Float64s())
}

func TestRoundStopsWaitingForWorkersThatLeft(t *testing.T) {
	c := connect(t)
	b := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 3, Quorum: 1, Deadline: time.Hour}), client.AsWorker("b"))
	open(t, c, "fed", client.AsWorker("crashed"))
	a, _, done := waitingWorker(t.Context(), t, c, w(4))
	require.NoError(t, b.Leave(t.Context()))
	require.NoError(t, b.Evict(t.Context(), "crashed"))
	require.NoError(t, <-done)
	assert.Equal(t, []float64{-4}, a.Parameters()["w"].Float64s())
}

func TestContributionOfUnknownOutcomeCountsOnce(t *testing.T) {
	link := connectLossy(t)
	a := create(t, link.lossy, "fed", plainMean(), withRounds(client.Rounds{Workers: 2, Quorum: 1, MaxStaleness: 10}), client.AsWorker("a"))
	err := link.loseReply(t, true, link.reached(t, "fed", 1), func(ctx context.Context) error {
		_, err := a.Step(ctx, w(1))
		return err
	})
	require.ErrorIs(t, err, client.ErrOutcomeUnknown)
	b := open(t, link.direct, "fed", client.AsWorker("b"))
	step(t, b, w(10))
	step(t, b, w(100))

	commit := step(t, a, w(1))
	assert.True(t, commit.GetRepeated())
	assert.Equal(t, uint64(1), commit.GetSummary().GetPosition().GetStep())
	assert.Equal(t, []float64{-111}, a.Parameters()["w"].Float64s())
}

func TestWorkerThatStoppedWaitingCanContributeAgain(t *testing.T) {
	c := connect(t)
	b := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 2}), client.AsWorker("b"))
	ctx, cancel := context.WithCancel(t.Context())
	a, _, done := waitingWorker(ctx, t, c, w(4))
	cancel()
	require.ErrorIs(t, <-done, client.ErrOutcomeUnknown)

	again := make(chan error, 1)
	go func() {
		_, err := a.Step(t.Context(), w(4))
		again <- err
	}()
	step(t, b, w(8))
	require.NoError(t, <-again)
	assert.Equal(t, []float64{-6}, a.Parameters()["w"].Float64s())
	requireInSync(t, c, a)
}
