package client

import (
	"fmt"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// DType is an element type.
type DType = pb.DType

// The element types. Parameters are Float32 or Float64, and a buffer may have any.
const (
	Float32  = tensor.Float32
	Float64  = tensor.Float64
	Float16  = tensor.Float16
	BFloat16 = tensor.BFloat16
	Int8     = tensor.Int8
	Int16    = tensor.Int16
	Int32    = tensor.Int32
	Int64    = tensor.Int64
	Uint8    = tensor.Uint8
	Uint16   = tensor.Uint16
	Uint32   = tensor.Uint32
	Uint64   = tensor.Uint64
	Bool     = tensor.Bool

	// These are stored as they are: fill and read their Data. The last three are packed as in safetensors.
	Float8E4M3FN   = tensor.Float8E4M3FN
	Float8E4M3FNUZ = tensor.Float8E4M3FNUZ
	Float8E5M2     = tensor.Float8E5M2
	Float8E5M2FNUZ = tensor.Float8E5M2FNUZ
	Float8E8M0FNU  = tensor.Float8E8M0FNU
	Complex64      = tensor.Complex64
	Float4E2M1FN   = tensor.Float4E2M1FN
	Float6E2M3FN   = tensor.Float6E2M3FN
	Float6E3M2FN   = tensor.Float6E3M2FN
)

// Element is a Go type that a tensor can hold.
type Element interface {
	float32 | float64 | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | bool
}

// Tensors holds tensors by name.
type Tensors map[string]Tensor

// Tensor is a row-major array. The fields after Data count only where the tensor is a parameter that is
// created, added or downloaded.
type Tensor struct {
	DType DType
	// Shape is empty for a scalar. A gradient or a replacement may also be flat.
	Shape []int
	// Data holds the elements, little-endian.
	Data []byte

	// Group is an index into the session's groups of hyperparameters.
	Group uint32
	// Buffer marks running statistics, counters and masks, which never pass through the rule.
	Buffer bool
	// Updates is the number of steps that gave the tensor a gradient.
	Updates uint64
	// ProbeMomentum is, under nesterov, the momentum that made the current probe. The group's if nil.
	ProbeMomentum *float64
}

// NewTensor wraps values without copying them. With no shape the tensor is a vector.
func NewTensor[T Element](values []T, shape ...int) Tensor {
	if len(shape) == 0 {
		shape = []int{len(values)}
	}
	return Tensor{DType: dtypeOf[T](), Shape: shape, Data: tensor.Bytes(values)}
}

// NewBuffer is [NewTensor] for a buffer.
func NewBuffer[T Element](values []T, shape ...int) Tensor {
	t := NewTensor(values, shape...)
	t.Buffer = true
	return t
}

// InGroup returns the tensor as a member of another group.
func (t Tensor) InGroup(group uint32) Tensor {
	t.Group = group
	return t
}

// Elements returns a tensor's elements without copying them. It panics if they are not of type T.
func Elements[T Element](t Tensor) []T {
	if t.DType == 0 {
		panic("client: the elements of a zero Tensor were asked for; is its name misspelled?")
	}
	if want := dtypeOf[T](); t.DType != want {
		panic(fmt.Sprintf("client: the %s elements of a %s tensor were asked for",
			tensor.TypeName(want), tensor.TypeName(t.DType)))
	}
	return tensor.View[T](t.Data)
}

// Float32s is [Elements] for a Float32 tensor.
func (t Tensor) Float32s() []float32 { return Elements[float32](t) }

// Float64s is [Elements] for a Float64 tensor.
func (t Tensor) Float64s() []float64 { return Elements[float64](t) }

// Values returns a copy of the elements of a tensor as float64, or nil for a type that is only stored.
func (t Tensor) Values() []float64 {
	if tensor.Size(t.DType) == 0 || tensor.IsOpaque(t.DType) {
		return nil
	}
	return tensor.Values(t.Data, t.DType)
}

// Clone returns a copy that shares no memory with the tensors.
func (ts Tensors) Clone() Tensors {
	clone := make(Tensors, len(ts))
	for name, t := range ts {
		t.Shape, t.Data = slices.Clone(t.Shape), slices.Clone(t.Data)
		if t.ProbeMomentum != nil {
			t.ProbeMomentum = new(*t.ProbeMomentum)
		}
		clone[name] = t
	}
	return clone
}

func dtypeOf[T Element]() DType {
	switch any((*T)(nil)).(type) {
	case *float32:
		return Float32
	case *float64:
		return Float64
	case *int8:
		return Int8
	case *int16:
		return Int16
	case *int32:
		return Int32
	case *int64:
		return Int64
	case *uint8:
		return Uint8
	case *uint16:
		return Uint16
	case *uint32:
		return Uint32
	case *uint64:
		return Uint64
	default:
		return Bool
	}
}

func (t Tensor) count() int { return len(t.Data) / tensor.Size(t.DType) }

// declare checks that a tensor's data fills its shape, and returns its description for the server.
func (t Tensor) declare(name string) (*pb.Tensor, error) {
	shape := make([]uint64, len(t.Shape))
	for i, extent := range t.Shape {
		shape[i] = uint64(extent)
	}
	size := int64(tensor.Size(t.DType))
	if size == 0 {
		return nil, invalid("tensor %q has no element type; make it with NewTensor", name)
	}
	if count, ok := tensor.Count(t.DType, shape); !ok || count*size != int64(len(t.Data)) {
		return nil, invalid("tensor %q has %d elements, which do not fill the shape %v", name, t.count(), t.Shape)
	}
	return &pb.Tensor{
		Name: name, Dtype: t.DType, Shape: shape,
		Group: t.Group, Buffer: t.Buffer, Updates: t.Updates, ProbeMomentum: t.ProbeMomentum,
	}, nil
}

// declared is the reverse of declare. It returns the tensor without data, and the size that its data has.
func declared(d *pb.Tensor) (Tensor, int, error) {
	t := Tensor{
		DType: d.GetDtype(), Shape: make([]int, len(d.GetShape())),
		Group: d.GetGroup(), Buffer: d.GetBuffer(), Updates: d.GetUpdates(), ProbeMomentum: d.ProbeMomentum,
	}
	for i, extent := range d.GetShape() {
		t.Shape[i] = int(extent)
	}
	count, ok := tensor.Count(t.DType, d.GetShape())
	if !ok || tensor.Size(t.DType) == 0 {
		return t, 0, badReply("tensor %q has type %v and shape %v", d.GetName(), t.DType, d.GetShape())
	}
	return t, int(count) * tensor.Size(t.DType), nil
}

// runFor checks that t can fill a slot of the given parameter, and returns it ready to be packed.
func (t Tensor) runFor(name string, slot pb.Slot, parameter Tensor) (wire.Run, error) {
	switch {
	case t.DType != parameter.DType:
		return wire.Run{}, invalid("tensor %q is %s, but %s was given as its %s",
			name, tensor.TypeName(parameter.DType), tensor.TypeName(t.DType), tensor.SlotName(slot))
	case len(t.Data) != len(parameter.Data):
		return wire.Run{}, invalid("tensor %q has %d elements, but %d were given as its %s",
			name, parameter.count(), t.count(), tensor.SlotName(slot))
	case len(t.Shape) > 1 && !slices.Equal(t.Shape, parameter.Shape):
		return wire.Run{}, invalid("tensor %q has the shape %v, but %v was given as its %s",
			name, parameter.Shape, t.Shape, tensor.SlotName(slot))
	}
	return wire.Run{
		Tensor: name, Slot: slot, DType: t.DType, Count: int64(t.count()), Data: t.Data,
		Exact: slot != pb.Slot_SLOT_GRADIENT,
	}, nil
}

// fill decodes the next chunk of a slot into dst, of which filled bytes have come. It returns how many have now.
func fill(dst []byte, filled int, dtype DType, chunk *pb.Chunk, pastCache bool) (int, error) {
	count, err := wire.Count(chunk, dtype)
	if err != nil {
		return 0, badReply("tensor %q: %w", chunk.GetTensor(), err)
	}
	size := tensor.Size(dtype)
	end := filled + int(count)*size
	if chunk.GetOffset() != uint64(filled/size) || end > len(dst) {
		return 0, badReply("a chunk of tensor %q is out of place", chunk.GetTensor())
	}
	if pastCache && wire.IsPlain(chunk, dtype) {
		return filled + kernel.CopyPastCache(dst[filled:end], chunk.GetData()), nil
	}
	return end, wire.Decode(dst[filled:end], dtype, chunk)
}
