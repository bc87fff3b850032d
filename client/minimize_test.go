package client_test

import (
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// identity is the gradient of x²/2.
func identity(at client.Tensors) (client.Tensors, error) { return at, nil }

func minimize(t *testing.T, s *client.Session, gradient client.GradientFunc, until client.Until) client.Minimized {
	t.Helper()
	result, err := s.Minimize(t.Context(), gradient, until)
	require.NoError(t, err)
	return result
}

// From x = 4, heavy ball has no gradient at step 2 and no velocity at step 4, and is at rest at neither.
func TestMinimizeNeedsBothToBeSmall(t *testing.T) {
	c := connect(t)
	for name, until := range map[string]client.Until{"absolute": {AbsTol: 1e-9}, "relative": {RelTol: 1e-9}} {
		s := create(t, c, name, halves(optimizer.HeavyBall, w(4)))
		for _, stop := range []struct {
			step uint64
			x    float64
		}{{2, 0}, {2, 0}, {4, -1}, {4, -1}, {5, -0.5}} {
			until.Steps = stop.step
			assert.False(t, minimize(t, s, identity, until).Converged)
			assert.Equal(t, stop.step, s.StepCount())
			assert.Equal(t, []float64{stop.x}, s.Parameters()["w"].Float64s())
		}
	}
}

func TestMinimizeStopsAtTheFirstStepWithinTolerance(t *testing.T) {
	c := connect(t)
	const abs, rel, center = 1e-7, 1e-6, 3
	gradient := func(at client.Tensors) (client.Tensors, error) { return w(at["w"].Float64s()[0] - center), nil }
	for _, rule := range []optimizer.Rule{optimizer.Momentum, optimizer.HeavyBall, optimizer.Nesterov} {
		local, err := optimizer.New(rule, optimizer.Hyperparameters{LR: 0.5, Momentum: 0.5}, []float64{103})
		require.NoError(t, err)
		for done := false; !done; {
			_, err := local.Step([]float64{local.Probe()[0] - center})
			require.NoError(t, err)
			scale := math.Abs(local.Parameters[0])
			if rule == optimizer.Momentum {
				scale = 100
			}
			done = math.Abs(local.Velocity[0]) <= abs+rel*scale && math.Abs(local.Parameters[0]-center) <= abs+rel*100
		}
		s := create(t, c, string(rule), halves(rule, w(103)))
		until := client.Until{AbsTol: abs, RelTol: rel}
		result := minimize(t, s, gradient, until)
		assert.True(t, result.Converged)
		servertest.RequireBits(t, local.Parameters, s.Parameters()["w"], string(rule))

		until.GradientScale = result.GradientScale
		assert.True(t, minimize(t, open(t, c, string(rule)), gradient, until).Converged)
		requireInSync(t, c, s)
	}
}

func TestMinimizeTestsTheGradientAtXNotAtTheProbe(t *testing.T) {
	state := halves(optimizer.Nesterov, w(0x1p-11))
	state.Velocity = w(-0x1p-10) // The probe is the minimum, and the velocity is within tolerance.
	steep := func(at client.Tensors) (client.Tensors, error) { return w(1e6 * at["w"].Float64s()[0]), nil }
	s := create(t, connect(t), "run", state)
	assert.True(t, minimize(t, s, steep, client.Until{AbsTol: 1e-2}).Converged)
	assert.Equal(t, uint64(1), s.StepCount(), "x reaches the minimum only with this step")
}

func TestMinimizeByStepCountTakesOneGradientAStep(t *testing.T) {
	s := create(t, connect(t), "run", halves(optimizer.Nesterov, w(4)))
	assert.Equal(t, 4, minimize(t, s, identity, client.Until{Steps: 4}).Evaluations)
	assert.Equal(t, []float64{-0.21875}, s.Parameters()["w"].Float64s())
}

func TestMinimizeErrors(t *testing.T) {
	s := create(t, connect(t), "run", halves(optimizer.HeavyBall, w(4)))
	for _, until := range []client.Until{{}, {AbsTol: -1}, {Steps: 1, RelTol: math.NaN()}} {
		_, err := s.Minimize(t.Context(), identity, until)
		require.ErrorIs(t, err, client.ErrInvalid)
	}
	broken := errors.New("no data")
	for _, bad := range []struct {
		gradient  client.Tensors
		err, want error
	}{
		{nil, broken, broken},
		{nil, nil, client.ErrInvalid},
		{client.Tensors{"typo": vector(0)}, nil, client.ErrInvalid},
		{w(math.NaN()), nil, client.ErrNotFinite},
		{w(math.Inf(1)), nil, client.ErrNotFinite},
	} {
		result, err := s.Minimize(t.Context(), func(client.Tensors) (client.Tensors, error) { return bad.gradient, bad.err },
			client.Until{AbsTol: 1, RelTol: 1})
		require.ErrorIs(t, err, bad.want)
		assert.False(t, result.Converged)
	}
}

func TestMinimizeRefusesAToleranceThatWeightDecayKeepsOutOfReach(t *testing.T) {
	s := create(t, connect(t), "run", &client.State{Rule: optimizer.AdamW, Parameters: w(4)})
	_, err := s.Minimize(t.Context(), identity, client.Until{AbsTol: 1e-9})
	require.ErrorIs(t, err, client.ErrInvalid)
	assert.ErrorContains(t, err, "weight decay")
	assert.False(t, minimize(t, s, identity, client.Until{AbsTol: 1e-9, Steps: 2}).Converged)
}
