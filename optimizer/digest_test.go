package optimizer_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/optstate/optstate/optimizer"
)

// A log is replayed through the rules, so their bits are part of the storage format.
// These digests must hold with and without assembly and on every architecture, and
// must never change. What shows the bits to be right is fixtures_test.go.
var digests = map[optimizer.Rule][2]string{
	optimizer.Momentum:  {"5f69ab5c13307533", "eb04e5bcef69ad87"},
	optimizer.HeavyBall: {"7668351d4437de9a", "1fb00f94ffbd1dc4"},
	optimizer.Nesterov:  {"6ce229bc828bc54b", "7578b6e913962d73"},
	optimizer.SGD:       {"4519559ef603f75b", "4b681113a4799ee6"},
	optimizer.Adam:      {"12105ac67fa701cb", "e8d71d1a245071cc"},
	optimizer.AdamW:     {"4c79b3406e775ed8", "0218c701e9df0f0b"},
	optimizer.Yogi:      {"13b0e639a29fac22", "d56363c12df700e4"},
	optimizer.Adagrad:   {"10f96aaf7ba477c4", "b265507253f4926e"},
	optimizer.RMSprop:   {"a7192564d2c69521", "53b3d4458ec00675"},
	optimizer.Lion:      {"3c4ac357d82e7f8a", "81e8f63e8c165cf4"},
}

func TestDigest(t *testing.T) {
	forEachRule(t,
		func(t *testing.T, rule optimizer.Rule) {
			assert.Equal(t, digests[rule][0], runDigest[float32](t, rule, -140))
		},
		func(t *testing.T, rule optimizer.Rule) {
			assert.Equal(t, digests[rule][1], runDigest[float64](t, rule, -1060))
		})
}

// runDigest covers every state of a run that varies each option of the rule, on
// values from 1 down to subnormal ones.
func runDigest[T optimizer.Float](t *testing.T, rule optimizer.Rule, lowestExponent int) string {
	const length, steps = 1003, 64
	values := func(stream int) []T {
		values := series[T](stream, length)
		for i := length / 2; i < length; i++ {
			values[i] = T(math.Ldexp(float64(values[i]), lowestExponent*(i%50)/49))
		}
		return values
	}
	s := newState(t, rule, variedSettings(rule, 0), values(0))
	var history [][]T
	for k := range steps {
		s.Hyperparameters = variedSettings(rule, k)
		if k == steps/2 {
			s.Updates = 12_345
		}
		step(t, s, values(k+1))
		history = append(history, slices.Concat(s.Parameters, s.Velocity, s.SecondMoment, s.MaxSecondMoment,
			s.MeanGradient, s.Probe()))
	}
	return digest(t, history...)[:16]
}

func variedSettings(rule optimizer.Rule, k int) optimizer.Hyperparameters {
	uses := rule.Uses()
	on := func(name string, bit int) bool { return slices.Contains(uses, name) && k>>bit&1 == 0 }
	number := func(name string, bit int, value float64) float64 {
		if on(name, bit) {
			return value
		}
		return 0
	}
	const always = 30
	h := optimizer.Hyperparameters{
		LR: 0.7 / float64(k+3), Momentum: number("momentum", 4, 0.9), Dampening: number("dampening", 0, 0.3),
		WeightDecay: number("weight_decay", 1, 0.37), Beta1: number("beta1", 4, 0.9),
		Beta2: number("beta2", always, 0.9999),
		Eps:   number("eps", always, 1e-8), LRDecay: number("lr_decay", 0, 0.013),
		InitialAccumulator: number("initial_accumulator", always, 1e-3),
		Maximize:           on("maximize", 2), AMSGrad: on("amsgrad", 0), NoBiasCorrection: on("bias_correction", 3),
		Centered: on("centered", 0),
	}
	h.Nesterov = on("nesterov", 3) && h.Momentum > 0 && h.Dampening == 0
	return h
}
