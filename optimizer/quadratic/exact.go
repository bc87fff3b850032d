package quadratic

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"

	"github.com/optstate/optstate/optimizer"
)

// Limits of an exact run, whose fractions grow with every step. A fraction's digits
// are those of its numerator and denominator together, estimated from their bits.
const (
	MaxInputDigits = 300        // of one input
	MaxDigits      = 12_000     // of one parameter, velocity or loss
	MaxTotalDigits = 10_000_000 // of all of those in a trace
)

// ErrTooManyDigits is the cause of a [StepError] when an exact run outgrows its limits.
var ErrTooManyDigits = errors.New("the exact values have too many digits")

// ExactProblem is a [Problem] in rational numbers, with the same limits.
type ExactProblem struct {
	Rule                     optimizer.Rule
	Start, Center, Curvature []*big.Rat
	Velocity                 []*big.Rat // at the start; empty means zero
	LR, Momentum             *big.Rat
	Steps                    int
	NoGuard                  bool
}

// Validate checks the inputs' digits, then the nearest float64 [Problem]. What only
// rounding takes out of range, such as a learning rate of exactly 1/L, passes.
func (p ExactProblem) Validate() error {
	for _, input := range []struct {
		name   string
		values []*big.Rat
	}{
		{"start", p.Start}, {"center", p.Center}, {"curvature", p.Curvature}, {"velocity", p.Velocity},
		{"lr", []*big.Rat{p.LR}}, {"momentum", []*big.Rat{p.Momentum}},
	} {
		for _, value := range input.values {
			if value == nil {
				return fmt.Errorf("%s lacks a value", input.name)
			}
			if n := digits(value); n > MaxInputDigits {
				return fmt.Errorf("%s has a number of about %d digits, but may have at most %d",
					input.name, n, MaxInputDigits)
			}
		}
	}
	rounded := Problem{
		Rule: p.Rule, Start: mapEach(p.Start, nearest), Center: mapEach(p.Center, nearest),
		Curvature: mapEach(p.Curvature, nearest), Velocity: mapEach(p.Velocity, nearest),
		LR: nearest(p.LR), Momentum: nearest(p.Momentum), Steps: p.Steps,
	}
	one := big.NewRat(1, 1)
	if p.Momentum.Cmp(one) < 0 {
		rounded.Momentum = min(rounded.Momentum, math.Nextafter(1, 0))
	}
	rounded.NoGuard = p.NoGuard || !slices.ContainsFunc(p.Curvature,
		func(a *big.Rat) bool { return mul(p.LR, a).Cmp(one) > 0 })
	return rounded.Validate()
}

// SolveExact makes exactly p.Steps updates without rounding. If the fractions
// outgrow [MaxDigits] or [MaxTotalDigits], it returns a [*StepError] and no rows.
func SolveExact(p ExactProblem) (ExactResult, error) {
	if err := p.Validate(); err != nil {
		return ExactResult{}, err
	}
	clone := func(x *big.Rat) *big.Rat { return new(big.Rat).Set(x) }
	row := ExactRow{X: mapEach(p.Start, clone), V: mapEach(p.Velocity, clone)}
	if len(row.V) == 0 {
		row.V = mapEach(p.Start, func(*big.Rat) *big.Rat { return new(big.Rat) })
	}
	var result ExactResult
	totalDigits := 0
	for k := 0; k <= p.Steps; k++ {
		if k > 0 {
			row = p.advance(row)
			result.GradientEvaluations++
		}
		row.K, row.F = k, p.loss(row.X)
		result.LossEvaluations++
		for _, value := range slices.Concat(row.X, row.V, []*big.Rat{row.F}) {
			totalDigits += digits(value)
			if digits(value) > MaxDigits || totalDigits > MaxTotalDigits {
				return ExactResult{}, &StepError{k, fmt.Errorf("%w (the limits are %d in a number and %d in all): "+
					"take fewer steps or use simpler fractions", ErrTooManyDigits, MaxDigits, MaxTotalDigits)}
			}
		}
		result.History = append(result.History, row)
	}
	return result, nil
}

func (p ExactProblem) advance(from ExactRow) ExactRow {
	to := ExactRow{PreviousVelocity: from.V}
	for j, x := range from.X {
		carry := mul(p.Momentum, from.V[j])
		probe := x
		if p.Rule == optimizer.Nesterov {
			probe = add(x, carry)
		}
		g := mul(p.Curvature[j], sub(probe, p.Center[j]))
		var v, displacement *big.Rat
		if p.Rule == optimizer.Momentum {
			v = add(carry, g)
			displacement = new(big.Rat).Neg(mul(p.LR, v))
		} else {
			v = sub(carry, mul(p.LR, g))
			displacement = v
		}
		to.Carry, to.Probe, to.G = append(to.Carry, carry), append(to.Probe, probe), append(to.G, g)
		to.V, to.Displacement = append(to.V, v), append(to.Displacement, displacement)
		to.X = append(to.X, add(x, displacement))
	}
	return to
}

func (p ExactProblem) loss(x []*big.Rat) *big.Rat {
	total := new(big.Rat)
	for j, a := range p.Curvature {
		offset := sub(x[j], p.Center[j])
		total.Add(total, mul(a, mul(offset, offset)))
		if digits(total) > 2*MaxDigits {
			break // the caller refuses it, and each further term would cost more than the last
		}
	}
	return mul(total, big.NewRat(1, 2))
}

func add(a, b *big.Rat) *big.Rat { return new(big.Rat).Add(a, b) }
func sub(a, b *big.Rat) *big.Rat { return new(big.Rat).Sub(a, b) }
func mul(a, b *big.Rat) *big.Rat { return new(big.Rat).Mul(a, b) }

func digits(x *big.Rat) int {
	return int(float64(x.Num().BitLen()+x.Denom().BitLen()) * (math.Ln2 / math.Ln10))
}
