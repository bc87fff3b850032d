package servertest

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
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

// History is what competing clients saw of a session that began as Counter. It is safe for concurrent use.
type History struct {
	mu         sync.Mutex
	operations []porcupine.Operation
	// unknown holds the steps whose outcome their client never learned.
	unknown []porcupine.Operation
	amounts atomic.Int64
	applied atomic.Int64
}

var epoch = time.Now()

func (h *History) now() int64 { return int64(time.Since(epoch)) }

func (h *History) record(list *[]porcupine.Operation, call int64, input, output any) {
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

// Compete takes one step, of which it may tire, and refreshes the session if that failed.
func (h *History) Compete(ctx context.Context, s *client.Session, timeout time.Duration) error {
	step, call := add{seen(s), float64(h.amounts.Add(1))}, h.now()
	stepCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := step.take(stepCtx, s)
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
	return h.Read(ctx, s)
}

// take adds the amount by a step, or by a save if the session has no rule.
func (a add) take(ctx context.Context, s *client.Session) (err error) {
	if s.Rule() == client.NoRule {
		_, err = s.Save(ctx, filled(a.from.sum+a.amount), client.SaveOptions{Metrics: map[string]float64{"amount": a.amount}})
	} else {
		_, err = s.Step(ctx, filled(-a.amount), client.WithMetric("amount", a.amount))
	}
	return err
}

func filled(value float64) client.Tensors {
	return client.Tensors{"x": client.NewTensor(slices.Repeat([]float64{value}, counterSize))}
}

// Read refreshes the session.
func (h *History) Read(ctx context.Context, s *client.Session) error {
	call := h.now()
	if err := s.Refresh(ctx); err != nil {
		return err
	}
	h.record(&h.operations, call, nil, seen(s))
	return nil
}

// Counter returns the state from which a History's session begins.
func Counter() *client.State {
	return &client.State{
		Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(1.0)}},
		Parameters: filled(0),
	}
}

// SavedCounter is Counter for a session that advances by saves.
func SavedCounter() *client.State { return &client.State{Rule: client.NoRule, Parameters: filled(0)} }

// Applied returns how many steps have been acknowledged.
func (h *History) Applied() int64 { return h.applied.Load() }

// Check requires the history to be linearizable. Nothing may be in flight.
func (h *History) Check(t testing.TB, run *client.Session) {
	// The log says which steps of unknown outcome were applied. Those may have taken effect at any later time.
	logged := map[float64]bool{}
	for summary, err := range run.Steps(t.Context(), 0) {
		require.NoError(t, err)
		require.NotContains(t, logged, summary.GetMetrics()["amount"], "a step was applied twice")
		logged[summary.GetMetrics()["amount"]] = true
	}
	for _, operation := range h.unknown {
		operation.Return = h.now()
		if logged[operation.Input.(add).amount] {
			h.operations = append(h.operations, operation)
		}
	}
	require.NoError(t, h.Read(t.Context(), run))
	t.Logf("%d operations, %d steps, %d of unknown outcome", len(h.operations), len(logged), len(h.unknown))
	assert.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(counterModel, h.operations, Patience))
}
