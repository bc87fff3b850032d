//go:build cluster && linux

package cluster

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
)

const (
	modelSize = 2000
	// recovery is well short of the 50 s in which gRPC's own pings would find a silent node.
	recovery = 30 * time.Second
	// hearsay is ample time for an idle client to hear of new nodes.
	hearsay = 8 * time.Second
)

// workload is clients that step throughout a test: some train a run each, and others compete for a counter.
type workload struct {
	t       *testing.T
	ctx     context.Context
	clients *errgroup.Group
	done    atomic.Bool
	runs    []*run
	counter *client.Session
	history servertest.History
}

// run has one or several workers, which all send the same gradient.
type run struct {
	sessions []*client.Session
	steps    atomic.Uint64
}

// startWorkload gives each of its clients the connection that connect makes of its number.
func startWorkload(t *testing.T, connect func(int) *client.Client, runs int) *workload {
	w := &workload{t: t, counter: servertest.Create(t, connect(0), "counter", servertest.Counter())}
	w.clients, w.ctx = errgroup.WithContext(t.Context())
	t.Cleanup(func() { _ = w.clients.Wait() }) // finish reports it, unless the test has failed before.
	for i := range runs {
		w.train(connect, i)
	}
	seed := servertest.Seed(t)
	for i := range 4 {
		s, random := servertest.Open(t, connect(i), "counter", client.WithChunkBytes(2048)), rand.New(rand.NewPCG(seed, uint64(i)))
		w.repeat(func() error {
			time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
			switch random.IntN(8) {
			case 0, 1:
				return w.history.Read(w.ctx, s)
			case 2:
				return w.history.Compete(w.ctx, s, time.Duration(random.IntN(10_000))*time.Microsecond)
			default:
				return w.history.Compete(w.ctx, s, time.Hour) // The client gives up first, which fails the test.
			}
		})
	}
	w.awaitSteps()
	return w
}

func (w *workload) repeat(do func() error) {
	w.clients.Go(func() (err error) {
		for err == nil && !w.done.Load() {
			err = do()
		}
		return err
	})
}

// train starts a run that keeps little history, so that takeovers meet pruning. The first has two workers.
func (w *workload) train(connect func(int) *client.Client, index int) {
	name, settings := fmt.Sprint("run-", index), client.Settings{Retention: &client.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))}}
	if index == 0 {
		settings.Rounds = &client.Rounds{Workers: 2}
	}
	start := servertest.NewTwin(w.t, optimizer.Adam, modelSize).Start
	r := &run{sessions: []*client.Session{servertest.Create(w.t, connect(index), name, start, client.WithSettings(settings))}}
	if index == 0 {
		r.sessions = []*client.Session{
			servertest.Open(w.t, connect(1), name, client.AsWorker("a")), servertest.Open(w.t, connect(2), name, client.AsWorker("b")),
		}
	}
	w.runs = append(w.runs, r)
	w.repeat(func() error {
		time.Sleep(20 * time.Millisecond)
		var workers errgroup.Group
		for _, s := range r.sessions {
			workers.Go(func() error {
				_, err := s.Step(w.ctx, servertest.NextGradient(s))
				return err
			})
		}
		defer r.steps.Add(1)
		return workers.Wait()
	})
}

// awaitSteps returns once every session has taken some more steps.
func (w *workload) awaitSteps() {
	w.t.Helper()
	const more = 12
	counted, began := w.history.Applied(), time.Now()
	var goals []uint64
	for _, r := range w.runs {
		goals = append(goals, r.steps.Load()+more)
	}
	require.Eventually(w.t, func() bool {
		reached := w.history.Applied() >= counted+more
		for i, r := range w.runs {
			reached = reached && r.steps.Load() >= goals[i]
		}
		return reached || w.ctx.Err() != nil
	}, recovery, 5*time.Millisecond)
	require.NoError(w.t, context.Cause(w.ctx))
	w.t.Logf("every session took %d steps within %v", more, time.Since(began).Round(time.Millisecond))
}

// finish checks that each acknowledged step was applied once, as on a single server with a directory.
func (w *workload) finish() {
	t := w.t
	w.done.Store(true)
	require.NoError(t, w.clients.Wait())
	// A step that its client tired of may be in flight still. After this one, it is stale.
	for applied := w.history.Applied(); w.history.Applied() == applied; {
		require.NoError(t, w.history.Compete(t.Context(), w.counter, servertest.Patience))
	}
	w.history.Check(t, w.counter)

	single := servertest.Connect(t, servertest.Embed(t, server.Config{}))
	for _, r := range w.runs {
		s := r.sessions[0]
		require.Equal(t, r.steps.Load(), s.StepCount(), s.Name())
		alone := servertest.Create(t, single, s.Name(), servertest.NewTwin(t, optimizer.Adam, modelSize).Start)
		servertest.Train(t, alone, int(r.steps.Load()))
		assert.Equal(t, digest(t, alone.Handle), digest(t, s.Handle), s.Name())
		verified, err := s.Verify(t.Context())
		require.NoError(t, err)
		assert.Empty(t, verified.GetProblems(), s.Name())
	}
}

func digest(t *testing.T, h *client.Handle) string {
	sum, err := h.Digest(t.Context(), client.Current())
	require.NoError(t, err)
	return sum
}
