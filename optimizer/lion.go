//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// Lion is optax.lion (Chen et al., 2023): x ← (1 − ηλ)x − η·sign(β₁v + (1 − β₁)g); v ← β₂v + (1 − β₂)g.
// Unlike Adam it moves every element by η, whatever the gradient's size, and keeps no second moment.
const Lion Rule = "lion"

var lion = definition{
	rule:     Lion,
	uses:     []string{"lr", "weight_decay", "maximize", "beta1", "beta2"},
	defaults: Hyperparameters{LR: 1e-4, Beta1: 0.9, Beta2: 0.99, WeightDecay: 1e-3},
	slots:    SlotVelocity.Set(),
	plan: func(h Hyperparameters, _ Progress) kernel.Step {
		step := decayingStep(kernel.Lion, h)
		step.Decays, step.Shrink = false, 1-float64(h.LR*h.WeightDecay)
		step.Beta1, step.Gain1 = h.Beta1, 1-h.Beta1
		step.Beta2, step.Gain2 = h.Beta2, 1-h.Beta2
		return step
	},
	loop32: lionLoop[float32],
	loop64: lionLoop[float64],
}

func lionLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, shrink, sign := T(u.step.Rate), T(u.step.Shrink), T(u.step.Sign)
	beta1, gain1, beta2, gain2 := T(u.step.Beta1), T(u.step.Gain1), T(u.step.Beta2), T(u.step.Gain2)
	for i, given := range gradient {
		x, g := src.Parameters[i], T(sign*given)
		blend := T(beta1*src.Velocity[i]) + T(gain1*g)
		v := T(beta2*src.Velocity[i]) + T(gain2*g)
		next := T(shrink * x)
		if blend > 0 {
			next -= rate
		} else if blend < 0 {
			next += rate
		}

		dst.Parameters[i], dst.Velocity[i] = next, v
		sums = tally(sums, given, v, next-x, 0)
	}
	return sums
}
