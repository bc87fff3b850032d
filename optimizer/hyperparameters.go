package optimizer

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
)

// Hyperparameters holds the settings of every rule. Those that a rule does not
// read (see [Rule.Uses]) must be zero. Start from [Rule.Defaults].
type Hyperparameters struct {
	LR                 float64 // η
	Momentum           float64 // β
	Dampening          float64 // SGD adds (1 − Dampening)g to the velocity
	WeightDecay        float64 // λ
	Beta1              float64 // decay of the first moment
	Beta2              float64 // decay of the second moment
	Eps                float64 // ε, which Flower calls τ
	LRDecay            float64 // Adagrad divides η by 1 + (t − 1)·LRDecay
	InitialAccumulator float64 // Adagrad's second moment before the first update

	Nesterov         bool // SGD steps along g + βv
	Maximize         bool // negate the gradient
	AMSGrad          bool // Adam divides by the largest second moment so far
	NoBiasCorrection bool // Adam takes 1 − β₁ᵗ and 1 − β₂ᵗ to be 1
	Centered         bool // divide by the gradient's standard deviation, not its root mean square
}

// interval is the values from low up to, but without, high.
type interval struct {
	low, high float64
	text      string
}

var (
	anyFinite   = interval{-math.MaxFloat64, math.Inf(1), "finite"}
	nonNegative = interval{0, math.Inf(1), "finite and at least 0"}
	positive    = interval{math.SmallestNonzeroFloat64, math.Inf(1), "finite and greater than 0"}
	fraction    = interval{0, 1, "at least 0 and less than 1"}
)

// numbers and flags tie the fields to their names on the wire.
var (
	numbers = []struct {
		name    string
		field   func(*Hyperparameters) *float64
		allowed interval
	}{
		{"lr", func(h *Hyperparameters) *float64 { return &h.LR }, nonNegative},
		{"momentum", func(h *Hyperparameters) *float64 { return &h.Momentum }, nonNegative},
		{"dampening", func(h *Hyperparameters) *float64 { return &h.Dampening }, anyFinite},
		{"weight_decay", func(h *Hyperparameters) *float64 { return &h.WeightDecay }, nonNegative},
		{"beta1", func(h *Hyperparameters) *float64 { return &h.Beta1 }, fraction},
		{"beta2", func(h *Hyperparameters) *float64 { return &h.Beta2 }, fraction},
		{"eps", func(h *Hyperparameters) *float64 { return &h.Eps }, nonNegative},
		{"lr_decay", func(h *Hyperparameters) *float64 { return &h.LRDecay }, nonNegative},
		{"initial_accumulator", func(h *Hyperparameters) *float64 { return &h.InitialAccumulator }, nonNegative},
	}
	flags = []struct {
		name    string
		field   func(*Hyperparameters) *bool
		negated bool
	}{
		{"nesterov", func(h *Hyperparameters) *bool { return &h.Nesterov }, false},
		{"maximize", func(h *Hyperparameters) *bool { return &h.Maximize }, false},
		{"amsgrad", func(h *Hyperparameters) *bool { return &h.AMSGrad }, false},
		{"bias_correction", func(h *Hyperparameters) *bool { return &h.NoBiasCorrection }, true},
		{"centered", func(h *Hyperparameters) *bool { return &h.Centered }, false},
	}
)

// Get returns the hyperparameter that has a name on the wire, as a float64 or a bool, or nil if there is none.
func (h *Hyperparameters) Get(name string) any {
	for _, n := range numbers {
		if n.name == name {
			return *n.field(h)
		}
	}
	for _, f := range flags {
		if f.name == name {
			return *f.field(h) != f.negated
		}
	}
	return nil
}

// Set changes one of the rule's hyperparameters, by its name on the wire, to a float64 or a bool. It does not
// check the range: see [Rule.Validate].
func (r Rule) Set(h *Hyperparameters, name string, value any) error {
	if !slices.Contains(r.definition().uses, name) {
		return r.unused(name, "set")
	}
	for _, n := range numbers {
		if number, ok := value.(float64); ok && n.name == name {
			*n.field(h) = number
			return nil
		}
	}
	for _, f := range flags {
		if on, ok := value.(bool); ok && f.name == name {
			*f.field(h) = on != f.negated
			return nil
		}
	}
	return fmt.Errorf("%s cannot be a %T", name, value)
}

// Validate reports the first hyperparameter that is out of the rule's range, or
// that is set although the rule does not read it.
func (r Rule) Validate(h Hyperparameters) error {
	if _, err := ParseRule(string(r)); err != nil {
		return err
	}
	d := r.definition()
	for _, n := range numbers {
		value, allowed := *n.field(&h), cmp.Or(d.ranges[n.name], n.allowed)
		if value != 0 && !slices.Contains(d.uses, n.name) {
			return r.unused(n.name, value)
		}
		if math.IsNaN(value) || value < allowed.low || value >= allowed.high {
			return fmt.Errorf("%s is %v, but rule %s needs it to be %s", n.name, value, r, allowed.text)
		}
	}
	for _, f := range flags {
		if *f.field(&h) && !slices.Contains(d.uses, f.name) {
			return r.unused(f.name, !f.negated)
		}
	}
	if d.validate != nil {
		return d.validate(h)
	}
	return nil
}

func (r Rule) unused(name string, value any) error {
	return fmt.Errorf("%s is %v, but rule %s does not use it: it takes %s",
		name, value, r, strings.Join(r.Uses(), ", "))
}
