package kernel

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

// One element at a time takes the plain loop, whatever the CPU has.
func TestEveryHalfWidensAsInThePlainLoop(t *testing.T) {
	src := make([]uint16, 1<<16+3)
	for i := range src {
		src[i] = uint16(i)
	}
	for _, half := range []Half{Float16, BFloat16} {
		got, want := make([]float32, len(src)+1), make([]float32, 1)
		Widen(got, src, half)
		for i := range src {
			if Widen(want, src[i:i+1], half); math.Float32bits(got[i]) != math.Float32bits(want[0]) {
				t.Fatalf("bfloat16 %v: %#x became %v, not %v", half, src[i], got[i], want[0])
			}
		}
		require.Zero(t, got[len(src)])
	}
}

// The values lie on, just below and just above every point at which either type's rounding turns.
func TestNarrowingMatchesThePlainLoopAtEveryTie(t *testing.T) {
	const length = 11 // A vector and a rest.
	for _, half := range []Half{Float16, BFloat16} {
		for upper := range uint32(1 << 20) {
			var src [length]uint32
			var got, want [length + 1]uint16
			for i := range uint32(3) {
				src[(upper+i)%length] = upper<<12 + i - 1
			}
			finite := true
			for i := range src {
				finite = Narrow(want[i:], src[i:i+1], half) && finite
			}
			if Narrow(got[:], src[:], half) != finite || got != want {
				t.Fatalf("bfloat16 %v: %#x became %#x, not %#x (finite: %v)", half, src, got, want, finite)
			}
		}
	}
}

func TestOneOverflowIsReportedAtAnyPosition(t *testing.T) {
	const length = 19 // Two vectors and a rest.
	for _, half := range []Half{Float16, BFloat16} {
		for at := range length {
			src := make([]uint32, length)
			src[at] = math.Float32bits(-math.MaxFloat32)
			require.False(t, Narrow(make([]uint16, length), src, half), "bfloat16 %v, element %d", half, at)
		}
	}
}
