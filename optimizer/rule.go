package optimizer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/optstate/optstate/internal/kernel"
)

// Rule names a recurrence. In the equations of each, x is the parameters, v the velocity, s the second moment,
// g the gradient, η the learning rate and t the number of the tensor's update, from 1.
type Rule string

// definitions is the table of rules. Each is defined in the file that has its name.
var definitions = []*definition{
	&momentum,
	&heavyBall,
	&nesterov,
	&sgd,
	&adam,
	&adamW,
	&yogi,
	&adagrad,
	&rmsprop,
	&lion,
}

// definition is all that there is to know about a rule.
type definition struct {
	rule Rule
	// uses names the hyperparameters that the rule reads.
	uses     []string
	defaults Hyperparameters
	// ranges, if set, narrows the usual ranges of some hyperparameters.
	ranges map[string]interval
	// validate, if set, refuses hyperparameters that are in range but do not go together.
	validate func(h Hyperparameters) error

	// slots is what the rule can keep beside the parameters. unused, if set, says which of those h turns off.
	slots  SlotSet
	unused func(h Hyperparameters) SlotSet
	// velocity says what the velocity holds, if that can be converted for another rule.
	velocity velocityKind
	// probes says that gradients are taken at x + βv.
	probes bool

	// plan, if set, resolves the scalars of an update. A rule that has assembly names it there.
	plan func(h Hyperparameters, p Progress) kernel.Step
	// The plain loop is the specification of the rule's bits, and runs wherever there is no assembly.
	loop32 loop[float32]
	loop64 loop[float64]
}

// loop applies an update to slices of one length, and tallies each element.
//
// Go may fuse a*b + c into one rounding unless the product is converted. So every product that is added to
// something is written T(a*b), and every fusion that is meant is a call of kernel.FMA.
type loop[T Float] func(u Update, dst, src Slots[T], gradient []T) kernel.Sums

// unknown stands in for a rule that is not in the table. It has no hyperparameters and no slots.
var unknown definition

func (r Rule) definition() *definition {
	for _, d := range definitions {
		if d.rule == r {
			return d
		}
	}
	return &unknown
}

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
	if d := Rule(name).definition(); d != &unknown {
		return d.rule, nil
	}
	names := make([]string, len(definitions))
	for i, d := range definitions {
		names[i] = string(d.rule)
	}
	return "", fmt.Errorf("unknown rule %.64q: the rules are %s", name, strings.Join(names, ", "))
}

// Defaults returns the defaults of the library that the rule matches.
// Momentum, HeavyBall and Nesterov have no default LR: the caller must set one.
func (r Rule) Defaults() Hyperparameters { return r.definition().defaults }

// Uses returns the names, as on the wire, of the hyperparameters that the rule reads.
func (r Rule) Uses() []string { return slices.Clone(r.definition().uses) }

// Slots returns the slots that the rule can keep, under any hyperparameters.
func (r Rule) Slots() SlotSet { return r.definition().slots | SlotParameters.Set() }

// Probes reports whether the rule takes its gradient at a point other than the parameters. See [Probe].
func (r Rule) Probes() bool { return r.definition().probes }
