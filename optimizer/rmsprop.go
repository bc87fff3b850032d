//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// RMSprop is torch.optim.RMSprop (Tieleman and Hinton, 2012), whose alpha is β₂ here: g ← g + λx;
// s ← β₂s + (1 − β₂)g²; d = g/(√s + ε); v ← βv + d; x ← x − ηv, or x − ηd if β = 0. Centered, it also keeps the
// mean gradient m ← β₂m + (1 − β₂)g, and takes the root of s − m² (Graves, 2013).
const RMSprop Rule = "rmsprop"

var rmsprop = definition{
	rule:     RMSprop,
	uses:     []string{"lr", "momentum", "weight_decay", "maximize", "beta2", "eps", "centered"},
	defaults: Hyperparameters{LR: 1e-2, Beta2: 0.99, Eps: 1e-8},
	slots:    SlotVelocity.Set() | SlotSecondMoment.Set() | SlotMeanGradient.Set(),
	unused: func(h Hyperparameters) SlotSet {
		return SlotVelocity.unless(h.Momentum != 0) | SlotMeanGradient.unless(h.Centered)
	},
	plan: func(h Hyperparameters, _ Progress) kernel.Step {
		step := decayingStep(kernel.RMSprop, h)
		step.Beta1, step.Beta2, step.Gain2 = h.Momentum, h.Beta2, 1-h.Beta2
		return step
	},
	loop32: rmspropLoop[float32],
	loop64: rmspropLoop[float64],
}

func rmspropLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, eps, beta := T(u.step.Rate), T(u.step.Eps), T(u.step.Beta1)
	beta2, gain2 := T(u.step.Beta2), T(u.step.Gain2)
	sign, decay := T(u.step.Sign), T(u.step.WeightDecay)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if u.step.Decays {
			g = kernel.FMA(decay, x, g)
		}
		s := T(beta2*src.SecondMoment[i]) + T(T(gain2*g)*g)
		dst.SecondMoment[i] = s
		if u.h.Centered {
			mean := T(beta2*src.MeanGradient[i]) + T(gain2*g)
			dst.MeanGradient[i] = mean
			s -= T(mean * mean)
		}
		var v T
		direction := g / (sqrt(s) + eps)
		if u.writes.Has(SlotVelocity) {
			v = T(beta*src.Velocity[i]) + direction
			dst.Velocity[i], direction = v, v
		}
		next := x - T(rate*direction)

		dst.Parameters[i] = next
		sums = tally(sums, given, v, next-x, s)
	}
	return sums
}
