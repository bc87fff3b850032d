package optimizer

import (
	"fmt"
	"slices"
)

// velocityKind says what a rule's velocity holds. That of the zero kind cannot be converted.
type velocityKind uint8

const (
	sumOfGradients velocityKind = iota + 1
	displacement
)

// StoresDisplacement reports whether the rule's velocity is the last move of the parameters.
func (r Rule) StoresDisplacement() bool { return r.definition().velocity == displacement }

// ConvertsTo reports whether a run of r continues the same under another rule, to rounding, once
// [ConvertVelocity] has rewritten its velocity.
func (r Rule) ConvertsTo(other Rule) bool {
	from, to := r.definition(), other.definition()
	return from.velocity != 0 && to.velocity != 0 && from.velocity != to.velocity &&
		!from.probes && !to.probes && slices.Equal(from.uses, to.uses)
}

// Inherit returns the rule's defaults, with what carries over from a run of another rule: the learning rate and,
// if the rule is of the momentum family, the momentum.
func (r Rule) Inherit(other Hyperparameters) Hyperparameters {
	h := r.Defaults()
	h.LR = other.LR
	if r.definition().velocity != 0 {
		h.Momentum = other.Momentum
	}
	return h
}

// ConvertVelocity rewrites v in place from one rule's convention to another's.
// Momentum and SGD store a sum of gradients b; HeavyBall and Nesterov store a
// displacement, −ηb, where lr is the η of the last update. Between Momentum and
// HeavyBall, a converted run continues the same, to rounding, while η stays.
// Nothing shifts the parameters between Nesterov and SGD's Nesterov flag.
//
// After an error v is unchanged.
func ConvertVelocity[T Float](v []T, from, to Rule, lr float64) error {
	for _, r := range []Rule{from, to} {
		if r.definition().velocity == 0 {
			return fmt.Errorf("cannot convert the velocity of rule %q, which is not a sum of gradients or a "+
				"displacement", r)
		}
	}
	if from.StoresDisplacement() == to.StoresDisplacement() {
		return nil
	}
	rate := T(lr)
	if rate <= 0 || !isFinite(rate) {
		return fmt.Errorf("lr is %v, but converting a velocity needs it to be %s as a %T", lr, positive.text, rate)
	}
	// Subtracting from zero keeps a zero velocity from becoming −0.
	convert := func(value T) T { return 0 - value/rate }
	if to.StoresDisplacement() {
		convert = func(value T) T { return 0 - T(value*rate) } //nolint:unconvert // prevents fusing
	}
	for i, value := range v {
		if converted := convert(value); !isFinite(converted) {
			return &NotFiniteError{"velocity", i, float64(converted)}
		}
	}
	for i, value := range v {
		v[i] = convert(value)
	}
	return nil
}
