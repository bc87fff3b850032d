package tensor

import (
	"math"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
)

// Widen converts float16 or bfloat16 elements to float32 or float64, which is exact.
func Widen(dst []byte, wide pb.DType, src []byte, half pb.DType) {
	if wide == Float32 {
		kernel.Widen(View[float32](dst), View[uint16](src), kind(half))
	} else {
		kernel.Widen(View[float64](dst), View[uint16](src), kind(half))
	}
}

func kind(half pb.DType) kernel.Half {
	if half == BFloat16 {
		return kernel.BFloat16
	}
	return kernel.Float16
}

// Narrow rounds float32 or float64 elements to the nearest float16 or bfloat16, ties to even. It reports
// whether every result is finite.
func Narrow(dst []byte, half pb.DType, src []byte, wide pb.DType) bool {
	out := View[uint16](dst)
	if wide == Float32 {
		return kernel.Narrow(out, View[uint32](src), kind(half))
	}
	finite := true
	var odd [256]uint32
	for values := View[float64](src); len(values) > 0; {
		n := min(len(values), len(odd))
		for i, value := range values[:n] {
			odd[i] = roundToOdd(value)
		}
		finite = kernel.Narrow(out, odd[:n], kind(half)) && finite
		values, out = values[n:], out[n:]
	}
	return finite
}

// RoundWhereFinite copies float32 or float64 elements, each as it would be after a trip through half precision.
// Those that would not be finite then stay as they are, so that no element's result depends on its neighbours.
func RoundWhereFinite(dst, src []byte, wide, half pb.DType) {
	narrowed := make([]byte, 2*len(src)/Size(wide))
	finite := Narrow(narrowed, half, src, wide)
	Widen(dst, wide, narrowed, half)
	switch {
	case finite:
	case wide == Float32:
		restoreOverflows(View[float32](dst), View[float32](src))
	default:
		restoreOverflows(View[float64](dst), View[float64](src))
	}
}

func restoreOverflows[T float32 | float64](rounded, exact []T) {
	for i, value := range rounded {
		if !(math.Abs(float64(value)) <= math.MaxFloat64) {
			rounded[i] = exact[i]
		}
	}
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
