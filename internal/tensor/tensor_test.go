package tensor_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
)

// Between each two neighbouring half-precision numbers, a value just off the middle goes to the nearer, and the
// middle to the even one. Rounding through float32 would get the first wrong.
func TestNarrowRoundsOnceToNearestEven(t *testing.T) {
	for half, infinity := range map[pb.DType]uint16{tensor.Float16: 0x7c00, tensor.BFloat16: 0x7f80} {
		narrow := func(value float64) (uint16, bool) {
			var out [1]uint16
			finite := tensor.Narrow(tensor.Bytes(out[:]), half, tensor.Bytes([]float64{value}), tensor.Float64)
			return out[0], finite
		}
		widen := func(bits uint16) float64 { return tensor.Values(tensor.Bytes([]uint16{bits}), half)[0] }
		for low := range infinity {
			middle := widen(low) + (widen(min(low+1, infinity-1))-widen(min(low, infinity-2)))/2
			for value, want := range map[float64]uint16{
				widen(low): low, math.Nextafter(middle, 0): low, middle: (low + 1) &^ 1,
				math.Nextafter(middle, math.MaxFloat64): low + 1,
			} {
				if got, finite := narrow(-value); got != want|0x8000 || finite != (want < infinity) {
					t.Fatalf("%v: %v became %#x (finite: %v), not %#x", half, -value, got, finite, want|0x8000)
				}
			}
		}
		got, finite := narrow(math.Float64frombits(math.MaxUint64 >> 1))
		require.True(t, math.IsNaN(widen(got)) && !finite)
	}
}

func TestFirstNotFiniteFindsEveryPosition(t *testing.T) {
	for _, dtype := range []pb.DType{tensor.Float32, tensor.Float64} {
		for _, bad := range []float64{math.Inf(1), math.Inf(-1), math.NaN(), -math.MaxFloat32} {
			for at := range 27 {
				values, data := make([]float64, 27), make([]byte, 27*tensor.Size(dtype))
				values[at] = bad
				require.NoError(t, tensor.FromValues(data, dtype, values))
				if index, _ := tensor.FirstNotFinite(data, dtype); bad == -math.MaxFloat32 {
					require.Equal(t, -1, index)
				} else {
					require.Equal(t, at, index)
				}
			}
		}
	}
}
