package optimizer_test

import (
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
)

type settings = optimizer.Hyperparameters

func TestParseRule(t *testing.T) {
	for _, rule := range optimizer.Rules() {
		parsed, err := optimizer.ParseRule(string(rule))
		require.NoError(t, err)
		assert.Equal(t, rule, parsed)
	}
	_, err := optimizer.ParseRule("newton\n")
	assert.ErrorContains(t, err, `unknown rule "newton\n": the rules are momentum, heavy-ball, nesterov, sgd, adam`)
}

func TestValidateRanges(t *testing.T) {
	for _, c := range []struct {
		rule optimizer.Rule
		h    settings
		want string
	}{
		{optimizer.Momentum, settings{LR: 1e-300}, ""},
		{optimizer.Momentum, settings{}, "lr is 0, but rule momentum needs it to be finite and greater than 0"},
		{optimizer.HeavyBall, settings{LR: 1, Momentum: 1},
			"momentum is 1, but rule heavy-ball needs it to be at least 0 and less than 1"},
		{optimizer.Nesterov, settings{LR: 1, Momentum: -1}, "momentum is -1"},
		{optimizer.SGD, settings{Momentum: 1.5, Dampening: -2}, ""},
		{optimizer.SGD, settings{LR: -1}, "lr is -1, but rule sgd needs it to be finite and at least 0"},
		{optimizer.SGD, settings{Nesterov: true}, "nesterov needs momentum greater than 0"},
		{optimizer.SGD, settings{Nesterov: true, Momentum: 0.9, Dampening: 0.1}, "dampening is 0.1"},
		{optimizer.Adam, settings{}, ""},
		{optimizer.Adam, settings{Beta2: 1}, "beta2 is 1"},
		{optimizer.AdamW, settings{WeightDecay: -1}, "weight_decay is -1"},
		{optimizer.Yogi, settings{Eps: -1}, "eps is -1"},
		{optimizer.Yogi, settings{Momentum: 0.9}, "momentum is 0.9, but rule yogi does not use it: it takes lr, " +
			"beta1, beta2, eps"},
		{optimizer.Adagrad, settings{LRDecay: -1}, "lr_decay is -1"},
		{"", settings{}, "unknown rule"},
	} {
		if err := c.rule.Validate(c.h); c.want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, c.want)
		}
	}
}

// A hyperparameter either changes a run or is refused: none is silently ignored.
func TestEveryHyperparameterCountsOrIsRefused(t *testing.T) {
	names := []string{
		"lr", "momentum", "dampening", "weight_decay", "beta1", "beta2", "eps", "lr_decay", "initial_accumulator",
		"nesterov", "maximize", "amsgrad", "bias_correction", "centered",
	}
	require.Len(t, names, reflect.TypeFor[settings]().NumField())
	for _, rule := range optimizer.Rules() {
		run := func(h settings) []float64 {
			s := newState(t, rule, h, []float64{1})
			for k := range 30 {
				step(t, s, []float64{series[float64](k, 1)[0] / float64(1+k*k)})
			}
			return s.Parameters
		}
		base := typical(rule)
		base.Nesterov = false
		for i, name := range names {
			h := base
			field := reflect.ValueOf(&h).Elem().Field(i)
			if field.Kind() == reflect.Bool {
				field.SetBool(true)
			} else {
				for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
					field.SetFloat(bad)
					require.ErrorContains(t, rule.Validate(h), name+" is ", rule)
				}
				field.SetFloat(0.25)
			}
			if slices.Contains(rule.Uses(), name) {
				assert.NotEqual(t, run(base), run(h), "%s of %s", name, rule)
			} else {
				assert.ErrorContains(t, rule.Validate(h), name+" is ", rule)
			}
		}
	}
}
