package client_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
)

func TestServerThatWasNeverReachableFailsAtOnce(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), servertest.Patience)
	defer cancel()
	address := "unix:" + t.TempDir() + "/none"
	_, err := client.Connect(ctx, address)
	require.ErrorIs(t, err, client.ErrUnavailable)
	assert.ErrorContains(t, err, address)

	for _, malformed := range []string{"", "7420", "http://127.0.0.1:7420"} {
		_, err := client.Connect(ctx, malformed)
		require.ErrorIs(t, err, client.ErrInvalid)
	}
}

func TestStartupWait(t *testing.T) {
	link := connectLossy(t)
	link.Refuse(true)
	servertest.Connect(t, link.Address, client.WithStartupWait(servertest.Patience), client.OnRetry(func(err error) {
		assert.ErrorIs(t, err, client.ErrUnavailable)
		link.Refuse(false)
	}))
}

func TestRetriesEnd(t *testing.T) {
	link := connectLossy(t, client.WithRetryTimeout(50*time.Millisecond))
	s := create(t, link.lossy, "run", halves(optimizer.HeavyBall, w(4)))
	link.Refuse(true)
	link.Cut()
	_, err := s.Info(t.Context())
	require.ErrorIs(t, err, client.ErrUnavailable)
	assert.ErrorContains(t, err, "gave up after 50ms")

	// With no connection nothing is sent, so the outcome is known.
	_, stepErr := s.Step(t.Context(), w(4))
	_, checkpointErr := s.Checkpoint(t.Context(), "best")
	for _, err := range []error{stepErr, checkpointErr} {
		require.ErrorIs(t, err, client.ErrUnavailable)
		require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
	}
	link.Refuse(false)
	require.Eventually(t, func() bool { return s.Refresh(t.Context()) == nil }, servertest.Patience, time.Millisecond)
	step(t, s, w(4))
}

func TestLostReplyIsOneStep(t *testing.T) {
	link := connectLossy(t)
	twin := servertest.NewTwin(t, optimizer.Nesterov, 10)
	s := create(t, link.lossy, "run", twin.Start)
	var commit *client.Commit
	require.NoError(t, link.loseReply(t, false, link.reached(t, "run", 1), func(ctx context.Context) (err error) {
		commit, err = s.Step(ctx, servertest.NextGradient(s), client.WithMetric("a", 1), client.WithMetric("b", 2))
		return err
	}))
	assert.True(t, commit.GetRepeated())
	assert.Equal(t, map[string]float64{"a": 1, "b": 2}, commit.GetSummary().GetMetrics())
	twin.RequireSame(s, 1)
}

func TestCutAtAnyByteIsOneStep(t *testing.T) {
	link := connectLossy(t)
	const size = 140_000
	twin := servertest.NewTwin(t, optimizer.HeavyBall, size)
	link.CutAfter(servertest.Requests, size)
	s := create(t, link.lossy, "run", twin.Start, client.WithChunkBytes(64<<10))
	for _, bytes := range []int{1, 100, size, 4*size - 1, 4*size + 100} {
		for _, direction := range []servertest.Direction{servertest.Requests, servertest.Replies} {
			link.CutAfter(direction, bytes)
			servertest.Train(t, s, 1)
		}
	}
	twin.RequireSame(s, 10)
	assert.Equal(t, 11, link.Cuts())
}

func TestAfterAnUnknownOutcome(t *testing.T) {
	// Each case begins at x = 4 with a step of gradient 4, to x = 2, that the caller gave up on.
	begin := func(t *testing.T, applied bool) (lossyLink, *client.Session) {
		link := connectLossy(t)
		s := create(t, link.lossy, "run", halves(optimizer.HeavyBall, w(4)))
		first := func(ctx context.Context) error {
			_, err := s.Step(ctx, w(4))
			return err
		}
		var err error
		if applied {
			err = link.loseReply(t, true, link.reached(t, "run", 1), first)
			require.ErrorIs(t, err, context.Canceled)
		} else {
			link.Drop(servertest.Requests)
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			err = first(ctx)
			link.Cut()
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		require.ErrorIs(t, err, client.ErrOutcomeUnknown)
		require.Equal(t, []float64{4}, s.Parameters()["w"].Float64s())
		return link, s
	}
	requireAt := func(t *testing.T, link lossyLink, s *client.Session, step uint64, x float64) {
		require.Equal(t, step, s.StepCount())
		require.Equal(t, []float64{x}, s.Parameters()["w"].Float64s())
		requireInSync(t, link.direct, s)
	}
	for _, applied := range []bool{false, true} {
		t.Run(fmt.Sprint("the same step counts once, applied=", applied), func(t *testing.T) {
			link, s := begin(t, applied)
			_, err := s.Checkpoint(t.Context(), "between")
			require.NoError(t, err)
			assert.Equal(t, applied, step(t, s, w(4)).GetRepeated())
			requireAt(t, link, s, 1, 2)
		})
	}
	t.Run("another step takes the place of one that was not applied", func(t *testing.T) {
		link, s := begin(t, false)
		step(t, s, w(6))
		requireAt(t, link, s, 1, 1)
	})
	t.Run("another step is refused after one that was applied", func(t *testing.T) {
		link, s := begin(t, true)
		for range 2 {
			_, err := s.Step(t.Context(), w(6))
			require.ErrorIs(t, err, client.ErrStale)
			require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
		}
		require.NoError(t, s.Refresh(t.Context()))
		step(t, s, w(2))
		requireAt(t, link, s, 2, 0)
	})
	t.Run("refresh finds out", func(t *testing.T) {
		link, s := begin(t, true)
		require.NoError(t, s.Refresh(t.Context()))
		requireAt(t, link, s, 1, 2)
		assert.False(t, step(t, s, w(4)).GetRepeated())
		requireAt(t, link, s, 2, -1)
	})
	t.Run("the repeat does not follow a rewind", func(t *testing.T) {
		link, s := begin(t, true)
		must(link.direct.Handle("run").Rewind(t.Context(), client.AtStep(0)))
		_, err := s.Step(t.Context(), w(4))
		require.ErrorIs(t, err, client.ErrTimelineChanged)
		require.NoError(t, s.Refresh(t.Context()))
		step(t, s, w(4))
		requireAt(t, link, s, 1, 2)
	})
	t.Run("the repeat learns what another writer did since", func(t *testing.T) {
		link, s := begin(t, true)
		step(t, open(t, link.direct, "run"), w(2), client.WithNewTensors(client.Tensors{"b": vector(1)}), client.WithExtra([]byte("theirs")))
		assert.True(t, step(t, s, w(4)).GetRepeated())
		requireAt(t, link, s, 2, 0)
	})
}

func TestLostReplyToAnAmendmentThatRenewsTheTimeline(t *testing.T) {
	link := connectLossy(t)
	s := create(t, link.lossy, "run", halves(optimizer.Nesterov, w(4)))
	timeline := s.Timeline()
	require.NoError(t, link.loseReply(t, false, func() bool {
		info, err := link.direct.Handle("run").Info(t.Context())
		return err == nil && info.GetPosition().GetTimeline() != timeline
	}, func(ctx context.Context) error {
		_, err := s.Amend(ctx, client.WithParameters(w(9)))
		return err
	}))
	assert.Equal(t, []float64{9}, s.Probe()["w"].Float64s())
	requireInSync(t, link.direct, s)
}

func TestLongIdleStreamStaysOpen(t *testing.T) {
	if !servertest.Long() {
		t.Skip("it takes four pings, and gRPC allows one in ten seconds")
	}
	t.Parallel()
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second})
	c := servertest.Connect(t, servertest.Embed(t, server.Config{StallTimeout: time.Second}),
		client.WithDialOptions(pings), client.WithRetryTimeout(0))
	s := create(t, c, "run", halves(optimizer.HeavyBall, w(4)))
	step(t, s, w(4))
	time.Sleep(45 * time.Second)
	step(t, s, w(2))
}

func TestEndedContextSendsNothing(t *testing.T) {
	s := create(t, connect(t), "run", halves(optimizer.HeavyBall, w(4)))
	ctx, cancel := context.WithCancel(t.Context())
	_, err := s.Step(ctx, w(4))
	require.NoError(t, err)
	cancel()
	_, err = s.Step(ctx, w(100))
	require.ErrorIs(t, err, context.Canceled)
	require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
	step(t, s, w(2))
	assert.Equal(t, []float64{0}, s.Parameters()["w"].Float64s())
}

func TestEveryChangeSurvivesALostReply(t *testing.T) {
	link := connectLossy(t)
	servertest.Train(t, create(t, link.direct, "run", servertest.NewTwin(t, optimizer.SGD, 3).Start), 2)
	h := link.lossy.Handle("run")
	checkpoints := func(n int) func() bool {
		return func() bool {
			list, err := link.direct.Handle("run").Checkpoints(t.Context())
			return err == nil && len(list) == n
		}
	}
	lose := func(applied func() bool, call func(context.Context) (any, error)) {
		t.Helper()
		require.NoError(t, link.loseReply(t, false, applied, func(ctx context.Context) error {
			_, err := call(ctx)
			return err
		}))
		require.True(t, applied())
	}
	lose(link.reached(t, "new", 0), func(ctx context.Context) (any, error) {
		return link.lossy.Create(ctx, "new", halves(optimizer.SGD, w(1)))
	})
	lose(checkpoints(1), func(ctx context.Context) (any, error) { return h.Checkpoint(ctx, "best") })
	lose(checkpoints(0), func(ctx context.Context) (any, error) { return nil, h.DeleteCheckpoint(ctx, "best") })
	lose(link.reached(t, "branch", 2), func(ctx context.Context) (any, error) { return h.Fork(ctx, "branch", client.ForkOptions{}) })
	lose(checkpoints(1), func(ctx context.Context) (any, error) { return h.Rewind(ctx, client.AtStep(1)) })
	lose(checkpoints(2), func(ctx context.Context) (any, error) { return h.Upload(ctx, halves(optimizer.SGD, w(1))) })
}

func TestReconnectsLeaveNothingBehind(t *testing.T) {
	link := servertest.NewProxy(t, servertest.Embed(t, server.Config{SnapshotRecords: 20}))
	twin := servertest.NewTwin(t, optimizer.Adam, 1000)
	const kept = 256 << 10
	s := create(t, servertest.Connect(t, link.Address), "run", twin.Start,
		client.WithSettings(client.Settings{Retention: &client.Retention{Bytes: new(uint64(kept))}}))
	reconnects, stepsEach := servertest.Scale(20, 50), servertest.Scale(10, 100)
	half := func() (goroutines int, heap uint64) {
		for range reconnects {
			link.Cut() // The stream is idle, as while a client trains.
			servertest.Train(t, s, stepsEach)
		}
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // The second empties the pools.
		runtime.ReadMemStats(&stats)
		return runtime.NumGoroutine(), stats.HeapAlloc
	}
	goroutines, heap := half()
	laterGoroutines, laterHeap := half()
	assert.Less(t, laterGoroutines, goroutines+reconnects/2)
	assert.Less(t, laterHeap, heap+4<<20)
	assert.Eventually(t, func() bool { return must(s.Info(t.Context())).GetStoredBytes() < 4*kept }, servertest.Patience, 10*time.Millisecond)
	twin.RequireSame(s, uint64(2*reconnects*stepsEach))
}
