package optimizer_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
)

func plan(rule optimizer.Rule) optimizer.Update {
	return rule.Plan(typical(rule), optimizer.Progress{Updates: 3, HasVelocity: true, ProbeMomentum: 0.9})
}

func TestChunksAndCoresChangeNoBit(t *testing.T) {
	forEachRule(t, testChunks[float32], testChunks[float64])
}

func testChunks[T optimizer.Float](t *testing.T, rule optimizer.Rule) {
	const n = 300_007 // enough to be shared among cores
	src, gradient := zeroSlots[T](n), series[T](1, n)
	src.Parameters, src.Velocity = series[T](2, n), series[T](3, n)
	want := zeroSlots[T](n)
	wantNorms, err := optimizer.Apply(plan(rule), want, src, gradient)
	require.NoError(t, err)
	for chunk, cores := range map[int]int{3: 1, 1001: 0, 1 << 16: 1, 1<<16 + 1: 2, 1 << 17: 5} {
		got := zeroSlots[T](n)
		norms, err := applyInChunks(plan(rule).ForModelSize(1<<30).OnCores(cores), got, src, gradient, chunk)
		require.NoError(t, err)
		assert.True(t, slices.Equal(want.Parameters, got.Parameters) && slices.Equal(want.Velocity, got.Velocity) &&
			slices.Equal(want.SecondMoment, got.SecondMoment), "chunks of %d", chunk)
		assert.InEpsilon(t, wantNorms.Displacement, norms.Displacement, 1e-10)
	}
}

func TestNormsOfHugeAndTinyValues(t *testing.T) {
	const n = 1003
	for _, g := range []float32{0x1p125, 1, 0x1p-140} {
		s := newState(t, optimizer.Momentum, settings{LR: 0.5, Momentum: 0.5}, make([]float32, n))
		require.NoError(t, s.SetVelocity(slices.Repeat([]float32{4 * g}, n)))
		sum := n * float64(g) * float64(g)
		assert.Equal(t, optimizer.SquaredNorms{Gradient: sum, Velocity: 9 * sum, Displacement: 2.25 * sum},
			step(t, s, slices.Repeat([]float32{g}, n)))
	}

	s := newState(t, optimizer.Momentum, settings{LR: 1}, []float64{0})
	assert.True(t, math.IsInf(step(t, s, []float64{1e200}).Gradient, 1))
	assert.Equal(t, []float64{-1e200}, s.Parameters, "a sum that overflows does not refuse a finite state")
}

func TestBadGradientIsFoundAnywhere(t *testing.T) {
	forEachRule(t, testBadGradient[float32], testBadGradient[float64])
}

func testBadGradient[T optimizer.Float](t *testing.T, rule optimizer.Rule) {
	const n = 37
	for index := range n {
		for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
			gradient := series[T](1, n)
			gradient[index] = T(bad)
			_, err := optimizer.Apply(plan(rule), zeroSlots[T](n), zeroSlots[T](n), gradient)
			requireNotFinite(t, err, "gradient", index)
		}
	}
}

func requireNotFinite(t *testing.T, err error, what string, index int) {
	t.Helper()
	var notFinite *optimizer.NotFiniteError
	require.ErrorAs(t, err, &notFinite)
	require.Equal(t, what, notFinite.What)
	require.Equal(t, index, notFinite.Index)
	require.True(t, math.IsNaN(notFinite.Value) || math.IsInf(notFinite.Value, 0))
}

func TestOverflowNamesItsCause(t *testing.T) {
	t.Run("float32", func(t *testing.T) { testOverflow[float32](t, math.MaxFloat32) })
	t.Run("float64", func(t *testing.T) { testOverflow[float64](t, math.MaxFloat64) })
}

func testOverflow[T optimizer.Float](t *testing.T, largest T) {
	for _, c := range []struct {
		rule    optimizer.Rule
		x, v, g T // as shares of the largest value
		what    string
	}{
		{optimizer.Momentum, 0, 1, 1, "velocity"},
		{optimizer.HeavyBall, 1, 0.5, 0, "parameters"},
		{optimizer.Nesterov, 0.5, 0.5, 0, "probe"},
		{optimizer.SGD, 1, 0, -0.1, "parameters"},
		{optimizer.Adam, 0, 0, 0.5, "second moment"},
		{optimizer.Yogi, 0, 0, 0.5, "second moment"},
		{optimizer.Adagrad, 0, 0, 0.5, "second moment"},
	} {
		const n = 37
		for index := range n {
			slots, gradient := zeroSlots[T](n), make([]T, n)
			slots.Parameters[index], slots.Velocity[index], gradient[index] = c.x*largest, c.v*largest, c.g*largest
			_, err := optimizer.Apply(plan(c.rule), slots, slots, gradient)
			requireNotFinite(t, err, c.what, index)
		}
	}
}

func TestApplyRefusesMisuse(t *testing.T) {
	whole, short, gradient := zeroSlots[float32](64), zeroSlots[float32](64), make([]float32, 64)
	short.SecondMoment = short.SecondMoment[:63]
	_, err := optimizer.Apply(plan(optimizer.Adam), whole, short, gradient)
	require.ErrorContains(t, err, "63 elements in the second moment")
	_, err = optimizer.Apply(plan(optimizer.Adam), short, whole, gradient)
	require.ErrorContains(t, err, "63 elements in the second moment")
	_, err = optimizer.Apply(plan("newton"), whole, whole, gradient)
	require.ErrorContains(t, err, "known rule")
	assert.Panics(t, func() { optimizer.Probe(gradient, gradient, short.SecondMoment, 0.9) })
}

func TestChunksDoNotAllocate(t *testing.T) {
	const n = 1 << 18
	dst, src, gradient := zeroSlots[float32](n), zeroSlots[float32](n), series[float32](1, n)
	for _, rule := range optimizer.Rules() {
		h := typical(rule)
		assert.Zero(t, testing.AllocsPerRun(8, func() {
			if _, err := optimizer.Apply(rule.Plan(h, optimizer.Progress{}), dst, src, gradient); err != nil {
				t.Error(err)
			}
			optimizer.Probe(dst.Parameters, src.Parameters, src.Velocity, 0.9)
		}), rule)
	}
}

func TestExchangeIsApplyThatAnswersInPlace(t *testing.T) {
	forEachRule(t, testExchange[float32], testExchange[float64])
}

func testExchange[T optimizer.Float](t *testing.T, rule optimizer.Rule) {
	const n = 1003
	gradient := noise[T](rand.New(rand.NewPCG(1, 2)), n)
	want, got, kept, shared := zeroSlots[T](n), zeroSlots[T](n), make([]T, n), slices.Clone(gradient)
	_, err := optimizer.Apply(plan(rule), want, zeroSlots[T](n), gradient)
	require.NoError(t, err)
	_, err = optimizer.Exchange(plan(rule), got, zeroSlots[T](n), kept, shared)
	require.NoError(t, err)
	require.Equal(t, []any{want, gradient, want.Parameters}, []any{got, kept, shared})
	_, err = optimizer.Exchange(plan(rule), got, zeroSlots[T](n), kept, shared[1:])
	require.ErrorContains(t, err, "length 1002")
}
