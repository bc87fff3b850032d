// Package tensor knows the element types, and converts little-endian element bytes between them.
package tensor

import (
	"math/bits"
	"strings"
	"unsafe"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// The element types, by shorter names.
const (
	Float32  = pb.DType_D_TYPE_FLOAT32
	Float64  = pb.DType_D_TYPE_FLOAT64
	Float16  = pb.DType_D_TYPE_FLOAT16
	BFloat16 = pb.DType_D_TYPE_BFLOAT16
	Int8     = pb.DType_D_TYPE_INT8
	Int16    = pb.DType_D_TYPE_INT16
	Int32    = pb.DType_D_TYPE_INT32
	Int64    = pb.DType_D_TYPE_INT64
	Uint8    = pb.DType_D_TYPE_UINT8
	Uint16   = pb.DType_D_TYPE_UINT16
	Uint32   = pb.DType_D_TYPE_UINT32
	Uint64   = pb.DType_D_TYPE_UINT64
	Bool     = pb.DType_D_TYPE_BOOL
)

// Size returns the bytes in one element, or 0 for an unknown type.
func Size(dtype pb.DType) int {
	switch dtype {
	case Int8, Uint8, Bool:
		return 1
	case Float16, BFloat16, Int16, Uint16:
		return 2
	case Float32, Int32, Uint32:
		return 4
	case Float64, Int64, Uint64:
		return 8
	default:
		return 0
	}
}

// IsFloat reports whether the type is a floating-point one of any width.
func IsFloat(dtype pb.DType) bool { return dtype == Float32 || dtype == Float64 || IsHalf(dtype) }

// IsHalf reports whether the type is float16 or bfloat16.
func IsHalf(dtype pb.DType) bool { return dtype == Float16 || dtype == BFloat16 }

// TypeName returns the usual name of a type, such as "float32".
func TypeName(dtype pb.DType) string {
	return strings.ToLower(strings.TrimPrefix(dtype.String(), "D_TYPE_"))
}

// SlotName returns the usual name of a slot, such as "second_moment".
func SlotName(slot pb.Slot) string {
	return strings.ToLower(strings.TrimPrefix(slot.String(), "SLOT_"))
}

// Count returns the number of elements in a shape. It reports false past 2^56, so that the size in bytes
// of an accepted shape cannot overflow.
func Count(shape []uint64) (int64, bool) {
	count, empty := uint64(1), false
	for _, extent := range shape {
		empty = empty || extent == 0
		high, low := bits.Mul64(count, max(extent, 1))
		if high != 0 || low > 1<<56 {
			return 0, false
		}
		count = low
	}
	if empty {
		return 0, true
	}
	return int64(count), true
}

// Element is a Go type that is laid out like one of the element types.
type Element interface {
	~float32 | ~float64 | ~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~bool
}

// View returns data as elements, without copying. Like Bytes, it needs a little-endian machine.
func View[T Element](data []byte) []T {
	var element T
	count := len(data) / int(unsafe.Sizeof(element))
	if count == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), count)
}

// Bytes returns the memory of values, without copying.
func Bytes[T Element](values []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(element)))
}
