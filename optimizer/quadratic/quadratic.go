// Package quadratic runs the rules momentum, heavy-ball and nesterov on a diagonal
// quadratic, where every number can be checked by hand.
//
// [Solve] traces a [Problem] in float64, [SolveExact] in rational numbers, and
// [SpectralRadius] says whether, and how fast, such a run converges.
package quadratic

import (
	"fmt"
	"math"
	"slices"

	"github.com/optstate/optstate/optimizer"
)

// Limits of a [Problem]. They do not apply to package optimizer.
const (
	MaxDimension = 32
	MaxSteps     = 2000
	MaxMagnitude = 1e6 // of a start, center, curvature or learning rate
)

// Problem is a run on f(x) = ½ Σ Curvature[j]·(x[j] − Center[j])².
type Problem struct {
	Rule                     optimizer.Rule // Momentum, HeavyBall or Nesterov
	Start, Center, Curvature []float64
	Velocity                 []float64 // at the start; empty means zero
	LR, Momentum             float64
	Steps                    int
	NoGuard                  bool // allow LR > 1/L; see GuardError
}

// GuardError refuses a heavy-ball or nesterov problem whose learning rate exceeds
// 1/L, where L is the largest curvature. Up to 1/L both converge for every
// momentum; above it they may, and [Problem.NoGuard] lets them try.
type GuardError struct {
	LR, Limit float64
}

func (e *GuardError) Error() string {
	return fmt.Sprintf("lr is %v, above the guard 1/L = %v, where L is the largest curvature", e.LR, e.Limit)
}

// Hyperparameters returns the problem's settings for package optimizer.
func (p Problem) Hyperparameters() optimizer.Hyperparameters {
	return optimizer.Hyperparameters{LR: p.LR, Momentum: p.Momentum}
}

// Validate reports the first input that is out of range, then applies the guard.
func (p Problem) Validate() error {
	if err := checkRule(p.Rule, p.Hyperparameters()); err != nil {
		return err
	}
	if p.LR > MaxMagnitude {
		return fmt.Errorf("lr is %v, but must be at most %v", p.LR, MaxMagnitude)
	}
	if p.Steps < 0 || p.Steps > MaxSteps {
		return fmt.Errorf("steps is %d, but must be from 0 to %d", p.Steps, MaxSteps)
	}
	if n := len(p.Start); n < 1 || n > MaxDimension {
		return fmt.Errorf("start has %d coordinates, but must have from 1 to %d", n, MaxDimension)
	}
	for _, v := range []struct {
		name      string
		values    []float64
		low, high float64
	}{
		{"start", p.Start, -MaxMagnitude, MaxMagnitude},
		{"center", p.Center, -MaxMagnitude, MaxMagnitude},
		{"curvature", p.Curvature, 0, MaxMagnitude},
		{"velocity", p.startingVelocity(), -math.MaxFloat64, math.MaxFloat64},
	} {
		if len(v.values) != len(p.Start) {
			return fmt.Errorf("%s has length %d, but start has length %d", v.name, len(v.values), len(p.Start))
		}
		for j, value := range v.values {
			if math.IsNaN(value) || value < v.low || value > v.high {
				return fmt.Errorf("%s[%d] is %v, but must be from %v to %v", v.name, j, value, v.low, v.high)
			}
		}
	}
	largest := slices.Max(p.Curvature)
	if !p.NoGuard && p.Rule != optimizer.Momentum && largest > 0 && p.LR > 1/largest {
		return &GuardError{p.LR, 1 / largest}
	}
	return nil
}

func checkRule(rule optimizer.Rule, h optimizer.Hyperparameters) error {
	if rule != optimizer.Momentum && rule != optimizer.HeavyBall && rule != optimizer.Nesterov {
		return fmt.Errorf("rule is %.64q, but the quadratic takes momentum, heavy-ball or nesterov", string(rule))
	}
	return rule.Validate(h)
}

func (p Problem) startingVelocity() []float64 {
	if len(p.Velocity) == 0 {
		return make([]float64, len(p.Start))
	}
	return slices.Clone(p.Velocity)
}

// Loss returns f(x). It sums from the first coordinate to the last, rounding after
// each operation, and halves the total. x must have the problem's dimension.
func (p Problem) Loss(x []float64) float64 {
	total := 0.0
	for j, a := range p.Curvature {
		offset := x[j] - p.Center[j]
		total += float64(a * float64(offset*offset))
	}
	return 0.5 * total
}

// Gradient returns ∇f(x) in a new slice. x must have the problem's dimension.
func (p Problem) Gradient(x []float64) []float64 {
	gradient := make([]float64, len(p.Curvature))
	for j, a := range p.Curvature {
		gradient[j] = a * (x[j] - p.Center[j])
	}
	return gradient
}
