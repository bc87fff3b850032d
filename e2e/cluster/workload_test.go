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

// workload is clients that step throughout a test: some train a run each, and others compete for a counter that
// takes steps, or for one that takes saves.
type workload struct {
	t              *testing.T
	ctx            context.Context
	clients        *errgroup.Group
	done           atomic.Bool
	runs           []*run
	counter, saved counter
}

type counter struct {
	*client.Session
	history servertest.History
}

// run has one or several workers, which all send the same gradient.
type run struct {
	sessions  []*client.Session
	fragments uint32
	steps     atomic.Uint64
}

// startWorkload gives each of its clients the connection that connect makes of its number.
func startWorkload(t *testing.T, connect func(int) *client.Client, runs int) *workload {
	w := &workload{t: t}
	w.counter.Session = servertest.Create(t, connect(0), "counter", servertest.Counter())
	w.saved.Session = servertest.Create(t, connect(0), "saved", servertest.SavedCounter())
	w.clients, w.ctx = errgroup.WithContext(t.Context())
	t.Cleanup(func() { _ = w.clients.Wait() }) // finish reports it, unless the test has failed before.
	for i := range runs {
		w.train(connect, i)
	}
	w.compete(connect, &w.counter, 4)
	w.compete(connect, &w.saved, 2)
	w.awaitSteps()
	return w
}

func (w *workload) compete(connect func(int) *client.Client, c *counter, clients int) {
	seed := servertest.Seed(w.t)
	for i := range clients {
		s, random := servertest.Open(w.t, connect(i), c.Name(), client.WithChunkBytes(2048)), rand.New(rand.NewPCG(seed, uint64(i)))
		w.repeat(func() error {
			time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
			switch random.IntN(8) {
			case 0, 1:
				return c.history.Read(w.ctx, s)
			case 2:
				return c.history.Compete(w.ctx, s, time.Duration(random.IntN(10_000))*time.Microsecond)
			default:
				return c.history.Compete(w.ctx, s, time.Hour) // The client gives up first, which fails the test.
			}
		})
	}
}

func (w *workload) repeat(do func() error) {
	w.clients.Go(func() (err error) {
		for err == nil && !w.done.Load() {
			err = do()
		}
		return err
	})
}

// train starts a run that keeps little history, so that takeovers meet pruning. The first two have two
// workers each, and those of the second send fragments.
func (w *workload) train(connect func(int) *client.Client, index int) {
	name, settings := fmt.Sprint("run-", index), client.Settings{Retention: &client.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))}}
	r := &run{}
	if index < 2 {
		settings.Rounds, r.fragments = &client.Rounds{Workers: 2, Fragments: uint32(1 + index)}, uint32(1+index)
	}
	start := firstState(w.t)
	r.sessions = []*client.Session{servertest.Create(w.t, connect(index), name, start, client.WithSettings(settings))}
	if index < 2 {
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
				_, err := s.Step(w.ctx, nextGradient(s))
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
	counted, saved, began := w.counter.history.Applied(), w.saved.history.Applied(), time.Now()
	var goals []uint64
	for _, r := range w.runs {
		goals = append(goals, r.steps.Load()+more)
	}
	require.Eventually(w.t, func() bool {
		reached := w.counter.history.Applied() >= counted+more && w.saved.history.Applied() >= saved+more/3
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
	for _, c := range []*counter{&w.counter, &w.saved} {
		for applied := c.history.Applied(); c.history.Applied() == applied; {
			require.NoError(t, c.history.Compete(t.Context(), c.Session, servertest.Patience))
		}
		c.history.Check(t, c.Session)
	}

	single := servertest.Connect(t, servertest.Embed(t, server.Config{}))
	for _, r := range w.runs {
		s := r.sessions[0]
		require.Equal(t, r.steps.Load(), s.StepCount(), s.Name())
		var options []client.SessionOption
		if r.fragments > 1 {
			rounds := &client.Rounds{Workers: 1, Fragments: r.fragments}
			options = append(options, client.WithSettings(client.Settings{Rounds: rounds}), client.AsWorker("a"))
		}
		alone := servertest.Create(t, single, s.Name(), firstState(t), options...)
		for range r.steps.Load() {
			_, err := alone.Step(t.Context(), nextGradient(alone))
			require.NoError(t, err)
		}
		assert.Equal(t, digest(t, alone.Handle), digest(t, s.Handle), s.Name())
		verified, err := s.Verify(t.Context())
		require.NoError(t, err)
		assert.Empty(t, verified.GetProblems(), s.Name())
	}
}

// firstState has two tensors, so that it can be cut into fragments.
func firstState(t *testing.T) *client.State {
	state := servertest.NewTwin(t, optimizer.Adam, modelSize/2).Start
	state.Parameters["v"] = state.Parameters["w"]
	return state
}

func nextGradient(s *client.Session) client.Tensors {
	gradient := client.Tensors{}
	for _, name := range s.Fragment() {
		gradient[name] = servertest.Gradient(s.Parameters()[name].Float32s(), s.StepCount())["w"]
	}
	return gradient
}

func digest(t *testing.T, h *client.Handle) string {
	sum, err := h.Digest(t.Context(), client.Current())
	require.NoError(t, err)
	return sum
}
