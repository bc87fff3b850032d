package optimizer_test

import (
	"encoding/json"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
)

func TestInterruptedRunHasTheSameBits(t *testing.T) {
	forEachRule(t, testInterruptedRun[float32], testInterruptedRun[float64])
}

// One run steps in place. The other is refused, saved and restored between steps.
func testInterruptedRun[T optimizer.Float](t *testing.T, rule optimizer.Rule) {
	const n = 21
	plain := newState(t, rule, variedSettings(rule, 0), series[T](0, n))
	troubled := plain.Clone()
	for k := range 40 {
		plain.Hyperparameters, troubled.Hyperparameters = variedSettings(rule, k), variedSettings(rule, k)
		_, err := plain.StepInPlace(series[T](k+1, n))
		require.NoError(t, err)

		before, bad := troubled.Clone(), series[T](99, n)
		bad[n-1] = T(math.NaN())
		for _, gradient := range [][]T{bad, bad[1:]} {
			_, err = troubled.Step(gradient)
			require.Error(t, err)
			require.Equal(t, before, troubled.Clone())
		}
		if k%7 == 3 {
			saved, err := json.Marshal(troubled)
			require.NoError(t, err)
			troubled = nil
			require.NoError(t, json.Unmarshal(saved, &troubled))
		}
		step(t, troubled, series[T](k+1, n))
		require.Equal(t, plain.Clone(), troubled.Clone(), "step %d", k)
	}
}

func TestFailedStepInPlaceSpoilsTheState(t *testing.T) {
	s := newState(t, optimizer.Momentum, typical(optimizer.Momentum), []float64{1, 2})
	_, err := s.StepInPlace([]float64{1})
	require.ErrorContains(t, err, "length 1")
	_, err = s.StepInPlace([]float64{1, math.Inf(1)})
	requireNotFinite(t, err, "gradient", 1)
	_, err = s.Step([]float64{1, 1})
	require.ErrorIs(t, err, optimizer.ErrSpoiled)
}

func TestBadInputIsRefused(t *testing.T) {
	_, err := optimizer.New(optimizer.Adam, optimizer.Adam.Defaults(), []float64{0, math.NaN()})
	require.EqualError(t, err, "element 1 of the parameters is NaN")

	s := newState(t, optimizer.Adam, optimizer.Adam.Defaults(), []float64{0})
	require.EqualError(t, s.SetVelocity([]float64{math.Inf(1)}), "element 0 of the velocity is +Inf")
	require.ErrorContains(t, s.SetVelocity([]float64{1, 2}), "length 2")
	s.Hyperparameters.Beta1 = 2
	_, err = s.Step([]float64{1})
	require.ErrorContains(t, err, "beta1 is 2")
}

func TestFirstStepUsesASuppliedVelocity(t *testing.T) {
	for _, rule := range optimizer.Rules() {
		s := newState(t, rule, typical(rule), []float64{0})
		if err := s.SetVelocity([]float64{10}); !rule.Slots().Has(optimizer.SlotVelocity) {
			require.ErrorContains(t, err, "no velocity")
			continue
		}
		step(t, s, []float64{0})
		assert.Contains(t, []float64{9, 10 * s.Hyperparameters.Beta2}, s.Velocity[0], rule)
		assert.NotZero(t, s.Parameters[0], rule)
	}
}

func TestNewMomentumWaitsForTheNextProbe(t *testing.T) {
	s := newState(t, optimizer.Nesterov, settings{LR: 1, Momentum: 0.5}, []float64{0})
	require.NoError(t, s.SetVelocity([]float64{8}))
	s.Hyperparameters.Momentum = 0.25
	assert.Equal(t, []float64{4}, s.Probe())
	step(t, s, []float64{0})
	assert.Equal(t, []float64{4}, s.Velocity)
	assert.Equal(t, []float64{5}, s.Probe())
	step(t, s, []float64{0})
	assert.Equal(t, []float64{1}, s.Velocity)
}

func TestConvertedRunContinues(t *testing.T) {
	h := typical(optimizer.Momentum)
	for from, to := range map[optimizer.Rule]optimizer.Rule{
		optimizer.Momentum: optimizer.HeavyBall, optimizer.HeavyBall: optimizer.SGD, optimizer.SGD: optimizer.Momentum,
	} {
		original := newState(t, from, h, series[float64](0, 5))
		step(t, original, series[float64](1, 5))
		converted := original.Clone()
		converted.Rule = to
		require.NoError(t, optimizer.ConvertVelocity(converted.Velocity, from, to, h.LR))
		for k := range 5 {
			step(t, original, series[float64](k+2, 5))
			step(t, converted, series[float64](k+2, 5))
		}
		assert.InDeltaSlice(t, original.Parameters, converted.Parameters, 1e-14, from)
	}
}

func TestRefusedConversionChangesNothing(t *testing.T) {
	v := []float32{1, 1e30}
	requireNotFinite(t, optimizer.ConvertVelocity(v, optimizer.HeavyBall, optimizer.Momentum, 1e-20), "velocity", 1)
	for _, lr := range []float64{0, -1, 1e-60, math.NaN(), math.Inf(1)} {
		require.ErrorContains(t, optimizer.ConvertVelocity(v, optimizer.Momentum, optimizer.HeavyBall, lr), "lr is")
	}
	require.ErrorContains(t, optimizer.ConvertVelocity(v, optimizer.Adam, optimizer.HeavyBall, 1), `"adam"`)
	assert.Equal(t, []float32{1, 1e30}, v)
}
