package optimizer

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/optstate/optstate/internal/kernel"
)

// Float is the type of a tensor's state.
type Float interface{ float32 | float64 }

// Slots holds the arrays of a tensor's state, or the same range of each.
type Slots[T Float] struct {
	Parameters      []T
	Velocity        []T // also the first moment of Adam and Yogi
	SecondMoment    []T // also Adagrad's accumulator
	MaxSecondMoment []T // with AMSGrad only
}

// SquaredNorms holds the sums of squares of an update. Those of chunks add up to
// those of the tensor. Unlike the state, their last bits may vary with the CPU.
// A sum beyond the range of float64, which takes float64 state, is +Inf.
type SquaredNorms struct {
	Gradient     float64 // as given, before weight decay
	Velocity     float64 // after the update; 0 if the update has none
	Displacement float64 // new parameters minus old
}

// NotFiniteError reports a NaN or an infinity in an update's input or result.
type NotFiniteError struct {
	What  string // "gradient", "velocity", "second moment", "parameters" or "probe"
	Index int    // within the slices that were passed
	Value float64
}

func (e *NotFiniteError) Error() string {
	if e.What == "gradient" {
		return fmt.Sprintf("element %d of the gradient is %v", e.Index, e.Value)
	}
	return fmt.Sprintf("element %d of the %s would become %v", e.Index, e.What, e.Value)
}

// Apply runs u on a tensor or on any chunk of one, reading src and writing dst.
//
// Each slot of dst is either the same slice as src's or disjoint from all the
// others. Slots that [Update.Writes] omits are ignored; one that the tensor lacks
// so far is passed as zeros. No slice needs any alignment.
//
// If the gradient, the new state or Nesterov's next probe is not finite, the
// error is a [*NotFiniteError] and the contents of dst are unspecified.
//
// Up to 1 MiB a slot, Apply neither allocates nor starts goroutines. Longer
// slices use all cores.
func Apply[T Float](u Update, dst, src Slots[T], gradient []T) (SquaredNorms, error) {
	return apply(u, dst, src, gradient, nil)
}

// Exchange is [Apply] for a gradient in memory that another process can write. In
// one pass it moves the gradient from shared to kept, and leaves the new parameters
// in shared. Whatever is written to shared meanwhile, kept is what was applied.
func Exchange[T Float](u Update, dst, src Slots[T], kept, shared []T) (SquaredNorms, error) {
	if len(kept) != len(shared) {
		return SquaredNorms{}, fmt.Errorf("the gradient has length %d, but there is room to keep %d elements", len(shared), len(kept))
	}
	return apply(u, dst, src, kept, shared)
}

func apply[T Float](u Update, dst, src Slots[T], gradient, shared []T) (SquaredNorms, error) {
	if u.step.Kind == 0 {
		return SquaredNorms{}, errors.New("the update was not planned by a known rule")
	}
	if err := dst.checkLengths(&u, len(gradient)); err != nil {
		return SquaredNorms{}, err
	}
	if err := src.checkLengths(&u, len(gradient)); err != nil {
		return SquaredNorms{}, err
	}
	u = u.ForModelSize(int64(len(gradient)) * int64(unsafe.Sizeof(T(0))))
	sums := kernel.Run(&u.step, (*kernel.Slots[T])(&dst), (*kernel.Slots[T])(&src), gradient, shared)
	// Squares of finite float64 values can overflow, so only a scan can be sure.
	if !isFinite(sums.Gradient + sums.Velocity + sums.Displacement + sums.Check) {
		if err := dst.findNotFinite(&u, gradient); err != nil {
			return SquaredNorms{}, err
		}
	}
	return SquaredNorms{sums.Gradient, sums.Velocity, sums.Displacement}, nil
}

// slot is one array of a state, and whether an update uses it.
type slot[T Float] struct {
	name   string
	values []T
	used   bool
}

// inOrder lists the slots in the order in which an update computes them.
func (s *Slots[T]) inOrder(u *Update) [4]slot[T] {
	return [...]slot[T]{
		{"velocity", s.Velocity, u.step.Velocity},
		{"second moment", s.SecondMoment, u.step.SecondMoment},
		{"second moment", s.MaxSecondMoment, u.step.MaxSecondMoment},
		{"parameters", s.Parameters, true},
	}
}

func (s *Slots[T]) checkLengths(u *Update, want int) error {
	for _, slot := range s.inOrder(u) {
		if slot.used && len(slot.values) != want {
			return fmt.Errorf("the gradient has length %d, but there are %d elements in the %s", want, len(slot.values), slot.name)
		}
	}
	return nil
}

// findNotFinite names the earliest cause: a bad velocity spoils the parameters too.
func (s *Slots[T]) findNotFinite(u *Update, gradient []T) error {
	if err := checkFinite("gradient", gradient); err != nil {
		return err
	}
	for _, slot := range s.inOrder(u) {
		if !slot.used {
			continue
		}
		if err := checkFinite(slot.name, slot.values); err != nil {
			return err
		}
	}
	if u.step.Probes {
		for i, x := range s.Parameters {
			if probe := kernel.ProbeAt(x, s.Velocity[i], T(u.step.ProbeBeta)); !isFinite(probe) {
				return &NotFiniteError{"probe", i, float64(probe)}
			}
		}
	}
	return nil
}

func checkFinite[T Float](what string, values []T) error {
	if i := firstNotFinite(values); i >= 0 {
		return &NotFiniteError{what, i, float64(values[i])}
	}
	return nil
}

func firstNotFinite[T Float](values []T) int {
	return slices.IndexFunc(values, func(value T) bool { return !isFinite(value) })
}

func isFinite[T Float](value T) bool { return math.Abs(float64(value)) <= math.MaxFloat64 }

// Probe sets dst to x + βv, where Nesterov takes its next gradient, rounding after
// each operation. dst may be x or v. Probe panics if the lengths differ.
func Probe[T Float](dst, x, v []T, momentum float64) {
	if len(x) != len(dst) || len(v) != len(dst) {
		panic(fmt.Sprintf("optimizer: Probe of lengths %d, %d and %d", len(dst), len(x), len(v)))
	}
	kernel.Probe(dst, x, v, momentum)
}
