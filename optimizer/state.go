package optimizer

import (
	"errors"
	"fmt"
	"slices"
)

// ErrSpoiled is returned by a [State] after [State.StepInPlace] failed halfway.
var ErrSpoiled = errors.New("a failed in-place step spoiled this state: restore a copy of it")

// State is one tensor under one rule. Its exported fields are all that a run
// needs to continue with the same bits, so they can be saved and restored.
// Hyperparameters and the elements of Parameters may be changed between steps.
//
// A State is not safe for concurrent use. Copy one with [State.Clone].
type State[T Float] struct {
	Rule            Rule
	Hyperparameters Hyperparameters
	Slots[T]        // a slot is nil until an update needs it
	Progress

	spare   Slots[T]
	probe   []T
	spoiled bool
}

// New returns a State that starts from a copy of parameters, with no velocity.
func New[T Float](rule Rule, h Hyperparameters, parameters []T) (*State[T], error) {
	if err := rule.Validate(h); err != nil {
		return nil, err
	}
	if err := checkInput("parameters", parameters); err != nil {
		return nil, err
	}
	s := &State[T]{Rule: rule, Hyperparameters: h, Slots: Slots[T]{Parameters: slices.Clone(parameters)}}
	if rule == Nesterov {
		s.ProbeMomentum = h.Momentum
	}
	return s, nil
}

// SetVelocity replaces the velocity with a copy of v, which the next step uses.
func (s *State[T]) SetVelocity(v []T) error {
	if s.Rule == Adagrad {
		return errors.New("rule adagrad has no velocity")
	}
	if len(v) != len(s.Parameters) {
		return fmt.Errorf("the velocity has length %d, but the parameters have length %d", len(v), len(s.Parameters))
	}
	if err := checkInput("velocity", v); err != nil {
		return err
	}
	s.Velocity, s.HasVelocity = slices.Clone(v), true
	return nil
}

// Probe returns the point at which to take the next gradient: x + βv under
// Nesterov, and the parameters under any other rule. The slice is for reading,
// and only until the next step.
func (s *State[T]) Probe() []T {
	if s.Rule != Nesterov {
		return s.Parameters
	}
	n := len(s.Parameters)
	s.probe = resized(s.probe, n)
	Probe(s.probe, s.Parameters, orZeros(s.Velocity, n), s.ProbeMomentum)
	return s.probe
}

// Step applies one update, all or nothing: after an error the state is unchanged.
//
// It writes to a spare copy of the state and swaps that in, which doubles the
// memory. Read s.Parameters afresh after each step: a later step overwrites the
// slice that it held before.
func (s *State[T]) Step(gradient []T) (SquaredNorms, error) {
	u, src, err := s.prepare(len(gradient))
	if err != nil {
		return SquaredNorms{}, err
	}
	dst, retired := src, s.spare
	dstSlots, retiredSlots := dst.written(u), retired.written(u)
	for i, slot := range s.spare.written(u) {
		if slot != nil {
			*slot = resized(*slot, len(gradient))
			*retiredSlots[i], *dstSlots[i] = *dstSlots[i], *slot
		}
	}
	norms, err := Apply(u, dst, src, gradient)
	if err == nil {
		s.Slots, s.spare, s.Progress = dst, retired, u.Next()
	}
	return norms, err
}

// StepInPlace is a faster [State.Step] that needs no spare copy and keeps its
// slices. The price is that it finds a value that is not finite only after it has
// overwritten the state: after a [*NotFiniteError] the arrays are unspecified, and
// every later step returns [ErrSpoiled]. Other errors change nothing.
func (s *State[T]) StepInPlace(gradient []T) (SquaredNorms, error) {
	u, slots, err := s.prepare(len(gradient))
	if err != nil {
		return SquaredNorms{}, err
	}
	norms, err := Apply(u, slots, slots, gradient)
	if err != nil {
		s.spoiled = true
		return norms, err
	}
	s.Slots, s.Progress = slots, u.Next()
	return norms, nil
}

// Clone returns a copy that shares no memory with s.
func (s *State[T]) Clone() *State[T] {
	return &State[T]{
		Rule: s.Rule, Hyperparameters: s.Hyperparameters, Progress: s.Progress, spoiled: s.spoiled,
		Slots: Slots[T]{
			slices.Clone(s.Parameters), slices.Clone(s.Velocity),
			slices.Clone(s.SecondMoment), slices.Clone(s.MaxSecondMoment),
		},
	}
}

// prepare plans the next update and returns the slots that it reads, with zeros
// for those that s lacks. It does not change s.
func (s *State[T]) prepare(gradientLength int) (Update, Slots[T], error) {
	if s.spoiled {
		return Update{}, Slots[T]{}, ErrSpoiled
	}
	if err := s.Rule.Validate(s.Hyperparameters); err != nil {
		return Update{}, Slots[T]{}, err
	}
	// A slot that the caller assigned counts as supplied.
	progress := s.Progress
	progress.HasVelocity, progress.HasSecondMoment = len(s.Velocity) > 0, len(s.SecondMoment) > 0
	u, slots := s.Rule.Plan(s.Hyperparameters, progress), s.Slots
	for _, slot := range slots.written(u) {
		if slot != nil {
			*slot = orZeros(*slot, len(s.Parameters))
		}
	}
	return u, slots, slots.checkLengths(&u, gradientLength)
}

// written points at the slots that u writes, with nil for the others.
func (s *Slots[T]) written(u Update) [4]*[]T {
	slots := [4]*[]T{&s.Parameters}
	if u.step.Velocity {
		slots[1] = &s.Velocity
	}
	if u.step.SecondMoment {
		slots[2] = &s.SecondMoment
	}
	if u.step.MaxSecondMoment {
		slots[3] = &s.MaxSecondMoment
	}
	return slots
}

func checkInput[T Float](what string, values []T) error {
	if i := firstNotFinite(values); i >= 0 {
		return fmt.Errorf("element %d of the %s is %v", i, what, values[i])
	}
	return nil
}

func orZeros[T Float](values []T, n int) []T {
	if len(values) == 0 {
		return make([]T, n)
	}
	return values
}

func resized[T Float](scratch []T, n int) []T {
	if len(scratch) != n {
		return make([]T, n)
	}
	return scratch
}
