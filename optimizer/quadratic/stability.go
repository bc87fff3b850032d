package quadratic

import (
	"fmt"
	"math"

	"github.com/optstate/optstate/optimizer"
)

// SpectralRadius returns the factor by which, in the long run, each step multiplies
// the error of a coordinate with the given curvature. The coordinate converges from
// every start if and only if that is less than 1. At curvature 0 it is 1.
func SpectralRadius(rule optimizer.Rule, lr, momentum, curvature float64) (float64, error) {
	if err := checkRule(rule, optimizer.Hyperparameters{LR: lr, Momentum: momentum}); err != nil {
		return 0, err
	}
	if math.IsNaN(curvature) || curvature < 0 || math.IsInf(curvature, 0) {
		return 0, fmt.Errorf("curvature is %v, but must be finite and at least 0", curvature)
	}
	pull := lr * curvature
	switch {
	case pull == 0:
		return 1, nil
	case pull > 1e150:
		// The discriminant would overflow, and the smaller root no longer counts.
		if rule == optimizer.Nesterov {
			return pull * (1 + momentum), nil
		}
		return pull, nil
	}
	// The error obeys e[k+1] = a·e[k] − b·e[k−1], so its modes are the roots of r² − ar + b.
	a, b := 1+momentum-pull, momentum
	if rule == optimizer.Nesterov {
		a, b = (1-pull)*(1+momentum), (1-pull)*momentum
	}
	discriminant := a*a - 4*b
	if discriminant <= 0 {
		return math.Sqrt(b), nil
	}
	return (math.Abs(a) + math.Sqrt(discriminant)) / 2, nil
}

// NesterovTuning returns the standard settings for curvatures from mu to l:
// lr = 1/L and momentum = (√L − √μ)/(√L + √μ).
func NesterovTuning(mu, l float64) (lr, momentum float64, err error) {
	if math.IsNaN(mu) || math.IsNaN(l) || mu <= 0 || l < mu || math.IsInf(l, 0) {
		return 0, 0, fmt.Errorf("μ is %v and L is %v, but they must be finite with 0 < μ ≤ L", mu, l)
	}
	lr, momentum = 1/l, (math.Sqrt(l)-math.Sqrt(mu))/(math.Sqrt(l)+math.Sqrt(mu))
	if err := optimizer.Nesterov.Validate(optimizer.Hyperparameters{LR: lr, Momentum: momentum}); err != nil {
		return 0, 0, fmt.Errorf("μ = %v and L = %v are too extreme for float64: %w", mu, l, err)
	}
	return lr, momentum, nil
}
