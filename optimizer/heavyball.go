//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// HeavyBall accumulates displacements (Polyak, 1964): v ← βv − ηg; x ← x + v. A change of η affects new gradients
// only. Every operation is rounded.
const HeavyBall Rule = "heavy-ball"

var heavyBall = definition{
	rule:     HeavyBall,
	uses:     momentum.uses,
	ranges:   momentum.ranges,
	slots:    SlotVelocity.Set(),
	velocity: displacement,
	plan: func(h Hyperparameters, _ Progress) kernel.Step {
		return kernel.Step{Kind: kernel.HeavyBall, Rate: h.LR, Beta1: h.Momentum}
	},
	loop32: heavyBallLoop[float32],
	loop64: heavyBallLoop[float64],
}

func heavyBallLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, beta, probeBeta := T(u.step.Rate), T(u.step.Beta1), T(u.step.ProbeBeta)
	for i, g := range gradient {
		x := src.Parameters[i]
		carry := T(beta * src.Velocity[i])
		v := carry - T(rate*g)
		next := x + v

		var probe T
		if u.step.Probes {
			probe = kernel.ProbeAt(next, v, probeBeta)
		}
		dst.Parameters[i], dst.Velocity[i] = next, v
		sums = tally(sums, g, v, next-x, probe)
	}
	return sums
}
