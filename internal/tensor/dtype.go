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

	Float8E4M3FN   = pb.DType_D_TYPE_FLOAT8_E4M3FN
	Float8E4M3FNUZ = pb.DType_D_TYPE_FLOAT8_E4M3FNUZ
	Float8E5M2     = pb.DType_D_TYPE_FLOAT8_E5M2
	Float8E5M2FNUZ = pb.DType_D_TYPE_FLOAT8_E5M2FNUZ
	Float8E8M0FNU  = pb.DType_D_TYPE_FLOAT8_E8M0FNU
	Complex64      = pb.DType_D_TYPE_COMPLEX64
	Float4E2M1FN   = pb.DType_D_TYPE_FLOAT4_E2M1FN
	Float6E2M3FN   = pb.DType_D_TYPE_FLOAT6_E2M3FN
	Float6E3M2FN   = pb.DType_D_TYPE_FLOAT6_E3M2FN
)

// width returns the bits in one number, or 0 for an unknown type.
func width(dtype pb.DType) int {
	switch dtype {
	case Float4E2M1FN:
		return 4
	case Float6E2M3FN, Float6E3M2FN:
		return 6
	case Int8, Uint8, Bool, Float8E4M3FN, Float8E4M3FNUZ, Float8E5M2, Float8E5M2FNUZ, Float8E8M0FNU:
		return 8
	case Float16, BFloat16, Int16, Uint16:
		return 16
	case Float32, Int32, Uint32:
		return 32
	case Float64, Int64, Uint64, Complex64:
		return 64
	default:
		return 0
	}
}

// Size returns the bytes in one element, or 0 for an unknown type. The elements of a type that is narrower than a
// byte are the bytes into which it is packed.
func Size(dtype pb.DType) int { return (width(dtype) + 7) / 8 }

// IsOpaque reports whether the type is only ever stored and sent. Nothing here converts its values.
func IsOpaque(dtype pb.DType) bool { return dtype > Bool && width(dtype) > 0 }

// IsPacked reports whether the type's numbers are narrower than a byte.
func IsPacked(dtype pb.DType) bool { return width(dtype)%8 != 0 }

// IsFloat reports whether the type is a floating-point one that is not opaque.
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

// Count returns the number of elements in a tensor. It reports false past 2^56, so that the size in bytes of an
// accepted shape cannot overflow, and for packed numbers that end in the middle of a byte.
func Count(dtype pb.DType, shape []uint64) (int64, bool) {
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
	if IsPacked(dtype) {
		packed := int64(count) * int64(width(dtype))
		return packed / 8, packed%8 == 0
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
