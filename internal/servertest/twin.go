package servertest

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
)

// Hyperparameters returns settings under which a rule uses all its slots, for a session and for package optimizer.
func Hyperparameters(rule optimizer.Rule) (*client.Hyperparameters, optimizer.Hyperparameters) {
	remote, local := &client.Hyperparameters{Lr: new(0.05)}, rule.Defaults()
	local.LR = 0.05
	if slices.Contains(rule.Uses(), "amsgrad") {
		remote.Amsgrad, local.AMSGrad = new(true), true
	}
	if slices.Contains(rule.Uses(), "centered") {
		remote.Centered, local.Centered = new(true), true
	}
	if slices.Contains(rule.Uses(), "momentum") {
		remote.Momentum, local.Momentum = new(0.9), 0.9
	}
	return remote, local
}

// Normal returns n random numbers.
func Normal[T optimizer.Float](random *rand.Rand, n int) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = T(random.NormFloat64())
	}
	return values
}

// Twin is a run of one float32 tensor, "w", that package optimizer computes beside a session.
type Twin struct {
	*optimizer.State[float32]
	// Start is the state to create the session from.
	Start *client.State
	t     testing.TB
}

// NewTwin starts a run from size random parameters.
func NewTwin(t testing.TB, rule optimizer.Rule, size int) *Twin {
	remote, local := Hyperparameters(rule)
	w := Normal[float32](rand.New(rand.NewPCG(uint64(size), 0)), size)
	state, err := optimizer.New(rule, local, w)
	require.NoError(t, err)
	return &Twin{State: state, t: t, Start: &client.State{
		Rule: rule, Groups: []*client.Hyperparameters{remote}, Parameters: client.Tensors{"w": client.NewTensor(w)},
	}}
}

// Gradient depends on the point and on the step, so that a lost, doubled or misplaced step changes all later bits.
func Gradient(at []float32, step uint64) client.Tensors {
	g := make([]float32, len(at))
	for i, x := range at {
		g[i] = x + float32((uint64(i)+step*step)%7) - 3
	}
	return client.Tensors{"w": client.NewTensor(g)}
}

// NextGradient is the Gradient of a session's next step.
func NextGradient(s *client.Session) client.Tensors {
	return Gradient(s.Probe()["w"].Float32s(), s.StepCount())
}

// AdvanceTo steps the local run until it has taken the given number of steps.
func (w *Twin) AdvanceTo(step uint64) {
	for w.Updates < step {
		_, err := w.Step(Gradient(w.Probe(), w.Updates)["w"].Float32s())
		require.NoError(w.t, err)
	}
}

// Train takes steps in the session.
func Train(t testing.TB, s *client.Session, steps int, options ...client.StepOption) {
	t.Helper()
	for range steps {
		_, err := s.Step(t.Context(), NextGradient(s), options...)
		require.NoError(t, err)
	}
}

// RequireSame checks that the session's copy and the server's state have the local run's bits at the given step.
func (w *Twin) RequireSame(s *client.Session, step uint64) {
	w.t.Helper()
	w.AdvanceTo(step)
	state, err := s.State(w.t.Context(), client.Current())
	require.NoError(w.t, err)
	require.Equal(w.t, step, state.Step, "the server's step")
	require.Equal(w.t, step, s.StepCount(), "the client's step")
	RequireBits(w.t, w.Parameters, s.Parameters()["w"], "the client's parameters")
	RequireBits(w.t, w.Probe(), s.Probe()["w"], "the client's probe")
	RequireBits(w.t, w.Parameters, state.Parameters["w"], "parameters")
	RequireBits(w.t, w.Velocity, state.Velocity["w"], "velocity")
	RequireBits(w.t, w.SecondMoment, state.SecondMoment["w"], "second moment")
	RequireBits(w.t, w.MaxSecondMoment, state.MaxSecondMoment["w"], "largest second moment")
	RequireBits(w.t, w.MeanGradient, state.MeanGradient["w"], "mean gradient")
}

// RequireBits names the first element that differs, where require.Equal would print them all.
func RequireBits[T client.Element](t testing.TB, want []T, got client.Tensor, what string) {
	t.Helper()
	data := client.NewTensor(want).Data
	require.Equal(t, len(data), len(got.Data), "the bytes in %s", what)
	if bytes.Equal(data, got.Data) {
		return
	}
	for i := range data {
		if index := i / (len(data) / len(want)); data[i] != got.Data[i] {
			t.Fatalf("%s: element %d is %v, not %v", what, index, client.Elements[T](got)[index], want[index])
		}
	}
}
