//nolint:unconvert // a conversion rounds, and so keeps the compiler from fusing
package kernel

import "math"

// These loops define the rules' bits. Go may fuse a*b + c into one rounding
// unless the product is converted, so every product that is added to something
// is written T(a*b), and every fusion that is meant is a call of fma.

func runLoop[T Float](step *Step, dst, src *Slots[T], gradient, shared []T) Sums {
	copy(gradient, shared)
	defer copy(shared, dst.Parameters)
	switch step.Kind {
	case Momentum:
		return momentum(step, dst, src, gradient)
	case HeavyBall:
		return heavyBall(step, dst, src, gradient)
	case SGD:
		return sgd(step, dst, src, gradient)
	case Adam:
		return adam(step, dst, src, gradient)
	case Yogi:
		return yogi(step, dst, src, gradient)
	case Adagrad:
		return adagrad(step, dst, src, gradient)
	}
	panic("kernel: unknown kind")
}

func momentum[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, beta := T(step.Rate), T(step.Beta1)
	for i, g := range gradient {
		x := src.Parameters[i]
		v := T(beta*src.Velocity[i]) + g
		next := x - T(rate*v)

		dst.Parameters[i], dst.Velocity[i] = next, v
		sums = tally(sums, g, v, next-x, 0)
	}
	return sums
}

func heavyBall[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, beta, probeBeta := T(step.Rate), T(step.Beta1), T(step.ProbeBeta)
	for i, g := range gradient {
		x := src.Parameters[i]
		carry := T(beta * src.Velocity[i])
		v := carry - T(rate*g)
		next := x + v

		var probe T
		if step.Probes {
			probe = ProbeAt(next, v, probeBeta)
		}
		dst.Parameters[i], dst.Velocity[i] = next, v
		sums = tally(sums, g, v, next-x, probe)
	}
	return sums
}

// ProbeAt is one element of a Nesterov probe.
func ProbeAt[T Float](x, v, beta T) T { return x + T(beta*v) }

func sgd[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, beta, gain := T(step.Rate), T(step.Beta1), T(step.Gain1)
	sign, decay := T(step.Sign), T(step.WeightDecay)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if step.Decays {
			g = fma(decay, x, g)
		}
		var v T
		direction := g
		if step.Velocity {
			switch carry := T(beta * src.Velocity[i]); {
			case step.Seeds:
				v = g
			case gain == 1: // the same bits as below, and faster without an FMA instruction
				v = g + carry
			default:
				v = fma(gain, g, carry)
			}
			direction = v
			if step.LookAhead {
				direction = fma(beta, v, g)
			}
			dst.Velocity[i] = v
		}
		next := fma(-rate, direction, x)

		dst.Parameters[i] = next
		sums = tally(sums, given, v, next-x, 0)
	}
	return sums
}

func adam[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, rootScale, eps := T(step.Rate), T(step.RootScale), T(step.Eps)
	beta1, gain1, beta2, gain2 := T(step.Beta1), T(step.Gain1), T(step.Beta2), T(step.Gain2)
	sign, decay, shrink := T(step.Sign), T(step.WeightDecay), T(step.Shrink)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if step.Decays {
			g = fma(decay, x, g)
		}
		v := T(beta1*src.Velocity[i]) + T(gain1*g)
		s := T(beta2*src.SecondMoment[i]) + T(T(gain2*g)*g)
		dst.Velocity[i], dst.SecondMoment[i] = v, s
		if step.MaxSecondMoment {
			s = larger(src.MaxSecondMoment[i], s)
			dst.MaxSecondMoment[i] = s
		}
		next := T(shrink*x) - T(rate*v)/(T(rootScale*sqrt(s))+eps)

		dst.Parameters[i] = next
		sums = tally(sums, given, v, next-x, s)
	}
	return sums
}

func yogi[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, eps := T(step.Rate), T(step.Eps)
	beta1, gain1, gain2 := T(step.Beta1), T(step.Gain1), T(step.Gain2)
	for i, g := range gradient {
		x, s := src.Parameters[i], src.SecondMoment[i]
		v := T(beta1*src.Velocity[i]) + T(gain1*g)
		square := T(g * g)
		if change := T(gain2 * square); s < square {
			s += change
		} else if s > square {
			s -= change
		}
		next := x - T(rate*v)/(sqrt(s)+eps)

		dst.Parameters[i], dst.Velocity[i], dst.SecondMoment[i] = next, v, s
		sums = tally(sums, g, v, next-x, s)
	}
	return sums
}

func adagrad[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums) {
	rate, eps, initial := T(step.Rate), T(step.Eps), T(step.Initial)
	sign, decay := T(step.Sign), T(step.WeightDecay)
	for i, given := range gradient {
		x := src.Parameters[i]
		g := T(sign * given)
		if step.Decays {
			g = fma(decay, x, g)
		}
		s := (src.SecondMoment[i] + initial) + T(g*g)
		next := x - T(rate*g)/(sqrt(s)+eps)

		dst.Parameters[i], dst.SecondMoment[i] = next, s
		sums = tally(sums, given, 0, next-x, s)
	}
	return sums
}

// tally adds one element to sums. Squares are taken in float64, where those of
// float32 values neither overflow nor vanish.
func tally[T Float](sums Sums, gradient, velocity, displacement, checked T) Sums {
	g, v, d := float64(gradient), float64(velocity), float64(displacement)
	return Sums{sums.Gradient + g*g, sums.Velocity + v*v, sums.Displacement + d*d, sums.Check + 0*float64(checked)}
}

// sqrt is correctly rounded for float32 too: float64 has enough bits that
// rounding a root twice changes nothing.
func sqrt[T Float](x T) T { return T(math.Sqrt(float64(x))) }

// larger returns b for equal zeros and for NaN, as VMAXPS does and max does not.
func larger[T Float](a, b T) T {
	if a > b {
		return a
	}
	return b
}
