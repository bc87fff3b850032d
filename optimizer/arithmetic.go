package optimizer

import (
	"math"

	"github.com/optstate/optstate/internal/kernel"
)

// decayingStep begins the plan of a rule that, like PyTorch's, can maximize and add weight decay to the gradient.
func decayingStep(kind kernel.Kind, h Hyperparameters) kernel.Step {
	step := kernel.Step{
		Kind: kind, Rate: h.LR, Sign: 1, WeightDecay: h.WeightDecay, Decays: h.WeightDecay != 0, Eps: h.Eps,
	}
	if h.Maximize {
		step.Sign = -1
	}
	return step
}

// tally adds one element to sums. checked is any other result that must be finite. Squares are taken in float64,
// where those of float32 values neither overflow nor vanish.
func tally[T Float](sums kernel.Sums, gradient, velocity, displacement, checked T) kernel.Sums {
	g, v, d := float64(gradient), float64(velocity), float64(displacement)
	return kernel.Sums{
		Gradient:     sums.Gradient + g*g,
		Velocity:     sums.Velocity + v*v,
		Displacement: sums.Displacement + d*d,
		Check:        sums.Check + 0*float64(checked),
	}
}

// sqrt is correctly rounded for float32 too: float64 has enough bits that rounding a root twice changes nothing.
func sqrt[T Float](x T) T { return T(math.Sqrt(float64(x))) }

// oneMinusPower returns 1 − βⁿ for 0 ≤ β < 1. Replay recomputes it, so it cannot
// use math.Pow, whose last bit may vary with the platform and the Go version.
// It squares and multiplies with about 106 bits, using only operations that
// IEEE 754 defines exactly.
func oneMinusPower(beta float64, n uint64) float64 {
	power, square := wide{high: 1}, wide{high: beta}
	for ; n > 0; n >>= 1 {
		if square.high < 0x1p-60 {
			return 1 // the power is smaller still, and vanishes beside 1
		}
		if n&1 == 1 {
			power = power.times(square)
		}
		square = square.times(square)
	}
	difference := 1 - power.high
	lost := (1 - difference) - power.high
	return difference + (lost - power.low)
}

// wide is the unevaluated sum of a float64 and a much smaller one.
type wide struct{ high, low float64 }

func (a wide) times(b wide) wide {
	product := float64(a.high * b.high)
	rest := math.FMA(a.high, b.high, -product) + (float64(a.high*b.low) + float64(a.low*b.high))
	high := product + rest
	return wide{high, rest - (high - product)}
}
