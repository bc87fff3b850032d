//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package optimizer

import "github.com/optstate/optstate/internal/kernel"

// Adagrad is torch.optim.Adagrad (Duchi et al., 2011): g ← g + λx; s ← s + g²;
// x ← x − η/(1 + (t − 1)·decay) · g/(√s + ε).
const Adagrad Rule = "adagrad"

var adagrad = definition{
	rule:     Adagrad,
	uses:     []string{"lr", "weight_decay", "maximize", "eps", "lr_decay", "initial_accumulator"},
	defaults: Hyperparameters{LR: 1e-2, Eps: 1e-10},
	slots:    SlotSecondMoment.Set(),
	plan: func(h Hyperparameters, p Progress) kernel.Step {
		step := decayingStep(kernel.Adagrad, h)
		step.Rate /= 1 + float64(float64(p.Updates)*h.LRDecay)
		if !p.HasSecondMoment {
			step.Initial = h.InitialAccumulator
		}
		return step
	},
	loop32: adagradLoop[float32],
	loop64: adagradLoop[float64],
}

func adagradLoop[T Float](u Update, dst, src Slots[T], gradient []T) (sums kernel.Sums) {
	rate, eps, initial := T(u.step.Rate), T(u.step.Eps), T(u.step.Initial)
	sign, decay := T(u.step.Sign), T(u.step.WeightDecay)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if u.step.Decays {
			g = kernel.FMA(decay, x, g)
		}
		s := (src.SecondMoment[i] + initial) + T(g*g)
		next := x - T(rate*g)/(sqrt(s)+eps)

		dst.Parameters[i], dst.SecondMoment[i] = next, s
		sums = tally(sums, given, 0, next-x, s)
	}
	return sums
}
