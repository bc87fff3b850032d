package state

import (
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

// Piece is a chunk with its tensor looked up and its values in that tensor's type.
type Piece struct {
	Tensor int
	Slot   pb.Slot
	// Offset is in elements.
	Offset int64
	Data   []byte
	// Exchange, if set, is a buffer of the caller's that holds this piece of a gradient. Applying the piece reads it
	// once, moves it to Data, and leaves the new parameters in its place.
	Exchange []byte
	// Codes, if set, receives the quantized difference that workers add to their weights. See held.go.
	Codes []byte
}

// Intake checks that the chunks of one request name known tensors and cover each slot once, in order.
type Intake struct {
	state *State
	// unspecified is the slot of a chunk that names none.
	unspecified pb.Slot
	arrivals    []arrival
}

// arrival is what has come of one tensor, by the place of each slot.
type arrival struct {
	begun  [gradientPlace + 1]bool
	filled [gradientPlace + 1]int64
}

// NewIntake returns an Intake for a step's chunks. It needs only the description of the state.
func NewIntake(s *State) *Intake {
	return &Intake{state: s, unspecified: Gradient, arrivals: make([]arrival, len(s.Tensors))}
}

// Decode hands a chunk to use as a Piece, which is valid only during the call.
func (in *Intake) Decode(chunk *pb.Chunk, use func(Piece) error) error {
	index, known := in.state.Find(chunk.GetTensor())
	if !known {
		return fault.Invalid("the session has no tensor %.600q; check the name, or declare it as a new tensor",
			chunk.GetTensor())
	}
	t := in.state.Tensors[index].Spec
	piece := Piece{
		Tensor: index, Slot: chunk.GetSlot(), Offset: int64(min(chunk.GetOffset(), math.MaxInt64)),
		Data: chunk.GetData(),
	}
	if piece.Slot == pb.Slot_SLOT_UNSPECIFIED && t.Buffer {
		piece.Slot = Parameters
	} else if piece.Slot == pb.Slot_SLOT_UNSPECIFIED {
		piece.Slot = in.unspecified
	}
	if bits := tensor.BlockBits(chunk.GetEncoding()); bits > 0 {
		count, err := countBlocks(chunk, t, piece)
		if err != nil {
			return err
		}
		decoded := bufpool.Get(int(count * t.ElementSize()))
		defer bufpool.Put(decoded)
		piece.Data = *decoded
		kernel.Dequantize(tensor.View[float32](piece.Data), chunk.GetData(), bits)
		return use(piece)
	}
	count, err := wire.Count(chunk, t.DType)
	if err == nil && !wire.IsPlain(chunk, t.DType) {
		decoded := bufpool.Get(int(count * t.ElementSize()))
		defer bufpool.Put(decoded)
		piece.Data, err = *decoded, wire.Decode(*decoded, t.DType, chunk)
	}
	if err != nil {
		return fault.Invalid("tensor %q: %v", t.Name, err)
	}
	return use(piece)
}

// Accept counts a piece, and reports whether it is the first of its slot.
func (in *Intake) Accept(p Piece) (first bool, err error) {
	if p.Tensor < 0 || p.Tensor >= len(in.arrivals) {
		return false, fault.Invalid("there is no tensor number %d", p.Tensor)
	}
	t, arrived := in.state.Tensors[p.Tensor].Spec, &in.arrivals[p.Tensor]
	count := int64(len(p.Data)) / t.ElementSize()
	place, sendable := placeOf(p.Slot)
	switch {
	case !sendable:
		err = fault.Invalid("tensor %q: the slot %s cannot be sent", t.Name, tensor.SlotName(p.Slot))
	case t.Buffer && p.Slot != Parameters:
		err = fault.Invalid("tensor %q is a buffer, and has no %s; send its value", t.Name, tensor.SlotName(p.Slot))
	case count*t.ElementSize() != int64(len(p.Data)):
		err = fault.Invalid("tensor %q: %d bytes are not a whole number of elements", t.Name, len(p.Data))
	case p.Offset < arrived.filled[place] || arrived.begun[place] && t.Count == 0:
		err = fault.Invalid("tensor %q: the %s chunk at offset %d repeats or overlaps the %d elements already sent",
			t.Name, tensor.SlotName(p.Slot), p.Offset, arrived.filled[place])
	case p.Offset > arrived.filled[place]:
		err = fault.Invalid("tensor %q: the %s chunk at offset %d leaves a gap after the %d elements already sent; "+
			"send chunks in order",
			t.Name, tensor.SlotName(p.Slot), p.Offset, arrived.filled[place])
	case p.Offset+count > t.Count:
		err = wrongLength(t, p.Slot, "at least ", p.Offset+count)
	}
	if err != nil {
		return false, err
	}
	first = !arrived.begun[place]
	arrived.begun[place], arrived.filled[place] = true, p.Offset+count
	return first, nil
}

func wrongLength(t *Spec, slot pb.Slot, qualifier string, count int64) error {
	return fault.Invalid("tensor %q is %s of shape %v, so %d elements, but %s%d were sent for its %s",
		t.Name, tensor.TypeName(t.DType), t.Shape, t.Count, qualifier, count, tensor.SlotName(slot))
}

// Begun reports whether any of a slot has arrived.
func (in *Intake) Begun(index int, slot pb.Slot) bool {
	place, sendable := placeOf(slot)
	return sendable && in.arrivals[index].begun[place]
}

// Complete refuses slots that were begun and not finished.
func (in *Intake) Complete() error {
	for index := range in.arrivals {
		if err := in.completeBefore(index, gradientPlace+1); err != nil {
			return err
		}
	}
	return nil
}

func (in *Intake) completeBefore(index int, end optimizer.Slot) error {
	t, arrived := in.state.Tensors[index].Spec, &in.arrivals[index]
	for place := range end {
		if arrived.begun[place] && arrived.filled[place] != t.Count {
			return wrongLength(t, slotAt(place), "", arrived.filled[place])
		}
	}
	return nil
}

// CheckValues refuses values that the slot may not hold. A buffer may hold infinities.
func (s *Spec) CheckValues(p Piece) error {
	index, value := -1, 0.0
	switch {
	case !s.Buffer:
		index, value = tensor.FirstNotFinite(p.Data, s.DType)
	case tensor.IsFloat(s.DType):
		index, value = s.find(p.Data, math.IsNaN)
	case s.DType == tensor.Bool && slices.ContainsFunc(p.Data, func(b byte) bool { return b > 1 }):
		return fault.Invalid("tensor %q is bool, but holds a byte other than 0 and 1", s.Name)
	}
	if at := p.Offset + int64(index); index >= 0 {
		return fault.NotFinite(s.Name, at, "element %d of the %s is %v; nothing was changed",
			at, tensor.SlotName(p.Slot), value)
	}
	if place, _ := placeOf(p.Slot); place < optimizer.SlotCount && place.HoldsSquares() {
		index, value = s.find(p.Data, func(v float64) bool { return v < 0 })
		if index >= 0 {
			return fault.Invalid("tensor %q: element %d of the %s is %v, but a mean of squares is never negative",
				s.Name, p.Offset+int64(index), tensor.SlotName(p.Slot), value)
		}
	}
	return nil
}

func (s *Spec) find(data []byte, match func(float64) bool) (int, float64) {
	var values [512]float64
	size := int(s.ElementSize())
	for start := 0; start < len(data)/size; start += len(values) {
		count := min(len(values), len(data)/size-start)
		tensor.ToValues(values[:], data[start*size:][:count*size], s.DType)
		if i := slices.IndexFunc(values[:count], match); i >= 0 {
			return start + i, values[i]
		}
	}
	return -1, 0
}
