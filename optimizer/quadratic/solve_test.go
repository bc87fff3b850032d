package quadratic_test

import (
	"encoding/json"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gonum.org/v1/gonum/mat"

	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

var rules = []optimizer.Rule{optimizer.Momentum, optimizer.HeavyBall, optimizer.Nesterov}

// valley is f = x²/2 + 2y² from (2, 1), with η = 1/4 and β = 4/5.
func valley(rule optimizer.Rule) quadratic.Problem {
	return quadratic.Problem{
		Rule: rule, Start: []float64{2, 1}, Center: []float64{0, 0}, Curvature: []float64{1, 4}, LR: 0.25,
		Momentum: 0.8, Steps: 8,
	}
}

// bowl is f = x²/2 from 4, with η = β = 1/2.
func bowl(rule optimizer.Rule, steps int) quadratic.Problem {
	return quadratic.Problem{
		Rule: rule, Start: []float64{4}, Center: []float64{0}, Curvature: []float64{1}, LR: 0.5, Momentum: 0.5,
		Steps: steps,
	}
}

func solve(t *testing.T, p quadratic.Problem) quadratic.Result {
	t.Helper()
	result, err := quadratic.Solve(p)
	require.NoError(t, err)
	return result
}

func TestWorkedValues(t *testing.T) {
	rows := solve(t, valley(optimizer.Momentum)).History
	assert.InDeltaSlice(t, []float64{3.1, 3.2}, rows[2].V, 1e-14)
	assert.InDeltaSlice(t, []float64{0.725, -0.8}, rows[2].X, 1e-14)
	assert.InDeltaSlice(t, []float64{4, 1.125, 1.5428125}, []float64{rows[0].F, rows[1].F, rows[2].F}, 1e-14)

	forgetful := valley(optimizer.Momentum)
	forgetful.Momentum, forgetful.Steps = 0, 2
	assert.Equal(t, []float64{1.125, 0}, solve(t, forgetful).Final().X)

	assert.Equal(t, quadratic.Row{
		K: 4, X: []float64{-7. / 32}, V: []float64{-3. / 32}, Probe: []float64{-7. / 16}, G: []float64{-7. / 16},
		F: 49. / 2048,
	}, solve(t, bowl(optimizer.Nesterov, 4)).Final())
	assert.Equal(t, []float64{-0.5}, solve(t, bowl(optimizer.HeavyBall, 5)).Final().X,
		"step 4 stood still, and step 5 moves")
}

func TestMakesExactlyTheStepsAsked(t *testing.T) {
	for _, steps := range []int{0, 1, quadratic.MaxSteps} {
		p := bowl(optimizer.Nesterov, steps)
		p.Start = p.Center
		result := solve(t, p)
		assert.Len(t, result.History, steps+1)
		assert.Equal(t, steps, result.GradientEvaluations)
		assert.Equal(t, steps+1, result.LossEvaluations)
	}
}

func TestFlatCoordinateStays(t *testing.T) {
	p := bowl(optimizer.HeavyBall, 9)
	p.Curvature, p.LR = []float64{0}, quadratic.MaxMagnitude
	assert.Equal(t, []float64{4}, solve(t, p).Final().X)
}

func TestLossIsSummedInOrder(t *testing.T) {
	p := quadratic.Problem{Center: []float64{0, 0, 0}, Curvature: []float64{1, 2, 1}}
	// Terms of 2⁻⁵³ and 2⁻⁵⁴ vanish beside 1 unless they are added together first.
	assert.InDelta(t, 0.5, p.Loss([]float64{1, 0x1p-27, 0x1p-27}), 0)
	assert.InDelta(t, 0.5+0x1p-53, p.Loss([]float64{0x1p-27, 0x1p-27, 1}), 0)
}

// transition maps (error, velocity) to their next values, for one curvature.
func transition(rule optimizer.Rule, lr, beta, a float64) *mat.Dense {
	return mat.NewDense(2, 2, map[optimizer.Rule][]float64{
		optimizer.Momentum:  {1 - lr*a, -lr * beta, a, beta},
		optimizer.HeavyBall: {1 - lr*a, beta, -lr * a, beta},
		optimizer.Nesterov:  {1 - lr*a, beta * (1 - lr*a), -lr * a, beta * (1 - lr*a)},
	}[rule])
}

func TestBatchMatchesMatrixPowers(t *testing.T) {
	starts := [][]float64{{2, 1}, {-2, -1}, {0, 0}}
	for _, rule := range rules {
		p := valley(rule)
		results, err := quadratic.SolveBatch(p, starts)
		require.NoError(t, err)
		for i, start := range starts {
			for k, row := range results[i].History {
				for j, a := range p.Curvature {
					var power mat.Dense
					power.Pow(transition(rule, p.LR, p.Momentum, a), k)
					assert.InDelta(t, power.At(0, 0)*start[j], row.X[j], 1e-12)
					assert.InDelta(t, power.At(1, 0)*start[j], row.V[j], 1e-12)
				}
			}
		}
	}
}

func TestOverflowNamesTheStep(t *testing.T) {
	// Each step multiplies x by 1 − 10¹², so from 1 its square overflows at step 13.
	p := bowl(optimizer.Momentum, 100)
	p.Curvature, p.LR, p.Momentum = []float64{1e6}, 1e6, 0
	results, err := quadratic.SolveBatch(p, [][]float64{{0}, {1e-100}, {1}, {1e-50}})
	require.EqualError(t, err, "start 2: step 13: the loss overflows float64")
	require.ErrorIs(t, err, quadratic.ErrLossOverflow)
	assert.Nil(t, results)

	p.Momentum, p.Velocity = 0.9, []float64{1e308}
	_, err = quadratic.Solve(p)
	require.EqualError(t, err, "step 1: element 0 of the parameters would become -Inf")

	_, err = quadratic.SolveBatch(p, [][]float64{{1}, {1, 2}})
	require.ErrorContains(t, err, "start 1: center has length 1")
}

func TestValidation(t *testing.T) {
	for want, spoil := range map[string]func(*quadratic.Problem){
		`rule is "sgd"`:            func(p *quadratic.Problem) { p.Rule = optimizer.SGD },
		"steps is -1":              func(p *quadratic.Problem) { p.Steps = -1 },
		"steps is 2001":            func(p *quadratic.Problem) { p.Steps = 2001 },
		"start has 0 coordinates":  func(p *quadratic.Problem) { p.Start = nil },
		"start has 33 coordinates": func(p *quadratic.Problem) { p.Start = make([]float64, 33) },
		"curvature has length 1":   func(p *quadratic.Problem) { p.Curvature = p.Curvature[:1] },
		"velocity has length 1":    func(p *quadratic.Problem) { p.Velocity = []float64{1} },
		"start[1] is NaN":          func(p *quadratic.Problem) { p.Start[1] = math.NaN() },
		"center[0] is -1.000001e":  func(p *quadratic.Problem) { p.Center[0] = -1_000_001 },
		"curvature[0] is -1":       func(p *quadratic.Problem) { p.Curvature[0] = -1 },
		"curvature[1] is 2e+06":    func(p *quadratic.Problem) { p.Curvature[1] = 2e6 },
		"velocity[0] is +Inf":      func(p *quadratic.Problem) { p.Velocity = []float64{math.Inf(1), 0} },
		"lr is 0":                  func(p *quadratic.Problem) { p.LR = 0 },
		"lr is 2e+06, but":         func(p *quadratic.Problem) { p.LR = 2e6 },
		"momentum is 1":            func(p *quadratic.Problem) { p.Momentum = 1 },
		"momentum is -1":           func(p *quadratic.Problem) { p.Momentum = -1 },
	} {
		for _, rule := range rules {
			p := valley(rule)
			spoil(&p)
			result, err := quadratic.Solve(p)
			require.ErrorContains(t, err, want)
			assert.Empty(t, result.History)
		}
	}
}

func TestGuard(t *testing.T) {
	for _, rule := range rules {
		p := valley(rule)
		p.Curvature[1], p.LR = 3, 1./3
		require.NoError(t, p.Validate())
		p.LR = math.Nextafter(p.LR, 1)
		_, guarded := errors.AsType[*quadratic.GuardError](p.Validate())
		assert.Equal(t, rule != optimizer.Momentum, guarded, rule)
		p.NoGuard = true
		require.NoError(t, p.Validate())
	}
}

// descent is a Stepper that reuses its memory and spoils the gradient it is given.
type descent struct{ x, v []float64 }

func (d *descent) Probe() []float64 { return d.x }

func (d *descent) Step(gradient []float64) (x, v []float64, err error) {
	if d.x[0] == 1 {
		return nil, nil, errors.ErrUnsupported
	}
	d.v[0], gradient[0] = -gradient[0]/2, math.NaN()
	d.x[0] += d.v[0]
	return d.x, d.v, nil
}

func TestSolveWith(t *testing.T) {
	result, err := quadratic.SolveWith(bowl(optimizer.HeavyBall, 2), &descent{[]float64{4}, []float64{0}})
	require.NoError(t, err)
	text, err := json.Marshal(result)
	require.NoError(t, err)
	assert.JSONEq(t, `{"history": [
		{"k": 0, "x": [4], "v": [0], "probe": null, "g": null, "f": 8},
		{"k": 1, "x": [2], "v": [-2], "probe": [4], "g": [4], "f": 2},
		{"k": 2, "x": [1], "v": [-1], "probe": [2], "g": [2], "f": 0.5}]}`, string(text))

	_, err = quadratic.SolveWith(bowl(optimizer.HeavyBall, 4), &descent{[]float64{4}, []float64{0}})
	assert.Equal(t, &quadratic.StepError{Step: 3, Err: errors.ErrUnsupported}, err)
}

func TestSpectralRadiusMatchesEigenvalues(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 0))
	for range 300 {
		rule, lr, beta, a := rules[rng.IntN(3)], 0.01+rng.Float64(), rng.Float64(), 6*rng.Float64()
		var eigen mat.Eigen
		require.True(t, eigen.Factorize(transition(rule, lr, beta, a), mat.EigenNone))
		var moduli []float64
		for _, value := range eigen.Values(nil) {
			moduli = append(moduli, math.Hypot(real(value), imag(value)))
		}
		radius, err := quadratic.SpectralRadius(rule, lr, beta, a)
		require.NoError(t, err)
		assert.InDelta(t, slices.Max(moduli), radius, 1e-9)
		if lr*a <= 1 {
			assert.Less(t, radius, 1.0, "the guard is enough for convergence")
		}
	}
}

func TestStabilityAtTheEdges(t *testing.T) {
	for curvature, want := range map[float64]float64{0: 1, 3: 1, 1e200: 1e200} {
		radius, err := quadratic.SpectralRadius(optimizer.HeavyBall, 1, 0.5, curvature)
		require.NoError(t, err)
		assert.InEpsilon(t, want, radius, 1e-15)
	}
	_, err := quadratic.SpectralRadius(optimizer.HeavyBall, 1, 0.5, -1)
	require.ErrorContains(t, err, "curvature is -1")
	for _, bounds := range [][2]float64{{0, 1}, {2, 1}, {math.NaN(), 1}, {1, math.Inf(1)}, {1e-40, 1}} {
		_, _, err := quadratic.NesterovTuning(bounds[0], bounds[1])
		assert.ErrorContains(t, err, "μ", bounds)
	}
}
