package client

import (
	"context"
	"math"
	"slices"

	"github.com/optstate/optstate/internal/tensor"
)

// GradientFunc returns the gradient at a point, which it must not change. It may return the same slices each time.
type GradientFunc func(at Tensors) (Tensors, error)

// Until says when [Session.Minimize] stops. It needs a step count, a tolerance, or both.
type Until struct {
	// Steps is the session's step count at which to stop, so a resumed run stops where the first would have.
	Steps uint64
	// The run has converged when the Euclidean norms of the gradient at x and of the velocity are each at
	// most AbsTol + RelTol·scale. The scale of a heavy-ball or nesterov velocity, which is a displacement,
	// is the norm of x. That of a gradient, or of another rule's velocity, is GradientScale.
	AbsTol, RelTol float64
	// GradientScale is, if 0, the norm of the gradient where the call begins.
	GradientScale float64
}

// Minimized says why [Session.Minimize] stopped.
type Minimized struct {
	// Converged is false if the step count ended the run first.
	Converged bool
	// Evaluations counts the calls of the gradient function.
	Evaluations int
	// GradientScale is the one that was used. Give it to a later call to hold that to the same test.
	GradientScale float64
}

// Minimize steps the session with gradients taken at the point that its rule needs.
//
// A small gradient alone never stops it, since a velocity carries the parameters on, and neither does a
// small velocity alone. Under nesterov the test takes a second gradient, at x instead of the probe, once
// the velocity is small enough.
func (s *Session) Minimize(ctx context.Context, gradient GradientFunc, until Until) (Minimized, error) {
	m := minimizer{session: s, gradient: gradient, until: until}
	m.GradientScale = until.GradientScale
	for _, value := range []float64{until.AbsTol, until.RelTol, until.GradientScale} {
		if !(value >= 0 && value <= math.MaxFloat64) {
			return m.Minimized, invalid("tolerances and their scale must be finite and at least 0, but one is %v",
				value)
		}
	}
	if until.Steps == 0 && !m.tests() {
		return m.Minimized, invalid("Minimize would never stop: give it a step count or a tolerance")
	}
	if until.Steps == 0 && slices.ContainsFunc(s.Groups(), decays) {
		return m.Minimized, invalid("Minimize may never stop: under weight decay the function's gradient does not " +
			"vanish where the run comes to rest; give a step count, " +
			"or set weight_decay to 0 and add it to the function")
	}
	err := m.run(ctx)
	return m.Minimized, err
}

func decays(group *Hyperparameters) bool { return group.GetWeightDecay() != 0 }

type minimizer struct {
	Minimized
	session  *Session
	gradient GradientFunc
	until    Until
	// atX is the gradient at the current parameters, if it has been taken.
	atX Tensors
}

func (m *minimizer) tests() bool { return m.until.AbsTol > 0 || m.until.RelTol > 0 }

func (m *minimizer) run(ctx context.Context) error {
	s := m.session
	velocity, err := m.start(ctx)
	for err == nil {
		m.Converged, err = m.converged(velocity)
		if m.Converged || err != nil {
			break
		}
		if m.until.Steps > 0 && s.StepCount() >= m.until.Steps {
			break
		}
		velocity, err = m.step(ctx)
	}
	return err
}

// start chooses the scale, and returns the norm of the velocity that the run begins with.
func (m *minimizer) start(ctx context.Context) (float64, error) {
	if !m.tests() {
		return 0, nil
	}
	if m.until.RelTol > 0 && m.GradientScale == 0 {
		if err := m.evaluateAtX(); err != nil {
			return 0, err
		}
		m.GradientScale = m.norm(m.atX)
	}
	state, err := m.session.State(ctx, Current())
	if err != nil {
		return 0, err
	}
	return m.norm(state.Velocity), nil
}

// step takes one step, and returns the norm of the new velocity.
func (m *minimizer) step(ctx context.Context) (velocity float64, err error) {
	g := m.atX
	if g == nil || m.session.Rule().Probes() {
		g, err = m.evaluate(m.session.Probe())
		if err != nil {
			return 0, err
		}
	}
	m.atX = nil
	commit, err := m.session.Step(ctx, g)
	if commit.GetSummary().GetPosition().GetStep() != m.session.StepCount() { // Others have stepped since.
		return math.Inf(1), err
	}
	return commit.GetSummary().GetVelocityNorm(), err
}

func (m *minimizer) converged(velocity float64) (bool, error) {
	if !m.tests() {
		return false, nil
	}
	scale := m.GradientScale
	if m.until.RelTol > 0 && m.session.Rule().StoresDisplacement() {
		scale = m.norm(m.session.Parameters())
	}
	if !m.within(velocity, scale) {
		return false, nil
	}
	if err := m.evaluateAtX(); err != nil {
		return false, err
	}
	return m.within(m.norm(m.atX), m.GradientScale), nil
}

func (m *minimizer) within(norm, scale float64) bool {
	return !math.IsInf(norm, 0) && !math.IsInf(scale, 0) && norm <= m.until.AbsTol+m.until.RelTol*scale
}

func (m *minimizer) evaluateAtX() (err error) {
	if m.atX == nil {
		m.atX, err = m.evaluate(m.session.Parameters())
	}
	return err
}

// evaluate checks a gradient as a step would, since one of the wrong shape must not pass for a small one.
func (m *minimizer) evaluate(at Tensors) (Tensors, error) {
	m.Evaluations++
	g, err := m.gradient(at)
	if err != nil {
		return nil, err
	}
	if len(g) == 0 {
		return nil, invalid("the gradient function returned no tensors")
	}
	return g, m.session.newRequest(g, nil).gather(m.session.mirror)
}

// norm is the Euclidean norm over all tensors but the buffers.
func (m *minimizer) norm(tensors Tensors) (norm float64) {
	for _, e := range m.session.mirror.entries {
		if t, ok := tensors[e.name]; ok && !e.parameter.Buffer {
			if t.DType == Float32 {
				norm = math.Hypot(norm, euclidean(tensor.View[float32](t.Data)))
			} else {
				norm = math.Hypot(norm, euclidean(tensor.View[float64](t.Data)))
			}
		}
	}
	return norm
}

// euclidean divides by the largest element first, so that the squares neither overflow nor vanish.
func euclidean[T float32 | float64](values []T) float64 {
	var largest, sum float64
	for _, value := range values {
		largest = max(largest, math.Abs(float64(value)))
	}
	if largest == 0 {
		return 0
	}
	for _, value := range values {
		scaled := float64(value) / largest
		sum += scaled * scaled
	}
	return largest * math.Sqrt(sum)
}
