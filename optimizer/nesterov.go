package optimizer

import (
	"fmt"

	"github.com/optstate/optstate/internal/kernel"
)

// Nesterov is HeavyBall with g taken at the probe x + βv (Sutskever et al., 2013). SGD's Nesterov flag differs:
// it stores the probes as its parameters.
const Nesterov Rule = "nesterov"

var nesterov = definition{
	rule:     Nesterov,
	uses:     momentum.uses,
	ranges:   momentum.ranges,
	slots:    SlotVelocity.Set(),
	velocity: displacement,
	probes:   true,
	// An update uses the β that made its probe. The present β makes the next probe, which must be finite.
	plan: func(h Hyperparameters, p Progress) kernel.Step {
		return kernel.Step{
			Kind: kernel.HeavyBall, Rate: h.LR, Beta1: p.ProbeMomentum, Probes: true, ProbeBeta: h.Momentum,
		}
	},
	loop32: heavyBallLoop[float32],
	loop64: heavyBallLoop[float64],
}

// Probe sets dst to x + βv, where Nesterov takes its next gradient, rounding after each operation. dst may be
// x or v. Probe panics if the lengths differ.
func Probe[T Float](dst, x, v []T, momentum float64) {
	if len(x) != len(dst) || len(v) != len(dst) {
		panic(fmt.Sprintf("optimizer: Probe of lengths %d, %d and %d", len(dst), len(x), len(v)))
	}
	kernel.Probe(dst, x, v, momentum)
}
