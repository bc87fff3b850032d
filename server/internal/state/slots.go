package state

import (
	"slices"
	"strings"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
)

// The slots that the protocol itself gives a meaning. Only the rules know what the others hold.
const (
	Parameters = pb.Slot_SLOT_PARAMETERS
	Velocity   = pb.Slot_SLOT_VELOCITY
	Gradient   = pb.Slot_SLOT_GRADIENT
	Probe      = pb.Slot_SLOT_PROBE
	// Held is the weights that workers hold when a session's answers are quantized.
	Held = pb.Slot_SLOT_HELD
)

// A slot's place is its index in a tensor's arrays. The rules' slots come first, as optimizer.Slot numbers them.
const (
	heldPlace = optimizer.SlotCount + iota
	gradientPlace
	storedPlaces = gradientPlace
)

// StoredSlots are the slots that a state can hold, by place. The parameters come first.
var StoredSlots = func() (slots [storedPlaces]pb.Slot) {
	for slot := range optimizer.SlotCount {
		slots[slot] = pb.Slot(pb.Slot_value["SLOT_"+strings.ToUpper(slot.String())])
	}
	slots[heldPlace] = Held
	return slots
}()

// placeOf returns the index of a stored slot, or gradientPlace. It reports false for a slot that cannot be sent.
func placeOf(slot pb.Slot) (optimizer.Slot, bool) {
	if i := slices.Index(StoredSlots[:], slot); i >= 0 {
		return optimizer.Slot(i), true
	}
	return gradientPlace, slot == Gradient
}

// slotAt is the reverse of placeOf.
func slotAt(place optimizer.Slot) pb.Slot {
	if place == gradientPlace {
		return Gradient
	}
	return StoredSlots[place]
}
