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
	if rule.Probes() {
		s.ProbeMomentum = h.Momentum
	}
	return s, nil
}

// SetVelocity replaces the velocity with a copy of v, which the next step uses.
func (s *State[T]) SetVelocity(v []T) error {
	if !s.Rule.Slots().Has(SlotVelocity) {
		return fmt.Errorf("rule %s has no velocity", s.Rule)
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
	if !s.Rule.Probes() {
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
	for slot := range u.writes.All() {
		*s.spare.At(slot) = resized(*s.spare.At(slot), len(gradient))
		*dst.At(slot), *retired.At(slot) = *s.spare.At(slot), *src.At(slot)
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
	clone := &State[T]{Rule: s.Rule, Hyperparameters: s.Hyperparameters, Progress: s.Progress, spoiled: s.spoiled}
	for slot := range SlotCount {
		*clone.At(slot) = slices.Clone(*s.At(slot))
	}
	return clone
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
	var held SlotSet // A slot that the caller assigned counts as supplied.
	for slot := range SlotCount {
		held |= slot.unless(len(*s.At(slot)) == 0)
	}
	u, slots := s.Rule.Plan(s.Hyperparameters, s.Holding(held)), s.Slots
	for slot := range u.writes.All() {
		*slots.At(slot) = orZeros(*slots.At(slot), len(s.Parameters))
	}
	return u, slots, slots.checkLengths(u.writes, gradientLength)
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
