package optimizer

import "github.com/optstate/optstate/internal/kernel"

// AdamW is torch.optim.AdamW (Loshchilov and Hutter, 2019): Adam whose weight decay, x ← (1 − ηλ)x, stays out of
// the gradient and so out of the moments.
const AdamW Rule = "adamw"

var adamW = definition{
	rule:     AdamW,
	uses:     adam.uses,
	defaults: Hyperparameters{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Eps: 1e-8, WeightDecay: 1e-2},
	slots:    adam.slots,
	unused:   adam.unused,
	plan: func(h Hyperparameters, p Progress) kernel.Step {
		step := planAdam(h, p)
		step.Decays, step.Shrink = false, 1-float64(h.LR*h.WeightDecay)
		return step
	},
	loop32: adamLoop[float32],
	loop64: adamLoop[float64],
}
