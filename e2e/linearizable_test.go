package e2e

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// counter is a session whose steps add whole numbers, none of them twice, to its parameters.
type counter struct {
	step uint64
	sum  float64
}

// add is a step from a position. Its output is whether it was applied; a read has a nil input.
type add struct {
	from   counter
	amount float64
}

var counterModel = porcupine.Model{
	Init: func() any { return counter{} },
	Step: func(state, input, output any) (bool, any) {
		now := state.(counter)
		switch step, isStep := input.(add); {
		case !isStep:
			return output == now, now
		case output == true:
			return step.from == now, counter{now.step + 1, now.sum + step.amount}
		default:
			return step.from != now, now
		}
	},
}

type history struct {
	mu         sync.Mutex
	start      time.Time
	operations []porcupine.Operation
	// unknown holds the steps whose outcome their client never learned.
	unknown []porcupine.Operation
	amounts atomic.Int64
	applied atomic.Int64
}

func (h *history) now() int64 { return int64(time.Since(h.start)) }

func (h *history) record(list *[]porcupine.Operation, call int64, input, output any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	*list = append(*list, porcupine.Operation{Call: call, Return: h.now(), Input: input, Output: output})
}

const counterSize = 1000 // Several chunks, so that a cut can fall inside a step.

// seen returns a session's copy, with a sum of NaN, which equals nothing, if a step was torn.
func seen(s *client.Session) counter {
	x := s.Parameters()["x"].Float64s()
	if slices.Min(x) != slices.Max(x) {
		return counter{s.StepCount(), math.NaN()}
	}
	return counter{s.StepCount(), x[0]}
}

// compete takes one step, of which it may tire, and refreshes the session if that failed.
func (h *history) compete(ctx context.Context, s *client.Session, patience time.Duration) error {
	step, call := add{seen(s), float64(h.amounts.Add(1))}, h.now()
	stepCtx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	gradient := client.Tensors{"x": client.NewTensor(slices.Repeat([]float64{-step.amount}, counterSize))}
	_, err := s.Step(stepCtx, gradient, client.WithMetric("amount", step.amount))
	switch {
	case err == nil:
		h.applied.Add(1)
		h.record(&h.operations, call, step, true)
		h.record(&h.operations, call, nil, seen(s))
		return nil
	case errors.Is(err, client.ErrOutcomeUnknown):
		h.record(&h.unknown, call, step, true)
	case errors.Is(err, client.ErrStale):
		h.record(&h.operations, call, step, false)
	case !errors.Is(err, client.ErrDisplaced) && !errors.Is(err, context.DeadlineExceeded):
		return err
	}
	call = h.now()
	if err := s.Refresh(ctx); err != nil {
		return err
	}
	h.record(&h.operations, call, nil, seen(s))
	return nil
}

func TestCompetingClientsAreLinearizable(t *testing.T) {
	seed := servertest.Seed(t)
	p := servertest.StartProcess(t, "--snapshot-records", "25")
	proxy := servertest.NewProxy(t, p.Address)
	run := create(t, servertest.Connect(t, p.Address), "run", &client.State{
		Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(1.0)}},
		Parameters: client.Tensors{"x": client.NewTensor(make([]float64, counterSize))},
	})
	h := &history{start: time.Now()}
	var done atomic.Bool
	defer done.Store(true)
	clients, ctx := errgroup.WithContext(t.Context())
	for i := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, i+1))
		s := open(t, servertest.Connect(t, proxy.Address), "run", client.WithChunkBytes(2048))
		clients.Go(func() (err error) {
			for err == nil && !done.Load() {
				patience := servertest.Patience
				if random.IntN(4) == 0 {
					patience = time.Duration(random.IntN(2000)) * time.Microsecond
				}
				err = h.compete(ctx, s, patience)
				time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
			}
			return err
		})
	}
	random := rand.New(rand.NewPCG(seed, 0))
	for range servertest.Scale(60, 1500) {
		goal := h.applied.Load() + 3
		require.Eventually(t, func() bool { return h.applied.Load() >= goal || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		switch direction := servertest.Direction(random.IntN(2)); random.IntN(8) {
		case 0:
			p.Crash()
		case 1:
			p.Stop()
			p.Start()
		case 2, 3, 4:
			proxy.Drop(direction)
			time.Sleep(5 * time.Millisecond)
			proxy.Cut()
		default:
			proxy.CutAfter(direction, 1+random.IntN(20_000))
		}
	}
	done.Store(true)
	require.NoError(t, clients.Wait())
	p.Crash() // Nothing is in flight after this.

	// The log says which steps of unknown outcome were applied. Those may have taken effect at any later time.
	logged := map[float64]bool{}
	for summary, err := range run.Steps(t.Context(), 0) {
		require.NoError(t, err)
		require.NotContains(t, logged, summary.GetMetrics()["amount"], "a step was applied twice")
		logged[summary.GetMetrics()["amount"]] = true
	}
	for _, operation := range h.unknown {
		if operation.Return = h.now(); logged[operation.Input.(add).amount] {
			h.operations = append(h.operations, operation)
		}
	}
	call := h.now()
	require.NoError(t, run.Refresh(t.Context()))
	h.record(&h.operations, call, nil, seen(run))
	t.Logf("%d operations, %d steps, %d of unknown outcome", len(h.operations), len(logged), len(h.unknown))
	assert.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(counterModel, h.operations, servertest.Patience))
}
