package optimizer

import (
	"math"

	"github.com/optstate/optstate/internal/kernel"
)

// Progress is the part of a tensor's state that is not an array.
type Progress struct {
	// Updates counts the updates that the tensor has had.
	Updates uint64
	// HasVelocity and HasSecondMoment say that the slot was written by an update
	// or supplied by the caller. Without them SGD starts its velocity as the
	// gradient, and Adagrad its second moment as InitialAccumulator.
	HasVelocity, HasSecondMoment bool
	// ProbeMomentum is the β that made the current probe, under Nesterov only.
	// The next update uses it too, whatever the hyperparameters say by then. Whoever
	// issues a tensor's first probe must set it.
	ProbeMomentum float64
}

// Update is one tensor's next update, with its scalars resolved.
type Update struct {
	step kernel.Step
	next Progress
}

// Plan resolves the next update of a tensor that has come as far as p. The
// hyperparameters must have passed [Rule.Validate]. Plan does not allocate, and
// gives the same bits on every platform.
func (r Rule) Plan(h Hyperparameters, p Progress) Update {
	next := p
	next.Updates++
	step := kernel.Step{Rate: h.LR, Sign: 1, WeightDecay: h.WeightDecay, Decays: h.WeightDecay != 0, Eps: h.Eps}
	if h.Maximize {
		step.Sign = -1
	}
	switch r {
	case Momentum:
		step.Kind, step.Velocity, step.Beta1 = kernel.Momentum, true, h.Momentum
	case HeavyBall:
		step.Kind, step.Velocity, step.Beta1 = kernel.HeavyBall, true, h.Momentum
	case Nesterov:
		step.Kind, step.Velocity, step.Beta1 = kernel.HeavyBall, true, p.ProbeMomentum
		step.Probes, step.ProbeBeta = true, h.Momentum
		next.ProbeMomentum = h.Momentum
	case SGD:
		step.Kind, step.Velocity = kernel.SGD, h.Momentum != 0
		step.Beta1, step.Gain1 = h.Momentum, 1-h.Dampening
		step.Seeds, step.LookAhead = !p.HasVelocity, h.Nesterov
	case Adam, AdamW:
		planMoments(&step, kernel.Adam, h)
		step.MaxSecondMoment, step.Shrink, step.RootScale = h.AMSGrad, 1, 1
		if r == AdamW {
			step.Decays, step.Shrink = false, 1-float64(h.LR*h.WeightDecay)
		}
		if !h.NoBiasCorrection {
			step.Rate /= oneMinusPower(h.Beta1, next.Updates)
			step.RootScale /= math.Sqrt(oneMinusPower(h.Beta2, next.Updates))
		}
	case Yogi:
		planMoments(&step, kernel.Yogi, h)
	case Adagrad:
		step.Kind, step.SecondMoment = kernel.Adagrad, true
		step.Rate /= 1 + float64(float64(p.Updates)*h.LRDecay)
		if !p.HasSecondMoment {
			step.Initial = h.InitialAccumulator
		}
	}
	next.HasVelocity = p.HasVelocity || step.Velocity
	next.HasSecondMoment = p.HasSecondMoment || step.SecondMoment
	return Update{step, next}
}

func planMoments(step *kernel.Step, kind kernel.Kind, h Hyperparameters) {
	step.Kind, step.Velocity, step.SecondMoment = kind, true, true
	step.Beta1, step.Gain1 = h.Beta1, 1-h.Beta1
	step.Beta2, step.Gain2 = h.Beta2, 1-h.Beta2
}

// streamingBytes is the size of parameters from which a state and its spare copy
// outgrow a typical last-level cache.
const streamingBytes = 12 << 20

// ForModelSize tells the update how many bytes of parameters the whole step covers,
// which [Apply] cannot see from one chunk. It changes no result, but a large model
// is written to a spare copy faster, in chunks that start on a multiple of 64 bytes.
func (u Update) ForModelSize(bytes int64) Update {
	u.step.Streams = u.step.Streams || bytes >= streamingBytes
	return u
}

// Writes reports which slots the update reads and writes beside the parameters.
func (u Update) Writes() (velocity, secondMoment, maxSecondMoment bool) {
	return u.step.Velocity, u.step.SecondMoment, u.step.MaxSecondMoment
}

// Next returns the tensor's progress once the update has been applied to all of it.
func (u Update) Next() Progress { return u.next }
