//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// Yogi is the server step of Flower's FedYogi (Reddi et al., 2021): v ← β₁v + (1 − β₁)g;
// s ← s − (1 − β₂)g²·sign(s − g²); x ← x − ηv/(√s + ε).
const Yogi Rule = "yogi"

var yogi = definition{
	rule:     Yogi,
	uses:     []string{"lr", "beta1", "beta2", "eps"},
	defaults: Hyperparameters{LR: 1e-2, Beta1: 0.9, Beta2: 0.99, Eps: 1e-3},
	slots:    SlotVelocity.Set() | SlotSecondMoment.Set(),
	plan: func(h Hyperparameters, _ Progress) kernel.Step {
		return kernel.Step{
			Kind: kernel.Yogi, Rate: h.LR, Eps: h.Eps, Beta1: h.Beta1, Gain1: 1 - h.Beta1, Gain2: 1 - h.Beta2,
		}
	},
	loop32: yogiLoop[float32],
	loop64: yogiLoop[float64],
}

func yogiLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, eps := T(u.step.Rate), T(u.step.Eps)
	beta1, gain1, gain2 := T(u.step.Beta1), T(u.step.Gain1), T(u.step.Gain2)
	for i, g := range gradient {
		x, s := src.Parameters[i], src.SecondMoment[i]
		v := T(beta1*src.Velocity[i]) + T(gain1*g)
		square := T(g * g)
		change := T(gain2 * square)
		if s < square {
			s += change
		} else if s > square {
			s -= change
		}
		next := x - T(rate*v)/(sqrt(s)+eps)

		dst.Parameters[i], dst.Velocity[i], dst.SecondMoment[i] = next, v, s
		sums = tally(sums, g, v, next-x, s)
	}
	return sums
}
