package kernel

import (
	"math"

	"github.com/x448/float16"
)

// Half is a type of 16 bits in which values can travel.
type Half bool

// The two kinds of Half.
const (
	Float16  Half = false
	BFloat16 Half = true
)

// Widen is exact.
func Widen[T Float](dst []T, src []uint16, half Half) {
	dst = dst[:len(src)]
	for i := widenVectors(dst, src, half); i < len(src); i++ {
		if half == BFloat16 {
			dst[i] = T(math.Float32frombits(uint32(src[i]) << 16))
		} else {
			dst[i] = T(float16.Frombits(src[i]).Float32())
		}
	}
}

// Narrow rounds the bits of float32 values to the nearest, ties to even. It reports whether every result is finite.
func Narrow(dst []uint16, src []uint32, half Half) bool {
	const (
		magnitude        = 0x7fffffff
		infinity         = 0x7f800000
		bfloat16Overflow = 0x7f7f8000
		float16Overflow  = 0x477ff000
	)
	dst = dst[:len(src)]
	largest, done := narrowVectors(dst, src, half)
	if half == Float16 {
		for i, bits := range src[done:] {
			dst[done+i] = float16.Fromfloat32(math.Float32frombits(bits)).Bits()
			largest = max(largest, bits&magnitude)
		}
		return largest < float16Overflow
	}
	for i, bits := range src[done:] {
		dst[done+i] = uint16((bits + 0x7fff + bits>>16&1) >> 16)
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
