package stepio

import (
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// CheckReply refuses slots or a format that cannot be sent.
func CheckReply(slots []pb.Slot, format *pb.Format) error {
	for i, slot := range slots {
		if slot != state.Probe && !slices.Contains(state.StoredSlots[:], slot) || slices.Contains(slots[:i], slot) {
			return fault.Invalid("the slot %s cannot be asked for, or is asked for twice", tensor.SlotName(slot))
		}
	}
	switch size, encoding := format.GetChunkBytes(), format.GetEncoding(); {
	case size != 0 && (size < wire.MinChunkBytes || size > wire.MaxChunkBytes):
		return fault.Invalid("chunk_bytes is %d, but must be from %d to %d", size, wire.MinChunkBytes,
			wire.MaxChunkBytes)
	case encoding == pb.DType_D_TYPE_UNSPECIFIED:
	case !tensor.IsHalf(encoding) && tensor.BlockBits(encoding) == 0 || format.GetValues():
		return fault.Invalid("the encoding is %s, but must be bfloat16 or float16, or the session's wire, "+
			"and goes with "+
			"data, not values", tensor.TypeName(encoding))
	}
	return nil
}

// stretch is a range of a tensor, some of whose slots are to be sent.
type stretch struct {
	tensor        int
	offset, count int64
	// known says that the client set the parameters itself.
	known bool
}

func whole(state *state.State, index int) stretch {
	return stretch{tensor: index, count: state.Tensors[index].Count}
}

func pack(packer *wire.Packer, held *state.State, s stretch, slots []pb.Slot) error {
	t := &held.Tensors[s.tensor]
	for _, slot := range slots {
		if !held.Has(t, slot) || s.known && slot == state.Parameters {
			continue
		}
		source := slot
		if slot == state.Parameters && packer.SendsHeld() {
			source = state.Held
		}
		if err := packer.Add(wire.Run{
			Tensor: t.Name, Slot: slot, DType: t.DType, Exact: t.Buffer, Offset: s.offset, Count: s.count,
			Read: func(dst []byte, index int64) error { return t.Read(source, dst, index) },
		}); err != nil {
			return err
		}
	}
	return nil
}

// PackWhole adds the given slots of every tensor of a state to a packer.
func PackWhole(packer *wire.Packer, held *state.State, slots []pb.Slot) error {
	for index := range held.Tensors {
		if err := pack(packer, held, whole(held, index), slots); err != nil {
			return err
		}
	}
	return nil
}
