package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// One client for each rule steps without pause while the server is killed, also during its own recovery.
// A lost step would make the next one stale, and a doubled one would change the bits.
func TestKillAtRandomMoments(t *testing.T) {
	t.Run("stream", func(t *testing.T) { killAtRandomMoments(t, "127.0.0.1:0", 1) })
	// Steps of this size use shared memory.
	t.Run("shared", func(t *testing.T) { killAtRandomMoments(t, "unix:"+filepath.Join(t.TempDir(), "s"), 20_000) })
}

func killAtRandomMoments(t *testing.T, address string, leastSize int) {
	random := rand.New(rand.NewPCG(servertest.Seed(t), 0))
	p := servertest.NewProcess(t, "--snapshot-records", "9")
	p.Address = address
	p.Start()
	c := servertest.Connect(t, p.Address)
	rules := optimizer.Rules()
	twins, sessions, steps := make([]*servertest.Twin, len(rules)), make([]*client.Session, len(rules)), make([]atomic.Int64, len(rules))
	var done atomic.Bool
	defer done.Store(true)
	trainers, ctx := errgroup.WithContext(t.Context())
	for i, rule := range rules {
		twins[i] = servertest.NewTwin(t, rule, leastSize+random.IntN(20_000))
		sessions[i] = create(t, c, string(rule), twins[i].Start, client.WithChunkBytes(8<<10))
		trainers.Go(func() error {
			for !done.Load() {
				if _, err := sessions[i].Step(ctx, servertest.NextGradient(sessions[i])); err != nil {
					return fmt.Errorf("%s: %w", rule, err)
				}
				steps[i].Add(1)
			}
			return nil
		})
	}
	for range servertest.Scale(20, 500) {
		if random.IntN(4) > 0 {
			watched := &steps[random.IntN(len(steps))]
			before := watched.Load()
			require.Eventually(t, func() bool { return watched.Load() > before || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		}
		time.Sleep(time.Duration(random.Int64N(int64(30 * time.Millisecond))))
		p.Crash()
	}
	done.Store(true)
	require.NoError(t, trainers.Wait())
	p.Crash()
	for i, s := range sessions {
		twins[i].RequireSame(s, uint64(steps[i].Load()))
	}
	assert.NotContains(t, through(t, p).ok("verify"), "damaged")
}

// No round can close without every worker, so each must count once in each, whenever the server dies.
func TestWorkersThroughKills(t *testing.T) {
	random := rand.New(rand.NewPCG(servertest.Seed(t), 0))
	p := servertest.StartProcess(t, "--snapshot-records", "9")
	const workers = 4 // So that the mean of whole numbers is exact.
	twin, rounds := servertest.NewTwin(t, optimizer.Nesterov, 500), uint64(servertest.Scale(100, 5000))
	run := create(t, servertest.Connect(t, p.Address), "fed", twin.Start, client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: workers}}))
	contribution := func(worker int, round uint64) []float32 {
		return slices.Repeat([]float32{float32((round+1)*uint64(worker+1)%11) - 5}, 500)
	}
	var reached atomic.Uint64
	group, ctx := errgroup.WithContext(t.Context())
	for worker := range workers {
		s := open(t, servertest.Connect(t, p.Address), "fed", client.AsWorker(fmt.Sprint("w", worker)))
		group.Go(func() error {
			for round := range rounds {
				if commit, err := s.Step(ctx, client.Tensors{"w": client.NewTensor(contribution(worker, round))}); err != nil {
					return err
				} else if commit.GetLate() || s.StepCount() != round+1 {
					return fmt.Errorf("worker %d in round %d: %v", worker, round, commit)
				}
				reached.Store(round + 1)
			}
			return nil
		})
	}
	for next := uint64(1); next < rounds && ctx.Err() == nil; next = reached.Load() + random.Uint64N(10) {
		require.Eventually(t, func() bool { return reached.Load() >= next || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		p.Crash()
	}
	require.NoError(t, group.Wait())
	for round := range rounds {
		var mean float32
		for worker := range workers {
			mean += contribution(worker, round)[0] / workers
		}
		_, err := twin.Step(slices.Repeat([]float32{mean}, 500))
		require.NoError(t, err)
	}
	require.NoError(t, run.Refresh(t.Context()))
	twin.RequireSame(run, rounds)
}

func TestResumeKeepsTheVelocity(t *testing.T) {
	p := servertest.StartProcess(t)
	c := servertest.Connect(t, p.Address)
	for _, rule := range optimizer.Rules() {
		servertest.Train(t, create(t, c, string(rule), servertest.NewTwin(t, rule, 7).Start), 3)
	}
	p.Crash()
	for _, rule := range optimizer.Rules() {
		twin := servertest.NewTwin(t, rule, 7)
		s := create(t, c, string(rule), twin.Start, client.Resume())
		state, err := s.State(t.Context(), client.Current())
		require.NoError(t, err)
		state.Velocity, state.SecondMoment = nil, nil
		forgetful := create(t, c, "forgetful-"+string(rule), state)
		servertest.Train(t, s, 2)
		servertest.Train(t, forgetful, 2)
		twin.RequireSame(s, 5)
		assert.NotEqual(t, s.Parameters(), forgetful.Parameters(), rule)
	}
}

func TestReplyLostInACrash(t *testing.T) {
	p := servertest.StartProcess(t)
	proxy := servertest.NewProxy(t, p.Address)
	direct, twin := servertest.Connect(t, p.Address), servertest.NewTwin(t, optimizer.Nesterov, 7)
	s := create(t, servertest.Connect(t, proxy.Address), "run", twin.Start)

	proxy.Drop(servertest.Replies)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failed := make(chan error, 1)
	go func() {
		_, err := s.Step(ctx, servertest.NextGradient(s))
		failed <- err
	}()
	require.Eventually(t, func() bool {
		info, _ := direct.Handle("run").Info(t.Context())
		return info.GetPosition().GetStep() == 1
	}, servertest.Patience, time.Millisecond)
	cancel()
	require.ErrorIs(t, <-failed, client.ErrOutcomeUnknown)
	p.Crash()

	_, err := s.Step(t.Context(), servertest.Gradient(s.Probe()["w"].Float32s(), 1))
	require.ErrorIs(t, err, client.ErrStale, "the same step with other bytes")
	commit, err := s.Step(t.Context(), servertest.NextGradient(s))
	require.NoError(t, err)
	assert.True(t, commit.GetRepeated())
	twin.RequireSame(s, 1)
}

func TestResumeAroundADropInTheRate(t *testing.T) {
	p := servertest.StartProcess(t)
	c := servertest.Connect(t, p.Address)
	const drop = 3
	twin := servertest.NewTwin(t, optimizer.SGD, 7)
	for step := range uint64(6) { // Both sides start anew before every step.
		s := create(t, c, "run", twin.Start, client.Resume())
		twin.RequireSame(s, step)
		if step == drop {
			twin.Hyperparameters.LR = 0.001
			servertest.Train(t, s, 1, client.WithLR(0.001))
		} else {
			servertest.Train(t, s, 1)
		}
		p.Crash()
	}
	twin.RequireSame(open(t, c, "run"), 6)
}

func TestResumeOfAdamWithTwoGroups(t *testing.T) {
	p := servertest.StartProcess(t)
	c, random := servertest.Connect(t, p.Address), rand.New(rand.NewPCG(servertest.Seed(t), 0))
	start, local := &client.State{Rule: optimizer.Adam, Parameters: client.Tensors{}}, map[string]*optimizer.State[float64]{}
	for group, name := range []string{"z", "a"} {
		h := optimizer.Adam.Defaults()
		h.Beta1, h.Beta2 = 0.5+0.3*float64(group), 0.9+0.05*float64(group)
		x := servertest.Normal[float64](random, 5)
		state, err := optimizer.New(optimizer.Adam, h, x)
		require.NoError(t, err)
		local[name], start.Parameters[name] = state, client.NewTensor(x).InGroup(uint32(group))
		start.Groups = append(start.Groups, &client.Hyperparameters{Beta1: &h.Beta1, Beta2: &h.Beta2})
	}
	for step := range 4 {
		s, gradients := create(t, c, "run", start, client.Resume()), client.Tensors{}
		for _, name := range []string{"z", "a"}[:1+step%2] { // So their update counts differ too.
			g := servertest.Normal[float64](random, 5)
			_, err := local[name].Step(g)
			require.NoError(t, err)
			gradients[name] = client.NewTensor(g)
		}
		_, err := s.Step(t.Context(), gradients)
		require.NoError(t, err)
		for name, state := range local {
			servertest.RequireBits(t, state.Parameters, s.Parameters()[name], name)
		}
		p.Crash()
	}
}

func TestClientIsToldWhenCheckpointDurabilityLostSteps(t *testing.T) {
	p := servertest.StartProcess(t)
	twin := servertest.NewTwin(t, optimizer.HeavyBall, 7)
	s := create(t, servertest.Connect(t, p.Address), "run", twin.Start, client.WithSettings(client.Settings{Durability: client.DurableCheckpoints}))
	servertest.Train(t, s, 2)
	p.Stop()
	p.Start()
	servertest.Train(t, s, 1)
	_, err := s.Checkpoint(t.Context(), "saved")
	require.NoError(t, err)
	servertest.Train(t, s, 2)
	p.Crash()

	_, err = s.Step(t.Context(), servertest.NextGradient(s))
	require.ErrorIs(t, err, client.ErrTimelineChanged)
	require.NoError(t, s.Refresh(t.Context()))
	twin.RequireSame(s, 3)
}

func TestLargeModelFitsDefaultLimits(t *testing.T) {
	count := 2 << 20
	if servertest.Long() {
		count = 1<<29 + 1024 // Over 2 GiB
	}
	p := servertest.StartProcess(t, "--max-session-bytes", "16GiB")
	c := servertest.Connect(t, p.Address)
	values := make([]float32, count)
	for i := range values {
		values[i] = float32(i % 4093)
	}
	w := client.Tensors{"w": client.NewTensor(values)}
	s := create(t, c, "run", &client.State{Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(0.25)}}, Parameters: w})
	_, err := s.Step(t.Context(), w)
	require.NoError(t, err)
	for i := range values {
		values[i] *= 0.75
	}
	servertest.RequireBits(t, values, s.Parameters()["w"], "the answer")
	s.Close()
	p.Crash()
	servertest.RequireBits(t, values, open(t, c, "run").Parameters()["w"], "the recovered parameters")
}
