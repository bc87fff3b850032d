package quadratic_test

import (
	"encoding/json"
	"math/big"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

func vector(t *testing.T, text string) []*big.Rat {
	t.Helper()
	v, err := quadratic.ParseVector(text)
	require.NoError(t, err)
	return v
}

func text(values ...*big.Rat) string {
	var parts []string
	for _, value := range values {
		parts = append(parts, value.RatString())
	}
	return strings.Join(parts, ",")
}

func exactValley(t *testing.T, rule optimizer.Rule) quadratic.ExactProblem {
	return quadratic.ExactProblem{
		Rule: rule, Start: vector(t, "2,1"), Center: vector(t, "0,0"), Curvature: vector(t, "1,4"),
		LR: big.NewRat(1, 4), Momentum: big.NewRat(4, 5), Steps: 8,
	}
}

func solveExact(t *testing.T, p quadratic.ExactProblem) []quadratic.ExactRow {
	t.Helper()
	result, err := quadratic.SolveExact(p)
	require.NoError(t, err)
	return result.History
}

func TestExactLossRises(t *testing.T) {
	row := solveExact(t, exactValley(t, optimizer.Momentum))[2]
	assert.Equal(t, "2,4", text(row.PreviousVelocity...))
	assert.Equal(t, "8/5,16/5", text(row.Carry...))
	assert.Equal(t, "-31/40,-4/5", text(row.Displacement...))
	encoded, err := json.Marshal(row)
	require.NoError(t, err)
	assert.JSONEq(t, `{"k": 2, "x": ["29/40", "-4/5"], "v": ["31/10", "16/5"],
		"probe": ["3/2", "0"], "g": ["3/2", "0"], "f": "4937/3200"}`, string(encoded))
}

func TestExactMotionAtZeroGradient(t *testing.T) {
	p := exactValley(t, optimizer.Momentum)
	p.Start, p.Velocity = p.Center, vector(t, "1,-2")
	assert.Equal(t, "k=1 x=(-1/5,2/5) v=(4/5,-8/5) probe=(0,0) g=(0,0) f=17/50", solveExact(t, p)[1].String())
}

func TestExactWithoutMemory(t *testing.T) {
	p := exactValley(t, optimizer.Momentum)
	p.Momentum, p.Velocity = new(big.Rat), vector(t, "99,-99")
	rows := solveExact(t, p)
	assert.Equal(t, "2,4", text(rows[1].V...))
	assert.Equal(t, "3/2,0", text(rows[1].X...))
	assert.Equal(t, "9/8,0", text(rows[2].X...))
}

func TestVelocityIsAGeometricSumOfGradients(t *testing.T) {
	p := exactValley(t, optimizer.Momentum)
	rows := solveExact(t, p)
	sum, weight := new(big.Rat), big.NewRat(1, 1)
	for k := p.Steps; k > 0; k-- {
		sum.Add(sum, new(big.Rat).Mul(weight, rows[k].G[1]))
		weight.Mul(weight, p.Momentum)
	}
	assert.Equal(t, text(sum), text(rows[p.Steps].V[1]))

	// A constant gradient of 1 gives (1 − βⁿ)/(1 − β), which tends to 5.
	s, err := optimizer.New(optimizer.Momentum, optimizer.Hyperparameters{LR: 0.25, Momentum: 0.8}, []float64{0})
	require.NoError(t, err)
	want := map[uint64]float64{1: 1, 2: 9. / 5, 3: 61. / 25, 4: 369. / 125, 200: 5}
	for range 200 {
		_, err := s.Step([]float64{1})
		require.NoError(t, err)
		if velocity, ok := want[s.Updates]; ok {
			assert.InDelta(t, velocity, s.Velocity[0], 1e-14)
		}
	}
}

func TestExactSecondOrderRecurrence(t *testing.T) {
	// x[k+1] = A·x[k] − B·x[k−1]: A = 1 + β − ηa and B = β, or for Nesterov
	// A = (1 − ηa)(1 + β) and B = (1 − ηa)β.
	for rule, coefficients := range map[optimizer.Rule][2]string{
		optimizer.Momentum:  {"31/20,4/5", "4/5,4/5"},
		optimizer.HeavyBall: {"31/20,4/5", "4/5,4/5"},
		optimizer.Nesterov:  {"27/20,0", "3/5,0"},
	} {
		a, b, rows := vector(t, coefficients[0]), vector(t, coefficients[1]), solveExact(t, exactValley(t, rule))
		for k := range len(rows) - 1 {
			for j := range a {
				want := new(big.Rat).Mul(a[j], rows[k].X[j])
				want.Sub(want, new(big.Rat).Mul(b[j], rows[max(k-1, 0)].X[j]))
				assert.Equal(t, text(want), text(rows[k+1].X[j]), "%s, step %d", rule, k+1)
			}
		}
	}
}

func TestHeavyBallVelocityIsMinusRateTimesMomentums(t *testing.T) {
	heavy := solveExact(t, exactValley(t, optimizer.HeavyBall))
	for k, row := range solveExact(t, exactValley(t, optimizer.Momentum)) {
		assert.Equal(t, text(row.X...), text(heavy[k].X...))
		for j, b := range row.V {
			assert.Equal(t, text(new(big.Rat).Mul(big.NewRat(-1, 4), b)), text(heavy[k].V[j]))
		}
	}
}

// With few binary digits in every input, float64 does not round.
func TestExactAgreesWithFloat(t *testing.T) {
	for _, rule := range rules {
		p := bowl(rule, 12)
		p.Center, p.Velocity = []float64{-0.5}, []float64{3}
		rows := solveExact(t, quadratic.ExactProblem{
			Rule: rule, Start: vector(t, "4"), Center: vector(t, "-.5"), Curvature: vector(t, "1"),
			Velocity: vector(t, "3"),
			LR:       big.NewRat(1, 2), Momentum: big.NewRat(1, 2), Steps: p.Steps,
		})
		for k, row := range solve(t, p).History[1:] {
			exact := func(x float64) *big.Rat { return new(big.Rat).SetFloat64(x) }
			want := rows[k+1]
			assert.Equal(t, text(want.X[0], want.V[0], want.Probe[0], want.G[0], want.F),
				text(exact(row.X[0]), exact(row.V[0]), exact(row.Probe[0]), exact(row.G[0]), exact(row.F)))
		}
	}
}

func TestExactLimits(t *testing.T) {
	p := exactValley(t, optimizer.Momentum)
	p.Steps = 1000
	assert.Len(t, solveExact(t, p), 1001)

	p.Momentum = vector(t, "0."+strings.Repeat("9", 100))[0]
	_, err := quadratic.SolveExact(p)
	require.ErrorIs(t, err, quadratic.ErrTooManyDigits)
	require.ErrorContains(t, err, "step ")

	p.Momentum = vector(t, "1e-400")[0]
	require.ErrorContains(t, p.Validate(), "momentum has a number of about 400 digits")
	p.Momentum = nil
	require.ErrorContains(t, p.Validate(), "momentum lacks a value")
	p.Momentum = big.NewRat(1, 1)
	require.ErrorContains(t, p.Validate(), "momentum is 1")
}

func TestExactGuardAllowsExactlyOneOverL(t *testing.T) {
	p := exactValley(t, optimizer.Nesterov)
	for n := int64(1); n < 100; n++ {
		p.Curvature, p.LR = []*big.Rat{big.NewRat(n, 10), new(big.Rat)}, big.NewRat(10, n)
		require.NoError(t, p.Validate())
	}
	p.LR = big.NewRat(1, 9)
	var guard *quadratic.GuardError
	require.ErrorAs(t, p.Validate(), &guard)
}

func TestParse(t *testing.T) {
	for typed, want := range map[string]string{
		"0.8": "4/5", " 4 / 5 ": "4/5", "8E-1": "4/5", "+.8": "4/5", "−1.5/2": "-3/4", "010/08": "5/4", "010": "10",
		"(2, 1)": "2,1", "[3/2,0]": "3/2,0",
	} {
		assert.Equal(t, want, text(vector(t, typed)...), typed)
	}
	for typed, want := range map[string]string{
		"": "not a number", "1,,2": "not a number", "1 2": "not a number", "0x10": "not a number",
		"1_0": "not a number",
		"nan": "not a number", "1/2/3": "not a number", "1e999999999": "not a number", "(1": "not a number",
		"1/0": "divides by zero", "1e999": "too large",
		strings.Repeat("1", 1001): "at most 1000", strings.Repeat("1,", 32) + "1": "at most 32",
	} {
		_, err := quadratic.ParseFloats(typed)
		require.ErrorContains(t, err, want, typed)
	}
	floats, err := quadratic.ParseFloats("0.1, 1/3, 5e-324")
	require.NoError(t, err)
	assert.Equal(t, []float64{0.1, 1. / 3, 5e-324}, floats)
}
