//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import (
	"fmt"

	"github.com/optstate/optstate/internal/kernel"
)

// SGD is torch.optim.SGD, bit for bit: g ← g + λx; v ← βv + (1 − dampening)g, or v ← g the first time;
// x ← x − ηd, where d is v, or g + βv with the Nesterov flag, or g if β = 0. Unlike Momentum it fuses its
// multiply-adds.
const SGD Rule = "sgd"

var sgd = definition{
	rule:     SGD,
	uses:     []string{"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"},
	defaults: Hyperparameters{LR: 1e-3},
	validate: func(h Hyperparameters) error {
		if h.Nesterov && (h.Momentum == 0 || h.Dampening != 0) {
			return fmt.Errorf("momentum is %v and dampening is %v, but nesterov needs momentum greater than 0 and "+
				"dampening 0",
				h.Momentum, h.Dampening)
		}
		return nil
	},
	slots:    SlotVelocity.Set(),
	unused:   func(h Hyperparameters) SlotSet { return SlotVelocity.unless(h.Momentum != 0) },
	velocity: sumOfGradients,
	plan: func(h Hyperparameters, p Progress) kernel.Step {
		step := decayingStep(kernel.SGD, h)
		step.Beta1, step.Gain1 = h.Momentum, 1-h.Dampening
		step.Seeds, step.LookAhead = !p.HasVelocity, h.Nesterov
		return step
	},
	loop32: sgdLoop[float32],
	loop64: sgdLoop[float64],
}

func sgdLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, beta, gain := T(u.step.Rate), T(u.step.Beta1), T(u.step.Gain1)
	sign, decay := T(u.step.Sign), T(u.step.WeightDecay)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if u.step.Decays {
			g = kernel.FMA(decay, x, g)
		}
		var v T
		direction := g
		if u.writes.Has(SlotVelocity) {
			carry := T(beta * src.Velocity[i])
			switch {
			case u.step.Seeds:
				v = g
			case gain == 1: // the same bits as below, and faster without an FMA instruction
				v = g + carry
			default:
				v = kernel.FMA(gain, g, carry)
			}
			direction = v
			if u.step.LookAhead {
				direction = kernel.FMA(beta, v, g)
			}
			dst.Velocity[i] = v
		}
		next := kernel.FMA(-rate, direction, x)

		dst.Parameters[i] = next
		sums = tally(sums, given, v, next-x, 0)
	}
	return sums
}
