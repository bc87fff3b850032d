// Package kernel holds the element-wise arithmetic of the update rules.
//
// The plain Go loops in loops.go are the specification. On amd64 with AVX2 and
// FMA, or AVX-512, generated assembly that gives the same bits is chosen at run
// time; the build tag purego leaves it out.
package kernel

//go:generate go run -C _generate . -out ../vectors_amd64.s

// Float is the type of a tensor's state.
type Float interface{ float32 | float64 }

// Kind selects a loop.
type Kind uint8

// The loops. The zero Kind is none of them.
const (
	Momentum Kind = iota + 1
	HeavyBall
	SGD
	Adam
	Yogi
	Adagrad
)

// Step is one update with its scalars resolved. A loop rounds each scalar to
// the state's type before it uses it, and ignores those it has no use for.
type Step struct {
	Rate        float64 // multiplies the direction that the parameters move in
	Sign        float64 // multiplies the gradient: 1, or −1 to maximize
	WeightDecay float64 // the share of the parameters added to the gradient, if Decays
	Shrink      float64 // multiplies the parameters: decoupled weight decay
	Beta1       float64 // the share of the velocity that is kept
	Gain1       float64 // the share of the gradient that joins it
	Beta2       float64 // the share of the second moment that is kept
	Gain2       float64 // the share of the squared gradient that joins it
	RootScale   float64 // multiplies the root of the second moment
	Eps         float64 // is added to that root
	Initial     float64 // is added to Adagrad's accumulator first
	ProbeBeta   float64 // makes the next probe, if Probes

	Kind Kind

	Velocity, SecondMoment, MaxSecondMoment bool // the slots that are read and written

	Decays    bool // add WeightDecay·x to the gradient
	Seeds     bool // SGD: the velocity starts as the gradient
	LookAhead bool // SGD: PyTorch's nesterov flag
	Probes    bool // HeavyBall: check that the next probe is finite

	// Streams asks for stores that bypass the cache, which saves reading dst from
	// memory only to overwrite it. It changes no result.
	Streams bool
}

// Slots is a tensor's state, or the same range of each part of it.
type Slots[T Float] struct {
	Parameters, Velocity, SecondMoment, MaxSecondMoment []T
}

// Sums is what a loop learns on the way. If every field is finite, so is
// everything that the loop wrote, and so is the gradient.
type Sums struct {
	Gradient, Velocity, Displacement float64 // sums of squares
	Check                            float64 // zero, or NaN if a second moment or probe is not finite
}

func (s *Sums) add(other Sums) {
	s.Gradient += other.Gradient
	s.Velocity += other.Velocity
	s.Displacement += other.Displacement
	s.Check += other.Check
}

// cut returns elements [from, to) of the slots that step uses.
func (s *Slots[T]) cut(step *Step, from, to int) Slots[T] {
	part := Slots[T]{Parameters: s.Parameters[from:to]}
	if step.Velocity {
		part.Velocity = s.Velocity[from:to]
	}
	if step.SecondMoment {
		part.SecondMoment = s.SecondMoment[from:to]
	}
	if step.MaxSecondMoment {
		part.MaxSecondMoment = s.MaxSecondMoment[from:to]
	}
	return part
}

// Run applies step to src and writes the result to dst. Every slot that step
// uses must be as long as the gradient.
//
// If shared is not nil, the gradient comes from there and the new parameters take
// its place, all in one pass. Each element is read once, and kept in gradient.
func Run[T Float](step *Step, dst, src *Slots[T], gradient, shared []T) Sums {
	if isLarge(gradient) {
		return runOnAllCores(*step, *dst, *src, gradient, shared)
	}
	return runRange(step, dst, src, gradient, shared, 0, len(gradient))
}

func runOnAllCores[T Float](step Step, dst, src Slots[T], gradient, shared []T) Sums {
	return inParallel(len(gradient), func(from, to int) Sums {
		return runRange(&step, &dst, &src, gradient, shared, from, to)
	})
}

// runRange gives whole vectors to the assembly and the rest to the plain loop.
func runRange[T Float](step *Step, dst, src *Slots[T], gradient, shared []T, from, to int) Sums {
	if shared != nil {
		shared = shared[from:to]
	}
	d, s := dst.cut(step, from, to), src.cut(step, from, to)
	sums, done := runVectors(step, &d, &s, gradient[from:to], shared)
	if from += done; from < to {
		d, s = dst.cut(step, from, to), src.cut(step, from, to)
		sums.add(runLoop(step, &d, &s, gradient[from:to], shared[min(done, len(shared)):]))
	}
	return sums
}

// Probe sets dst to x + βv. The three slices must have one length.
func Probe[T Float](dst, x, v []T, beta float64) {
	if !isLarge(dst) {
		probeRange(dst, x, v, T(beta))
		return
	}
	inParallel(len(dst), func(from, to int) Sums {
		probeRange(dst[from:to], x[from:to], v[from:to], T(beta))
		return Sums{}
	})
}

func probeRange[T Float](dst, x, v []T, beta T) {
	for i := probeVectors(dst, x, v, beta); i < len(dst); i++ {
		dst[i] = ProbeAt(x[i], v[i], beta)
	}
}
