package optimizer

import (
	"iter"
	"strings"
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
	MeanGradient    []T // with Centered only
}

// Slot numbers a field of [Slots].
type Slot uint8

// The slots, in the order of the fields.
const (
	SlotParameters Slot = iota
	SlotVelocity
	SlotSecondMoment
	SlotMaxSecondMoment
	SlotMeanGradient
	// SlotCount is the number of slots.
	SlotCount
)

var slotTable = [SlotCount]struct {
	name    string
	squares bool
}{
	SlotParameters:      {name: "parameters"},
	SlotVelocity:        {name: "velocity"},
	SlotSecondMoment:    {name: "second_moment", squares: true},
	SlotMaxSecondMoment: {name: "max_second_moment", squares: true},
	SlotMeanGradient:    {name: "mean_gradient"},
}

// String returns the name that the slot has on the wire and in files, such as "second_moment".
func (s Slot) String() string { return slotTable[s].name }

func (s Slot) words() string { return strings.ReplaceAll(s.String(), "_", " ") }

// HoldsSquares reports whether the slot's values are never negative.
func (s Slot) HoldsSquares() bool { return slotTable[s].squares }

// Set returns the set of this slot alone.
func (s Slot) Set() SlotSet { return 1 << s }

// SlotSet is a set of slots. The operator | joins two.
type SlotSet uint8

// Has reports whether a slot is in the set.
func (set SlotSet) Has(slot Slot) bool { return set&slot.Set() != 0 }

// All yields the slots of the set in order.
func (set SlotSet) All() iter.Seq[Slot] {
	return func(yield func(Slot) bool) {
		for slot := range SlotCount {
			if set.Has(slot) && !yield(slot) {
				return
			}
		}
	}
}

// unless returns the slot's set if a condition does not hold, and otherwise the empty one.
func (s Slot) unless(condition bool) SlotSet {
	if condition {
		return 0
	}
	return s.Set()
}

// At returns the address of one field.
func (s *Slots[T]) At(slot Slot) *[]T { return &s.arrays()[slot] }

// arrays views the fields as the array that they are laid out as. It does not compile unless the counts agree.
func (s *Slots[T]) arrays() *kernel.Slots[T] {
	return (*kernel.Slots[T])((*[SlotCount][]T)(unsafe.Pointer(s)))
}

// cut returns elements [from, to) of some slots, and nil for the others.
func (s *Slots[T]) cut(set SlotSet, from, to int) (part Slots[T]) {
	for slot := range set.All() {
		*part.At(slot) = (*s.At(slot))[from:to]
	}
	return part
}
