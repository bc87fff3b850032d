package tensor

import (
	"math"

	"github.com/x448/float16"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// Widen converts float16 or bfloat16 elements to float32 or float64, which is exact.
func Widen(dst []byte, wide pb.DType, src []byte, half pb.DType) {
	if wide == Float32 {
		widen(View[float32](dst), View[uint16](src), half)
	} else {
		widen(View[float64](dst), View[uint16](src), half)
	}
}

func widen[T float32 | float64](dst []T, src []uint16, half pb.DType) {
	dst = dst[:len(src)]
	if half == BFloat16 {
		for i, bits := range src {
			dst[i] = T(math.Float32frombits(uint32(bits) << 16))
		}
		return
	}
	for i, bits := range src {
		dst[i] = T(float16.Frombits(bits).Float32())
	}
}

// Narrow rounds float32 or float64 elements to the nearest float16 or bfloat16, ties to even. It reports
// whether every result is finite.
func Narrow(dst []byte, half pb.DType, src []byte, wide pb.DType) bool {
	out := View[uint16](dst)
	if wide == Float32 {
		return narrow(out, half, View[uint32](src))
	}
	finite := true
	var odd [256]uint32
	for values := View[float64](src); len(values) > 0; {
		n := min(len(values), len(odd))
		for i, value := range values[:n] {
			odd[i] = roundToOdd(value)
		}
		finite = narrow(out, half, odd[:n]) && finite
		values, out = values[n:], out[n:]
	}
	return finite
}

func narrow(dst []uint16, half pb.DType, src []uint32) bool {
	const (
		magnitude        = 0x7fffffff
		infinity         = 0x7f800000
		bfloat16Overflow = 0x7f7f8000
		float16Overflow  = 0x477ff000
	)
	dst = dst[:len(src)]
	var largest uint32
	if half == Float16 {
		for i, bits := range src {
			dst[i] = float16.Fromfloat32(math.Float32frombits(bits)).Bits()
			largest = max(largest, bits&magnitude)
		}
		return largest < float16Overflow
	}
	for i, bits := range src {
		dst[i] = uint16((bits + 0x7fff + bits>>16&1) >> 16)
		largest = max(largest, bits&magnitude)
	}
	if largest > infinity { // Rounding would turn some NaNs into numbers.
		for i, bits := range src {
			if bits&magnitude > infinity {
				dst[i] = 0x7fc0
			}
		}
	}
	return largest < bfloat16Overflow
}

// roundToOdd returns the bits of a float32 that rounds to any narrower type as value itself would.
func roundToOdd(value float64) uint32 {
	nearest := float32(value)
	bits := math.Float32bits(nearest)
	if float64(nearest) == value || math.IsNaN(value) {
		return bits
	}
	if math.Abs(float64(nearest)) > math.Abs(value) {
		bits--
	}
	return bits | 1
}
