// Package kernel holds the vectorized arithmetic of the update rules, the rounds and the wire formats.
//
// Every kernel is specified by a plain Go loop; those of the rules are in package optimizer. On amd64 with AVX2 and
// FMA, or AVX-512, generated assembly that gives the same bits is chosen at run time. The build tag purego leaves
// it out.
package kernel

//go:generate go run -C _generate . -out ../vectors_amd64.s

// Float is the type of a tensor's state.
type Float interface{ float32 | float64 }

// Kind selects the assembly of a rule.
type Kind uint8

// The rules that have assembly.
const (
	NoAssembly Kind = iota
	Momentum
	HeavyBall
	SGD
	Adam
	Yogi
	Adagrad
	RMSprop
	Lion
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

	Decays    bool // add WeightDecay·x to the gradient
	Seeds     bool // SGD: the velocity starts as the gradient
	LookAhead bool // SGD: PyTorch's nesterov flag
	Probes    bool // HeavyBall: check that the next probe is finite

	// Streams asks for stores that bypass the cache, which saves reading dst from
	// memory only to overwrite it. It changes no result.
	Streams bool
}

// Slots is optimizer.Slots as an array. A slot that the update does not use is nil.
type Slots[T Float] [5][]T

// Sums is what a loop learns on the way. If every field is finite, so is
// everything that the loop wrote, and so is the gradient.
type Sums struct {
	Gradient, Velocity, Displacement float64 // sums of squares
	Check                            float64 // zero, or NaN if a second moment or probe is not finite
}

// Add adds the sums of another range.
func (s *Sums) Add(other Sums) {
	s.Gradient += other.Gradient
	s.Velocity += other.Velocity
	s.Displacement += other.Displacement
	s.Check += other.Check
}

// Run applies step to the leading elements of src that fill whole vectors, writes the result to dst, and counts
// them. It does none without assembly for this Kind and CPU. Every slot in use must be as long as the gradient.
//
// If exchanged is not nil, the gradient comes from there and the new parameters take its place, all in one pass.
// Each element is read once, and kept in gradient.
func Run[T Float](step *Step, dst, src *Slots[T], gradient, exchanged []T) (sums Sums, done int) {
	if step.Kind == NoAssembly {
		return Sums{}, 0
	}
	return runVectors(step, dst, src, gradient, exchanged)
}

// ProbeAt is one element of a Nesterov probe.
func ProbeAt[T Float](x, v, beta T) T { return x + T(beta*v) } //nolint:unconvert // prevents fusing

// Probe sets dst to x + βv. The three slices must have one length.
func Probe[T Float](dst, x, v []T, beta float64) {
	if !isLarge(dst) {
		probeRange(dst, x, v, T(beta))
		return
	}
	InParallel(Cores(), len(dst), func(from, to int) Sums {
		probeRange(dst[from:to], x[from:to], v[from:to], T(beta))
		return Sums{}
	})
}

func probeRange[T Float](dst, x, v []T, beta T) {
	for i := probeVectors(dst, x, v, beta); i < len(dst); i++ {
		dst[i] = ProbeAt(x[i], v[i], beta)
	}
}
