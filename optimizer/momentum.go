//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// Momentum accumulates gradients: v ← βv + g; x ← x − ηv. A change of η rescales the whole history at once.
// Every operation is rounded.
const Momentum Rule = "momentum"

var momentum = definition{
	rule:     Momentum,
	uses:     []string{"lr", "momentum"},
	ranges:   map[string]interval{"lr": positive, "momentum": fraction},
	slots:    SlotVelocity.Set(),
	velocity: sumOfGradients,
	plan: func(h Hyperparameters, _ Progress) kernel.Step {
		return kernel.Step{Kind: kernel.Momentum, Rate: h.LR, Beta1: h.Momentum}
	},
	loop32: momentumLoop[float32],
	loop64: momentumLoop[float64],
}

func momentumLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, beta := T(u.step.Rate), T(u.step.Beta1)
	for i, g := range gradient {
		x := src.Parameters[i]
		v := T(beta*src.Velocity[i]) + g
		next := x - T(rate*v)

		dst.Parameters[i], dst.Velocity[i] = next, v
		sums = tally(sums, g, v, next-x, 0)
	}
	return sums
}
