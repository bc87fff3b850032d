package optimizer

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/optstate/optstate/internal/kernel"
)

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
	What  string // "gradient", "probe", or a slot such as "parameters" or "second moment"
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
// slices use all cores. [Update.OnCores] changes that.
func Apply[T Float](u Update, dst, src Slots[T], gradient []T) (SquaredNorms, error) {
	return apply(u, dst, src, gradient, nil)
}

// Exchange is [Apply] that answers in the gradient's own buffer. In one pass it moves
// the gradient from buffer to kept, and leaves the new parameters in buffer. Each
// element of buffer is read once, so kept is exactly what was applied.
func Exchange[T Float](u Update, dst, src Slots[T], kept, buffer []T) (SquaredNorms, error) {
	if len(kept) != len(buffer) {
		return SquaredNorms{}, fmt.Errorf("the gradient has length %d, but there is room to keep %d elements",
			len(buffer), len(kept))
	}
	return apply(u, dst, src, kept, buffer)
}

// leastSplitBytes is the least work that is worth sharing with cores that are already waiting for it.
const leastSplitBytes = 128 << 10

// operands is the arguments of one call. exchanged is nil except under Exchange.
type operands[T Float] struct {
	Update
	dst, src            Slots[T]
	gradient, exchanged []T
}

func apply[T Float](u Update, dst, src Slots[T], gradient, exchanged []T) (SquaredNorms, error) {
	if u.rule == nil || u.rule == &unknown {
		return SquaredNorms{}, errors.New("the update was not planned by a known rule")
	}
	if err := cmp.Or(dst.checkLengths(u.writes, len(gradient)), src.checkLengths(u.writes, len(gradient))); err != nil {
		return SquaredNorms{}, err
	}
	bytes := len(gradient) * int(unsafe.Sizeof(T(0)))
	o := operands[T]{u.ForModelSize(int64(bytes)), dst, src, gradient, exchanged}
	if u.cores == 0 && bytes > kernel.SerialBytes {
		u.cores = kernel.Cores()
	}
	var sums kernel.Sums
	if u.cores > 1 && bytes >= leastSplitBytes {
		onHeap := o
		sums = kernel.InParallel(u.cores, len(gradient), onHeap.run)
	} else {
		sums = o.run(0, len(gradient))
	}
	// Squares of finite float64 values can overflow, so only a scan can be sure.
	if !isFinite(sums.Gradient + sums.Velocity + sums.Displacement + sums.Check) {
		if err := o.findNotFinite(); err != nil {
			return SquaredNorms{}, err
		}
	}
	return SquaredNorms{sums.Gradient, sums.Velocity, sums.Displacement}, nil
}

// run updates elements [from, to). The assembly takes the whole vectors, if the rule has any for this CPU, and the
// plain loop takes the rest.
func (o *operands[T]) run(from, to int) kernel.Sums {
	var exchanged []T
	if o.exchanged != nil {
		exchanged = o.exchanged[from:to]
	}
	dst, src := o.dst.cut(o.writes, from, to), o.src.cut(o.writes, from, to)
	sums, done := kernel.Run(&o.step, dst.arrays(), src.arrays(), o.gradient[from:to], exchanged)
	from += done
	if from == to {
		return sums
	}
	dst, src = o.dst.cut(o.writes, from, to), o.src.cut(o.writes, from, to)
	gradient, exchanged := o.gradient[from:to], exchanged[min(done, len(exchanged)):]
	copy(gradient, exchanged)
	sums.Add(loopOf[T](o.rule)(o.Update, dst, src, gradient))
	copy(exchanged, dst.Parameters)
	return sums
}

func loopOf[T Float](d *definition) loop[T] {
	if single, ok := any(d.loop32).(loop[T]); ok {
		return single
	}
	return any(d.loop64).(loop[T])
}

func (s *Slots[T]) checkLengths(used SlotSet, want int) error {
	for slot := range used.All() {
		if got := len(*s.At(slot)); got != want {
			return fmt.Errorf("the gradient has length %d, but there are %d elements in the %s",
				want, got, slot.words())
		}
	}
	return nil
}

// findNotFinite names the earliest cause: any other slot that is bad spoils the parameters too.
func (o *operands[T]) findNotFinite() error {
	err := checkFinite("gradient", o.gradient)
	for slot := range (o.writes &^ SlotParameters.Set()).All() {
		err = cmp.Or(err, checkFinite(slot.words(), *o.dst.At(slot)))
	}
	err = cmp.Or(err, checkFinite(SlotParameters.words(), o.dst.Parameters))
	if err != nil || !o.rule.probes {
		return err
	}
	for i, x := range o.dst.Parameters {
		if probe := kernel.ProbeAt(x, o.dst.Velocity[i], T(o.next.ProbeMomentum)); !isFinite(probe) {
			return &NotFiniteError{"probe", i, float64(probe)}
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
