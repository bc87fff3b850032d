package client_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
)

// together has the workers take a step at once.
func together(t *testing.T, workers []*client.Session, gradients func(int) client.Tensors) []*client.Commit {
	t.Helper()
	commits := make([]*client.Commit, len(workers))
	var group errgroup.Group
	for i, s := range workers {
		given := gradients(i)
		group.Go(func() (err error) {
			commits[i], err = s.Step(t.Context(), given, client.WithInnerSteps(7), client.WithMetric("loss", float64(i)))
			return err
		})
	}
	require.NoError(t, group.Wait())
	return commits
}

func joinAll(t *testing.T, c *client.Client, count int) (workers []*client.Session) {
	for i := range count {
		workers = append(workers, open(t, c, "fed", client.AsWorker(fmt.Sprint("w", i))))
	}
	return workers
}

func each(values ...float64) func(int) client.Tensors {
	return func(i int) client.Tensors { return w(values[i]) }
}

func TestABusyWorkerIsWaitedForAndASilentOneIsNot(t *testing.T) {
	c := connect(t)
	const timeout = 400 * time.Millisecond
	create(t, c, "fed", plainMean(), withRounds(client.Rounds{Quorum: 1, WorkerTimeout: timeout}))
	busy := open(t, c, "fed", client.AsWorker("busy"))
	a, round, done := waitingWorker(t.Context(), t, c, w(4))
	assert.Contains(t, round.GetAdvice(), `"busy" has been working for`)
	require.Eventually(t, func() bool {
		heard := must(a.Workers(t.Context())).GetWorkers()[1].GetHeardTime().AsTime()
		return heard.Sub(round.GetOpenTime().AsTime()) > 2*timeout
	}, servertest.Patience, timeout/8)
	require.Empty(t, done)

	busy.Close()
	require.NoError(t, <-done)
	assert.Equal(t, "WORKER_STATE_SILENT", must(a.Workers(t.Context())).GetWorkers()[1].GetState().String())
	assert.Equal(t, client.Late, step(t, busy, w(100)).GetOutcome())
	together(t, []*client.Session{a, busy}, each(1, 3))
	assert.Equal(t, []float64{-6}, a.Parameters()["w"].Float64s())
}

func TestAContributionThatWaitedInVainIsTakenBack(t *testing.T) {
	c := connect(t)
	a := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Quorum: 2}), client.AsWorker("a"), client.WaitFor(time.Millisecond))
	_, err := a.Step(t.Context(), w(100))
	require.ErrorIs(t, err, client.ErrBelowQuorum)
	require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
	require.ErrorContains(t, err, "1 worker has not joined")

	must(a.SetRounds(t.Context(), client.Rounds{Quorum: 1}))
	record := step(t, a, w(2)).GetSummary()
	assert.Equal(t, []float64{-2}, a.Parameters()["w"].Float64s())
	assert.Equal(t, client.Withdrawn, record.GetLeftOut()[0].GetOutcome())
}

func TestTheRecordSaysWhoCountedAndOutlivesTheServer(t *testing.T) {
	p := servertest.StartProcess(t)
	c := servertest.Connect(t, p.Address)
	rounds := client.Rounds{Workers: 4, Aggregate: client.Median, Clip: 5, Outlier: 100}
	run := create(t, c, "fed", plainMean(), withRounds(rounds))
	workers := joinAll(t, c, 4)
	together(t, workers, each(1, 2, 3, 4))
	p.Crash()
	commits := together(t, workers, each(1, 9, 1e6, 1e6)) // Only the stored norms tell against half of the workers.
	assert.Equal(t, client.Outlier, commits[2].GetOutcome())
	for _, s := range workers {
		assert.Equal(t, []float64{-2.5 - 3}, s.Parameters()["w"].Float64s())
	}
	_, err := workers[0].Step(t.Context(), w(math.NaN()))
	require.ErrorIs(t, err, client.ErrNotFinite)
	p.Crash()

	roster := must(run.Workers(t.Context())).GetWorkers()
	assert.EqualValues(t, 14, roster[0].GetInnerSteps())
	assert.Contains(t, roster[0].GetLast().GetReason(), "NaN")
	for summary, err := range run.Steps(t.Context(), 1) {
		require.NoError(t, err)
		assert.Equal(t, "its norm was clipped to 5", summary.GetContributors()[1].GetReason())
		assert.Equal(t, map[string]float64{"loss": 0.5}, summary.GetMetrics())
		assert.Equal(t, map[string]float64{"loss": 3}, summary.GetLeftOut()[1].GetMetrics())
		assert.Equal(t, 1e6, summary.GetLeftOut()[1].GetNorm())
	}
}

func TestAWorkerWithOtherSettingsIsToldAndDisplacesNobody(t *testing.T) {
	c := connect(t)
	declared := client.Rounds{Workers: 3, Quorum: 2, Clip: 1}
	join := func(session string, rounds client.Rounds, options ...client.SessionOption) error {
		s, err := c.Create(t.Context(), session, plainMean(), append(options, client.Resume(), withRounds(rounds), client.AsWorker("a"))...)
		if err == nil {
			s.Close()
		}
		return err
	}
	a := create(t, c, "fed", plainMean(), withRounds(declared), client.AsWorker("a"))
	changed := must(a.SetRounds(t.Context(), client.Rounds{Quorum: 1}, "quorum"))
	assert.Equal(t, client.Rounds{Workers: 3, Quorum: 1, Clip: 1}, *client.SettingsOf(changed).Rounds)
	err := join("fed", client.Rounds{Workers: 3, Quorum: 3})
	require.ErrorIs(t, err, client.ErrResumeMismatch)
	require.ErrorContains(t, err, "quorum is 3 for the worker, and 2 for the session")
	step(t, a, w(1))

	must(a.Fork(t.Context(), "fork", client.ForkOptions{Settings: new(client.SettingsOf(changed))}))
	require.NoError(t, join("fork", declared))
	require.NoError(t, join("fed", declared))
	require.NoError(t, join("fed", client.Rounds{Workers: 5}, client.Override()))
	require.ErrorIs(t, join("fed", declared), client.ErrResumeMismatch)

	lone := create(t, c, "lone", plainMean(), withRounds(client.Rounds{Workers: 2, Deadline: time.Second}), client.AsWorker("a"))
	assert.Contains(t, lone.Joined().GetWarnings()[0], "the deadline has no effect")
}

func TestSettingsThatMakeNoSenseAreRefused(t *testing.T) {
	c := connect(t)
	for words, rounds := range map[string]client.Rounds{
		"give only a quorum": {},
		"trim is 0.5":        {Workers: 1, Trim: new(0.5)},
		"clip is NaN":        {Workers: 1, Clip: math.NaN()},
		"max_weight is -1":   {Workers: 1, MaxWeight: -1},
		"outlier is 0.5":     {Workers: 1, Outlier: 0.5},
		"worker_timeout":     {Workers: 1, WorkerTimeout: -1},
		"not bfloat16":       {Workers: 1, Wire: client.BFloat16},
		"with fragments":     {Workers: 1, Fragments: 2, MaxStaleness: 1},
		"the limit is 64":    {Workers: 1, Fragments: 65},
	} {
		_, err := c.Create(t.Context(), "fed", plainMean(), withRounds(rounds))
		require.ErrorIs(t, err, client.ErrInvalid)
		require.ErrorContains(t, err, words)
	}
	s := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 1}))
	_, err := s.SetRounds(t.Context(), client.Rounds{Workers: 1, Fragments: 2})
	require.ErrorContains(t, err, "fixed at creation")
}

func TestAWorkerCanFollowARewind(t *testing.T) {
	c := connect(t)
	a := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 1}), client.AsWorker("a"), client.FollowRewinds())
	step(t, a, w(1))
	step(t, a, w(10))
	must(a.Handle.Rewind(t.Context(), client.AtStep(1)))
	assert.Equal(t, client.Rewound, step(t, a, w(100)).GetOutcome())
	step(t, a, w(2))
	assert.Equal(t, []float64{-3}, a.Parameters()["w"].Float64s())
}

// streamed is a model of odd sizes, whose step subtracts the mean.
func streamed() *client.State {
	state := plainMean()
	state.Parameters = client.Tensors{"count": client.NewBuffer([]int64{0}), "wide": vector(0, 0)}
	for name, size := range map[string]int{"a": 300_001, "b": 70_000, "c": 129, "empty": 0} {
		state.Parameters[name] = client.NewTensor(make([]float32, size))
	}
	return state
}

// noise is a gradient for a worker's fragment. It also spoils the worker's copy, as training in it would.
func noise(s *client.Session, random *rand.Rand, sums map[string][]float64) client.Tensors {
	gradients := client.Tensors{}
	for _, name := range s.Fragment() {
		gradients[name] = s.Parameters()[name]
		if gradients[name].DType != client.Float32 {
			continue
		}
		values := s.Parameters()[name].Float32s()
		if sums[name] == nil {
			sums[name] = make([]float64, len(values))
		}
		for i := range values {
			values[i] = 2*random.Float32() - 1 + 0.01 // The offset is far below what one round can tell.
			sums[name][i] += float64(values[i])
		}
	}
	return gradients
}

func TestQuantizedWorkersHoldTheSameBitsAndLoseNothingToRounding(t *testing.T) {
	shared := servertest.NewProcess(t)
	shared.Address = "unix:" + filepath.Join(t.TempDir(), "s")
	shared.Start()
	for levels, wire := range map[float64]client.DType{127: client.WireInt8, 7: client.WireInt4} {
		var digests []string
		for _, c := range []*client.Client{connect(t), servertest.Connect(t, shared.Address)} {
			run := create(t, c, "fed", streamed(), withRounds(client.Rounds{Workers: 2, Wire: wire, Fragments: 2, Outlier: 100}))
			workers, random, sums := joinAll(t, c, 2), rand.New(rand.NewPCG(1, 1)), map[string][]float64{}
			for range 12 {
				together(t, workers, func(i int) client.Tensors { return noise(workers[i], random, sums) })
			}
			held := open(t, c, "fed", client.AsWorker("newcomer")).Parameters()
			for _, s := range workers {
				require.True(t, assert.ObjectsAreEqual(held, s.Parameters()))
			}
			require.NoError(t, run.Refresh(t.Context()))
			for name, sum := range sums {
				exact, seen := run.Parameters()[name].Float32s(), held[name].Float32s()
				unsent := [][]float32{workers[0].Residual()[name].Float32s(), workers[1].Residual()[name].Float32s()}
				var lost, behind float64
				for i := range sum {
					lost = max(lost, math.Abs(float64(exact[i])+(sum[i]-float64(unsent[0][i]+unsent[1][i]))/2))
					behind = max(behind, math.Abs(float64(seen[i]-exact[i])))
				}
				assert.Less(t, lost, 1e-5, "all that was not applied is in the residuals")
				assert.Less(t, behind, 0.7/levels, "the held weights are within one rounding, after six")
			}
			assert.Empty(t, must(run.Verify(t.Context())).GetProblems())
			digests = append(digests, digest(t, run.Handle, client.Current()))
			require.NoError(t, run.Delete(t.Context()))
		}
		assert.Equal(t, digests[0], digests[1], "a pipelined stream and shared memory")
	}
}

func TestAResidualMovesOnlyWhenItsContributionCounts(t *testing.T) {
	c := connect(t)
	create(t, c, "fed", streamed(), withRounds(client.Rounds{Workers: 2, Quorum: 1, Wire: client.WireInt4}))
	workers, random, sums := joinAll(t, c, 2), rand.New(rand.NewPCG(1, 1)), map[string][]float64{}
	step(t, workers[0], noise(workers[0], random, sums))
	require.True(t, step(t, workers[1], noise(workers[1], random, sums)).GetLate())
	assert.Equal(t, make([]float32, 129), workers[1].Residual()["c"].Float32s())
	assert.NotEqual(t, make([]float32, 129), workers[0].Residual()["c"].Float32s())
	assert.True(t, assert.ObjectsAreEqual(workers[0].Parameters(), workers[1].Parameters()))
}

func TestAForkOrCheckpointNamesAWholePassOfFragments(t *testing.T) {
	c := connect(t)
	state := plainMean()
	state.Parameters = client.Tensors{"large": vector(0, 0, 0), "small": vector(0), "tiny": vector(0)}
	a := create(t, c, "fed", state, withRounds(client.Rounds{Workers: 1, Fragments: 2}), client.AsWorker("a"))
	require.Equal(t, []string{"large"}, a.Fragment())
	_, err := a.Step(t.Context(), state.Parameters)
	require.ErrorContains(t, err, `tensor "small" is not in fragment 0`)
	step(t, a, client.Tensors{"large": vector(1, 1, 1)})
	step(t, a, client.Tensors{"small": vector(2), "tiny": vector(3)})
	step(t, a, client.Tensors{"large": vector(1, 1, 1)})

	assert.EqualValues(t, 2, must(a.Checkpoint(t.Context(), "now")).GetStep())
	must(a.Fork(t.Context(), "fork", client.ForkOptions{}))
	fork := open(t, c, "fork", client.AsWorker("a"))
	assert.Equal(t, []string{"large"}, fork.Fragment())
	assert.Equal(t, []float64{-1, -1, -1}, fork.Parameters()["large"].Float64s())
	assert.Equal(t, []float64{-3}, fork.Parameters()["tiny"].Float64s())
}

func TestEveryWorkerEndsWhenTrainingDoes(t *testing.T) {
	c := connect(t)
	for range 5 {
		run := create(t, c, "fed", plainMean(), withRounds(client.Rounds{Workers: 3, Quorum: 2, MaxStaleness: 1}))
		var group errgroup.Group
		for _, s := range joinAll(t, c, 3) {
			group.Go(func() (err error) {
				for s.StepCount() < 20 && err == nil {
					_, err = s.Step(t.Context(), w(1))
				}
				return errors.Join(err, s.Leave(t.Context()))
			})
		}
		require.NoError(t, group.Wait())
		require.EqualValues(t, 20, must(run.Info(t.Context())).GetPosition().GetStep())
		require.NoError(t, run.Delete(t.Context()))
	}
}
