package optimizer

import (
	"fmt"
	"slices"
	"strings"
)

// Rule names a recurrence. Below, x is the parameters, v the velocity, s the
// second moment, g the gradient, η the learning rate and t the number of the
// tensor's update, from 1.
type Rule string

const (
	// Momentum accumulates gradients: v ← βv + g; x ← x − ηv. A change of η
	// rescales the whole history at once. Every operation is rounded.
	Momentum Rule = "momentum"

	// HeavyBall accumulates displacements (Polyak, 1964): v ← βv − ηg; x ← x + v.
	// A change of η affects new gradients only. Every operation is rounded.
	HeavyBall Rule = "heavy-ball"

	// Nesterov is HeavyBall with g taken at the probe x + βv (Sutskever et al.,
	// 2013). SGD's Nesterov flag differs: it stores the probes as its parameters.
	Nesterov Rule = "nesterov"

	// SGD is torch.optim.SGD, bit for bit: g ← g + λx; v ← βv + (1 − dampening)g,
	// or v ← g the first time; x ← x − ηd, where d is v, or g + βv with the
	// Nesterov flag, or g if β = 0. Unlike Momentum it fuses its multiply-adds.
	SGD Rule = "sgd"

	// Adam is torch.optim.Adam (Kingma and Ba, 2015): g ← g + λx;
	// v ← β₁v + (1 − β₁)g; s ← β₂s + (1 − β₂)g²;
	// x ← x − η/(1 − β₁ᵗ) · v / (√(s/(1 − β₂ᵗ)) + ε).
	Adam Rule = "adam"

	// AdamW is torch.optim.AdamW (Loshchilov and Hutter, 2019): Adam whose weight
	// decay, x ← (1 − ηλ)x, stays out of the gradient and so out of the moments.
	AdamW Rule = "adamw"

	// Yogi is the server step of Flower's FedYogi (Reddi et al., 2021):
	// v ← β₁v + (1 − β₁)g; s ← s − (1 − β₂)g²·sign(s − g²); x ← x − ηv/(√s + ε).
	Yogi Rule = "yogi"

	// Adagrad is torch.optim.Adagrad (Duchi et al., 2011): g ← g + λx; s ← s + g²;
	// x ← x − η/(1 + (t − 1)·decay) · g/(√s + ε).
	Adagrad Rule = "adagrad"
)

type definition struct {
	rule     Rule
	uses     []string
	defaults Hyperparameters
}

var (
	classicUses = []string{"lr", "momentum"}
	adamUses    = []string{"lr", "weight_decay", "maximize", "beta1", "beta2", "eps", "amsgrad", "bias_correction"}

	definitions = []definition{
		{Momentum, classicUses, Hyperparameters{}},
		{HeavyBall, classicUses, Hyperparameters{}},
		{Nesterov, classicUses, Hyperparameters{}},
		{
			SGD, []string{"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"},
			Hyperparameters{LR: 1e-3},
		},
		{Adam, adamUses, Hyperparameters{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Eps: 1e-8}},
		{AdamW, adamUses, Hyperparameters{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Eps: 1e-8, WeightDecay: 1e-2}},
		{
			Yogi, []string{"lr", "beta1", "beta2", "eps"},
			Hyperparameters{LR: 1e-2, Beta1: 0.9, Beta2: 0.99, Eps: 1e-3},
		},
		{
			Adagrad, []string{"lr", "weight_decay", "maximize", "eps", "lr_decay", "initial_accumulator"},
			Hyperparameters{LR: 1e-2, Eps: 1e-10},
		},
	}
)

// Rules returns every rule.
func Rules() []Rule {
	rules := make([]Rule, len(definitions))
	for i, d := range definitions {
		rules[i] = d.rule
	}
	return rules
}

// ParseRule returns the rule with the given name.
func ParseRule(name string) (Rule, error) {
	d, err := Rule(name).definition()
	return d.rule, err
}

func (r Rule) definition() (definition, error) {
	for _, d := range definitions {
		if d.rule == r {
			return d, nil
		}
	}
	names := make([]string, len(definitions))
	for i, d := range definitions {
		names[i] = string(d.rule)
	}
	return definition{}, fmt.Errorf("unknown rule %.64q: the rules are %s", string(r), strings.Join(names, ", "))
}

// Defaults returns PyTorch's defaults for the rule, or Flower's for Yogi.
// Momentum, HeavyBall and Nesterov have no default LR: the caller must set one.
func (r Rule) Defaults() Hyperparameters {
	d, _ := r.definition()
	return d.defaults
}

// Uses returns the names, as on the wire, of the hyperparameters that the rule reads.
func (r Rule) Uses() []string {
	d, _ := r.definition()
	return slices.Clone(d.uses)
}

// isClassic reports whether r is one of the three textbook momentum rules.
func (r Rule) isClassic() bool { return r == Momentum || r == HeavyBall || r == Nesterov }
