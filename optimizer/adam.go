//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import (
	"math"

	"github.com/optstate/optstate/internal/kernel"
)

// Adam is torch.optim.Adam (Kingma and Ba, 2015): g ← g + λx; v ← β₁v + (1 − β₁)g; s ← β₂s + (1 − β₂)g²;
// x ← x − η/(1 − β₁ᵗ) · v / (√(s/(1 − β₂ᵗ)) + ε).
const Adam Rule = "adam"

var adam = definition{
	rule:     Adam,
	uses:     []string{"lr", "weight_decay", "maximize", "beta1", "beta2", "eps", "amsgrad", "bias_correction"},
	defaults: Hyperparameters{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Eps: 1e-8},
	slots:    SlotVelocity.Set() | SlotSecondMoment.Set() | SlotMaxSecondMoment.Set(),
	unused:   func(h Hyperparameters) SlotSet { return SlotMaxSecondMoment.unless(h.AMSGrad) },
	plan:     planAdam,
	loop32:   adamLoop[float32],
	loop64:   adamLoop[float64],
}

func planAdam(h Hyperparameters, p Progress) kernel.Step {
	step := decayingStep(kernel.Adam, h)
	step.Beta1, step.Gain1 = h.Beta1, 1-h.Beta1
	step.Beta2, step.Gain2 = h.Beta2, 1-h.Beta2
	step.Shrink, step.RootScale = 1, 1
	if !h.NoBiasCorrection {
		step.Rate /= oneMinusPower(h.Beta1, p.Updates+1)
		step.RootScale /= math.Sqrt(oneMinusPower(h.Beta2, p.Updates+1))
	}
	return step
}

func adamLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, rootScale, eps := T(u.step.Rate), T(u.step.RootScale), T(u.step.Eps)
	beta1, gain1, beta2, gain2 := T(u.step.Beta1), T(u.step.Gain1), T(u.step.Beta2), T(u.step.Gain2)
	sign, decay, shrink := T(u.step.Sign), T(u.step.WeightDecay), T(u.step.Shrink)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if u.step.Decays {
			g = kernel.FMA(decay, x, g)
		}
		v := T(beta1*src.Velocity[i]) + T(gain1*g)
		s := T(beta2*src.SecondMoment[i]) + T(T(gain2*g)*g)
		dst.Velocity[i], dst.SecondMoment[i] = v, s
		if u.writes.Has(SlotMaxSecondMoment) {
			s = larger(src.MaxSecondMoment[i], s)
			dst.MaxSecondMoment[i] = s
		}
		next := T(shrink*x) - T(rate*v)/(T(rootScale*sqrt(s))+eps)

		dst.Parameters[i] = next
		sums = tally(sums, given, v, next-x, s)
	}
	return sums
}

// larger returns b for equal zeros and for NaN, as VMAXPS does and max does not.
func larger[T Float](a, b T) T {
	if a > b {
		return a
	}
	return b
}
