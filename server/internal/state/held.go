package state

import (
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

// When an edit names a block encoding as its wire, workers are not sent the new parameters. They are sent the
// quantized difference from the weights that they hold, and the state keeps those weights in the slot Held.

// isQuantizedBy reports whether an edit's update of this tensor moves its held weights.
func (s *Spec) isQuantizedBy(edit *Edit) bool {
	return tensor.BlockBits(edit.GetWire()) > 0 && s.DType == tensor.Float32 && !s.Buffer
}

func (s *State) gainsHeld(edit *Edit) bool {
	gains := func(t Tensor) bool { return t.isQuantizedBy(edit) && !t.Holds(Held) }
	return tensor.BlockBits(edit.GetWire()) > 0 && slices.ContainsFunc(s.Tensors, gains)
}

// dropHeld is for a change after which workers are sent the parameters themselves.
func (t *Tensor) dropHeld() {
	if t.blocks[heldPlace] != nil {
		t.blocks[heldPlace].release()
		t.blocks[heldPlace] = nil
	}
}

// heldBefore returns the weights that workers hold under a piece of a gradient, or nil if the edit does not move them.
func (a *Attempt) heldBefore(p Piece) ([]byte, error) {
	t, source := &a.next.Tensors[p.Tensor], &a.sources[p.Tensor]
	switch {
	case !t.isQuantizedBy(a.edit) || len(p.Data) == 0:
		return nil, nil
	case p.Offset%tensor.BlockElements != 0:
		return nil, fault.Invalid("tensor %q: a piece at offset %d does not begin a block", t.Name, p.Offset)
	case source.Holds(Held):
		return source.under(heldPlace, p), nil
	}
	// A copy, since a replay overwrites the parameters in place.
	held := t.under(heldPlace, p)
	copy(held, source.under(optimizer.SlotParameters, p))
	return held, nil
}

// moveHeld moves the held weights under a piece towards its new parameters.
func (a *Attempt) moveHeld(before []byte, p Piece) error {
	t := &a.next.Tensors[p.Tensor]
	after, parameters := t.under(heldPlace, p), t.under(optimizer.SlotParameters, p)
	kernel.Follow(tensor.View[float32](after), tensor.View[float32](before), tensor.View[float32](parameters),
		p.Codes, tensor.BlockBits(a.edit.GetWire()))
	return t.CheckValues(Piece{Slot: Held, Offset: p.Offset, Data: after})
}

// countBlocks checks a chunk that has a block encoding, and returns its number of elements.
func countBlocks(chunk *pb.Chunk, t *Spec, p Piece) (count int64, err error) {
	encoding, size := chunk.GetEncoding(), int64(len(chunk.GetData()))
	count = min(size/tensor.BlockBytes(encoding, 1)*tensor.BlockElements, max(t.Count-p.Offset, 0))
	switch {
	case p.Slot != Gradient || t.DType != tensor.Float32 || len(chunk.GetValues()) > 0 || chunk.GetShared() != nil:
		err = fault.Invalid("tensor %q: only the data of a float32 gradient can be %s",
			t.Name, tensor.TypeName(encoding))
	case p.Offset%tensor.BlockElements != 0:
		err = fault.Invalid("tensor %q: a %s chunk is at offset %d, which is not a multiple of %d",
			t.Name, tensor.TypeName(encoding), p.Offset, tensor.BlockElements)
	case size != tensor.BlockBytes(encoding, count):
		err = fault.Invalid("tensor %q: %d bytes at offset %d are not whole %s blocks within its %d elements",
			t.Name, size, p.Offset, tensor.TypeName(encoding), t.Count)
	}
	return count, err
}
