package optimizer

import (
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

// Validate reports the first hyperparameter that is out of the rule's range, or
// that is set although the rule does not read it.
func (r Rule) Validate(h Hyperparameters) error {
	d, err := r.definition()
	if err != nil {
		return err
	}
	lr, momentum := nonNegative, nonNegative
	if r.isClassic() {
		lr, momentum = positive, fraction
	}
	for _, n := range [...]struct {
		name    string
		value   float64
		allowed interval
	}{
		{"lr", h.LR, lr},
		{"momentum", h.Momentum, momentum},
		{"dampening", h.Dampening, anyFinite},
		{"weight_decay", h.WeightDecay, nonNegative},
		{"beta1", h.Beta1, fraction},
		{"beta2", h.Beta2, fraction},
		{"eps", h.Eps, nonNegative},
		{"lr_decay", h.LRDecay, nonNegative},
		{"initial_accumulator", h.InitialAccumulator, nonNegative},
	} {
		if n.value != 0 && !slices.Contains(d.uses, n.name) {
			return d.unused(n.name, n.value)
		}
		if math.IsNaN(n.value) || n.value < n.allowed.low || n.value >= n.allowed.high {
			return fmt.Errorf("%s is %v, but rule %s needs it to be %s", n.name, n.value, r, n.allowed.text)
		}
	}
	for _, f := range [...]struct {
		name         string
		value, unset bool
	}{
		{"nesterov", h.Nesterov, false},
		{"maximize", h.Maximize, false},
		{"amsgrad", h.AMSGrad, false},
		{"bias_correction", !h.NoBiasCorrection, true},
	} {
		if f.value != f.unset && !slices.Contains(d.uses, f.name) {
			return d.unused(f.name, f.value)
		}
	}
	if h.Nesterov && (h.Momentum == 0 || h.Dampening != 0) {
		return fmt.Errorf("momentum is %v and dampening is %v, but nesterov needs momentum greater than 0 and dampening 0",
			h.Momentum, h.Dampening)
	}
	return nil
}

func (d definition) unused(name string, value any) error {
	return fmt.Errorf("%s is %v, but rule %s does not use it: it takes %s", name, value, d.rule, strings.Join(d.uses, ", "))
}
