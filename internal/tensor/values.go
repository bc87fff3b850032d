package tensor

import (
	"fmt"
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
)

type number interface {
	float32 | float64 | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

// ToValues fills dst with the elements of src. Only 64-bit integers past 2^53 are rounded, and those of an opaque
// type read as NaN.
func ToValues(dst []float64, src []byte, dtype pb.DType) {
	switch dtype {
	case Float16, BFloat16:
		Widen(Bytes(dst), Float64, src, dtype)
	case Float32:
		convert(dst, View[float32](src))
	case Int8:
		convert(dst, View[int8](src))
	case Int16:
		convert(dst, View[int16](src))
	case Int32:
		convert(dst, View[int32](src))
	case Int64:
		convert(dst, View[int64](src))
	case Uint8, Bool:
		convert(dst, src)
	case Uint16:
		convert(dst, View[uint16](src))
	case Uint32:
		convert(dst, View[uint32](src))
	case Uint64:
		convert(dst, View[uint64](src))
	case Float64:
		copy(Bytes(dst), src)
	default:
		for i := range len(src) / Size(dtype) {
			dst[i] = math.NaN()
		}
	}
}

// Values returns the elements of src.
func Values(src []byte, dtype pb.DType) []float64 {
	values := make([]float64, len(src)/Size(dtype))
	ToValues(values, src, dtype)
	return values
}

// FromValues fills dst with values rounded to dtype. A value that is not a member of an integer type is an
// error.
func FromValues(dst []byte, dtype pb.DType, values []float64) error {
	if IsOpaque(dtype) {
		return fmt.Errorf("%s elements cannot be given as values; send them as data", TypeName(dtype))
	}
	if !IsFloat(dtype) {
		low, limit := integerRange(dtype)
		outside := func(value float64) bool { return value != math.Trunc(value) || value < low || value >= limit }
		if i := slices.IndexFunc(values, outside); i >= 0 {
			return fmt.Errorf("the value %v does not fit %s", values[i], TypeName(dtype))
		}
	}
	switch dtype {
	case Float16, BFloat16:
		Narrow(dst, dtype, Bytes(values), Float64)
	case Float32:
		convert(View[float32](dst), values)
	case Int8:
		convert(View[int8](dst), values)
	case Int16:
		convert(View[int16](dst), values)
	case Int32:
		convert(View[int32](dst), values)
	case Int64:
		convert(View[int64](dst), values)
	case Uint8, Bool:
		convert(dst, values)
	case Uint16:
		convert(View[uint16](dst), values)
	case Uint32:
		convert(View[uint32](dst), values)
	case Uint64:
		convert(View[uint64](dst), values)
	default:
		copy(dst, Bytes(values))
	}
	return nil
}

func integerRange(dtype pb.DType) (low, limit float64) {
	switch dtype {
	case Bool:
		return 0, 2
	case Int8, Int16, Int32, Int64:
		return -math.Ldexp(1, width(dtype)-1), math.Ldexp(1, width(dtype)-1)
	default:
		return 0, math.Ldexp(1, width(dtype))
	}
}

func convert[To, From number](dst []To, src []From) {
	dst = dst[:len(src)]
	for i, value := range src {
		dst[i] = To(value)
	}
}

// FirstNotFinite returns the index and value of the first NaN or infinity among float32 or float64
// elements, or -1.
func FirstNotFinite(data []byte, dtype pb.DType) (int, float64) {
	// Adding the lowest exponent bit carries into the sign only from an exponent of all ones.
	exponents, lowest, signs := uint64(0x7ff<<52), uint64(1<<52), uint64(1<<63)
	if dtype == Float32 {
		exponents, lowest, signs = 0xff<<55|0xff<<23, 1<<55|1<<23, 1<<63|1<<31
	}
	const block = 4 << 10
	clean := 0
	for clean+8 <= len(data) {
		words := View[uint64](data[clean:min(clean+block, len(data))])
		if kernel.Carries(words, exponents, lowest)&signs != 0 {
			break
		}
		clean += 8 * len(words)
	}
	if clean == len(data) {
		return -1, 0
	}
	for i, value := range Values(data[clean:min(clean+block, len(data))], dtype) {
		if math.IsNaN(value) || math.IsInf(value, 0) {
			return clean/Size(dtype) + i, value
		}
	}
	return -1, 0
}
