package optimizer_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
)

// typical returns settings under which the rule has momentum, if it can.
func typical(rule optimizer.Rule) optimizer.Hyperparameters {
	h := rule.Defaults()
	if slices.Contains(rule.Uses(), "momentum") {
		h.LR, h.Momentum, h.Nesterov = 0.1, 0.9, rule == optimizer.SGD
	}
	return h
}

// noise returns values in (−1, 1) that are the same on every platform.
func noise[T optimizer.Float](rng *rand.Rand, n int) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = T(float64(int64(rng.Uint64())>>11) / (1 << 52))
	}
	return values
}

func zeroSlots[T optimizer.Float](n int) (slots optimizer.Slots[T]) {
	for slot := range optimizer.SlotCount {
		*slots.At(slot) = make([]T, n)
	}
	return slots
}

func applyInChunks[T optimizer.Float](
	u optimizer.Update, dst, src optimizer.Slots[T], gradient []T, chunk int,
) (total optimizer.SquaredNorms, err error) {
	for from := 0; from < len(gradient); from += chunk {
		to := min(from+chunk, len(gradient))
		cut := func(s optimizer.Slots[T]) optimizer.Slots[T] {
			for slot := range optimizer.SlotCount {
				*s.At(slot) = (*s.At(slot))[from:to]
			}
			return s
		}
		norms, err := optimizer.Apply(u, cut(dst), cut(src), gradient[from:to])
		if err != nil {
			return total, err
		}
		total.Gradient += norms.Gradient
		total.Velocity += norms.Velocity
		total.Displacement += norms.Displacement
	}
	return total, nil
}

func newState[T optimizer.Float](
	t *testing.T, rule optimizer.Rule, h optimizer.Hyperparameters, x []T,
) *optimizer.State[T] {
	t.Helper()
	s, err := optimizer.New(rule, h, x)
	require.NoError(t, err)
	return s
}

func step[T optimizer.Float](t *testing.T, s *optimizer.State[T], gradient []T) optimizer.SquaredNorms {
	t.Helper()
	norms, err := s.Step(gradient)
	require.NoError(t, err)
	return norms
}

// forEachRule runs one test for every rule in both precisions.
func forEachRule(t *testing.T, single, double func(*testing.T, optimizer.Rule)) {
	for _, rule := range optimizer.Rules() {
		t.Run(string(rule)+"/float32", func(t *testing.T) { single(t, rule) })
		t.Run(string(rule)+"/float64", func(t *testing.T) { double(t, rule) })
	}
}
