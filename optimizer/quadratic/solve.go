package quadratic

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/optstate/optstate/optimizer"
)

// Stepper applies a problem's rule, for instance through a server's session. It
// starts at the problem's Start and Velocity. The solver copies what it returns.
type Stepper interface {
	// Probe returns the point at which to take the next gradient.
	Probe() []float64
	// Step applies one update and returns the new parameters and velocity.
	Step(gradient []float64) (x, v []float64, err error)
}

// StepError says at which step a run stopped, and wraps the cause.
type StepError struct {
	Step int
	Err  error
}

func (e *StepError) Error() string { return fmt.Sprintf("step %d: %v", e.Step, e.Err) }
func (e *StepError) Unwrap() error { return e.Err }

// ErrLossOverflow is the cause of a [StepError] when the loss is not finite.
var ErrLossOverflow = errors.New("the loss overflows float64")

// Solve makes exactly p.Steps updates in float64. It never stops early: neither a
// zero gradient nor an unchanged point means that a run with momentum is at rest.
// If the state or the loss overflows, it returns a [*StepError] and no rows.
func Solve(p Problem) (Result, error) {
	if err := p.Validate(); err != nil {
		return Result{}, err
	}
	state, err := optimizer.New(p.Rule, p.Hyperparameters(), p.Start)
	if err != nil {
		return Result{}, err
	}
	if err := state.SetVelocity(p.startingVelocity()); err != nil {
		return Result{}, err
	}
	return SolveWith(p, localStepper{state})
}

type localStepper struct{ *optimizer.State[float64] }

func (s localStepper) Step(gradient []float64) (x, v []float64, err error) {
	_, err = s.StepInPlace(gradient)
	return s.Parameters, s.Velocity, err
}

// SolveWith is [Solve] with the updates made by stepper.
func SolveWith(p Problem, stepper Stepper) (Result, error) {
	if err := p.Validate(); err != nil {
		return Result{}, err
	}
	result := Result{History: make([]Row, 0, p.Steps+1)}
	row := Row{X: slices.Clone(p.Start), V: p.startingVelocity()}
	for k := 0; k <= p.Steps; k++ {
		if k > 0 {
			var err error
			row, err = p.advance(stepper)
			if err != nil {
				return Result{}, &StepError{k, err}
			}
			result.GradientEvaluations++
		}
		row.K, row.F = k, p.Loss(row.X)
		result.LossEvaluations++
		if math.IsNaN(row.F) || math.IsInf(row.F, 0) {
			return Result{}, &StepError{k, ErrLossOverflow}
		}
		result.History = append(result.History, row)
	}
	return result, nil
}

func (p Problem) advance(stepper Stepper) (Row, error) {
	n := len(p.Start)
	probe := slices.Clone(stepper.Probe())
	if len(probe) != n {
		return Row{}, fmt.Errorf("the stepper's probe has length %d, but start has length %d", len(probe), n)
	}
	gradient := p.Gradient(probe)
	x, v, err := stepper.Step(slices.Clone(gradient))
	if err != nil {
		return Row{}, err
	}
	if len(x) != n || len(v) != n {
		return Row{}, fmt.Errorf("the stepper's x and v have lengths %d and %d, but start has length %d",
			len(x), len(v), n)
	}
	return Row{X: slices.Clone(x), V: slices.Clone(v), Probe: probe, G: gradient}, nil
}

// SolveBatch solves p once from each of starts, which replace p.Start. It checks
// every start before it solves any. If runs overflow, the error names the earliest
// step at which one does, and its start.
func SolveBatch(p Problem, starts [][]float64) ([]Result, error) {
	if len(starts) == 0 {
		return nil, errors.New("a batch needs at least one start")
	}
	for i, start := range starts {
		p.Start = start
		if err := p.Validate(); err != nil {
			return nil, fmt.Errorf("start %d: %w", i, err)
		}
	}
	results := make([]Result, len(starts))
	var earliest error
	for i, start := range starts {
		p.Start = start
		var err error
		results[i], err = Solve(p)
		if err == nil {
			continue
		}
		earliest = fmt.Errorf("start %d: %w", i, err)
		failure, ok := errors.AsType[*StepError](err)
		if !ok || failure.Step == 0 {
			break
		}
		p.Steps = failure.Step - 1 // only an earlier failure matters now
	}
	if earliest != nil {
		return nil, earliest
	}
	return results, nil
}
