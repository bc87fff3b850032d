package optimizer

import "fmt"

// ConvertVelocity rewrites v in place from one rule's convention to another's.
// Momentum and SGD store a sum of gradients b; HeavyBall and Nesterov store a
// displacement, −ηb, where lr is the η of the last update. Between Momentum and
// HeavyBall, a converted run continues the same, to rounding, while η stays.
// Nothing shifts the parameters between Nesterov and SGD's Nesterov flag.
//
// After an error v is unchanged.
func ConvertVelocity[T Float](v []T, from, to Rule, lr float64) error {
	for _, r := range []Rule{from, to} {
		if !r.isClassic() && r != SGD {
			return fmt.Errorf("cannot convert the velocity of rule %q: only momentum, heavy-ball, nesterov and sgd convert", r)
		}
	}
	if from.storesDisplacement() == to.storesDisplacement() {
		return nil
	}
	rate := T(lr)
	if rate <= 0 || !isFinite(rate) {
		return fmt.Errorf("lr is %v, but converting a velocity needs it to be %s as a %T", lr, positive.text, rate)
	}
	// Subtracting from zero keeps a zero velocity from becoming −0.
	convert := func(value T) T { return 0 - value/rate }
	if to.storesDisplacement() {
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

func (r Rule) storesDisplacement() bool { return r == HeavyBall || r == Nesterov }
