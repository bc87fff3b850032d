package kernel

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

const guardBytes = 64

// guarded is a slice at a chosen byte offset from a vector boundary, inside a
// buffer whose other bytes nothing may touch.
type guarded[T Float] struct {
	values []T
	buffer []byte
}

func newGuarded[T Float](values []T, offset int) guarded[T] {
	size := len(values) * int(unsafe.Sizeof(T(0)))
	buffer := bytes.Repeat([]byte{0xA5}, size+4*guardBytes)
	buffer = buffer[-uintptr(unsafe.Pointer(&buffer[0]))%guardBytes:][:size+3*guardBytes]
	g := guarded[T]{unsafe.Slice((*T)(unsafe.Pointer(&buffer[guardBytes+offset])), len(values)), buffer}
	copy(g.values, values)
	return g
}

// awkward returns values of many sizes, with zeros of both signs, subnormals, and
// enough ones that a second moment sometimes equals a squared gradient.
func awkward[T Float](rng *rand.Rand, n int, signed bool) []T {
	tiny := math.SmallestNonzeroFloat64
	if unsafe.Sizeof(T(0)) == 4 {
		tiny = math.SmallestNonzeroFloat32
	}
	values := make([]T, n)
	for i := range values {
		choices := []float64{0, 1, tiny * float64(rng.IntN(1<<24)), math.Ldexp(rng.Float64(), rng.IntN(120)-80), rng.Float64()}
		values[i] = T(choices[min(rng.IntN(8), len(choices)-1)])
		if signed && rng.IntN(2) == 0 {
			values[i] = -values[i]
		}
	}
	return values
}

func randomStep(rng *rand.Rand, kind Kind) *Step {
	flip := func() bool { return rng.IntN(2) == 0 }
	return &Step{
		Kind: kind, Rate: rng.Float64(), Sign: float64(1 - 2*rng.IntN(2)), WeightDecay: rng.Float64(), Shrink: rng.Float64(),
		Beta1: rng.Float64(), Gain1: rng.Float64(), Beta2: rng.Float64(), Gain2: rng.Float64(),
		RootScale: 1 + rng.Float64(), Eps: 1e-3 * rng.Float64(), Initial: rng.Float64(), ProbeBeta: rng.Float64(),
		Velocity: kind != Adagrad && (kind != SGD || flip()), SecondMoment: kind >= Adam, MaxSecondMoment: kind == Adam && flip(),
		Decays: flip(), Seeds: flip(), LookAhead: flip(), Probes: flip(), Streams: flip(),
	}
}

type runner[T Float] func(step *Step, dst, src *Slots[T], gradient, shared []T) Sums

// runGuarded returns the sums and every byte of every buffer after a run.
func runGuarded[T Float](run runner[T], step *Step, inputs [5][]T, offsets [10]int, inPlace, shares bool) (Sums, [][]byte) {
	var arrays [10][]T
	var buffers [][]byte
	for i := range arrays {
		g := newGuarded(inputs[i%5], offsets[i])
		arrays[i], buffers = g.values, append(buffers, g.buffer)
	}
	src, dst := Slots[T]{arrays[0], arrays[1], arrays[2], arrays[3]}, Slots[T]{arrays[5], arrays[6], arrays[7], arrays[8]}
	if inPlace {
		dst = src
	}
	if !shares {
		return run(step, &dst, &src, arrays[4], nil), buffers
	}
	clear(arrays[4])
	return run(step, &dst, &src, arrays[4], arrays[9]), buffers
}

func testRunMatchesLoop[T Float](t *testing.T) {
	for kind := Momentum; kind <= Adagrad; kind++ {
		rng := rand.New(rand.NewPCG(1, uint64(kind)))
		for trial := range 400 {
			n := trial % 71
			if trial < 2 {
				n = serialBytes/int(unsafe.Sizeof(T(0))) + 13
			}
			step, inPlace, shares := randomStep(rng, kind), rng.IntN(2) == 0, trial%2 == 0
			inputs := [5][]T{
				awkward[T](rng, n, true), awkward[T](rng, n, true),
				awkward[T](rng, n, false), awkward[T](rng, n, false), awkward[T](rng, n, true),
			}
			var offsets [10]int
			for range rng.IntN(3) * rng.IntN(9) {
				offsets[rng.IntN(10)] = rng.IntN(64)
			}
			want, wantBytes := runGuarded(runLoop[T], step, inputs, offsets, inPlace, shares)
			got, gotBytes := runGuarded(Run[T], step, inputs, offsets, inPlace, shares)

			about := fmt.Sprintf("length %d, offsets %v, in place %v, shared %v, %+v", n, offsets, inPlace, shares, *step)
			require.True(t, slices.EqualFunc(wantBytes, gotBytes, bytes.Equal), about)
			require.InDelta(t, want.Gradient, got.Gradient, 1e-10*want.Gradient, about)
			require.InDelta(t, want.Velocity, got.Velocity, 1e-10*want.Velocity, about)
			require.InDelta(t, want.Displacement, got.Displacement, 1e-10*want.Displacement, about)
			require.Zero(t, got.Check, about)
		}
	}
}

func TestRunMatchesLoop(t *testing.T) {
	t.Run("float32", testRunMatchesLoop[float32])
	t.Run("float64", testRunMatchesLoop[float64])
}

func testProbeMatchesLoop[T Float](t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 0))
	for _, n := range []int{0, 1, 3, 4, 7, 8, 9, 31, 64, 1001, serialBytes/4 + 5} {
		offset, beta := rng.IntN(64), rng.Float64()
		x, v := newGuarded(awkward[T](rng, n, true), rng.IntN(64)), newGuarded(awkward[T](rng, n, true), rng.IntN(64))
		want, got := newGuarded(x.values, offset), newGuarded(v.values, offset)
		for i := range want.values {
			want.values[i] = x.values[i] + T(T(beta)*v.values[i]) //nolint:unconvert // prevents fusing
		}
		Probe(got.values, x.values, v.values, beta)
		require.True(t, bytes.Equal(want.buffer, got.buffer), "length %d", n)
	}
}

func TestProbeMatchesLoop(t *testing.T) {
	t.Run("float32", testProbeMatchesLoop[float32])
	t.Run("float64", testProbeMatchesLoop[float64])
}

func TestBulkCopiesAreCopy(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for i := range 600 {
		bulkCopy := [...]func(dst, src []byte) int{Copy, CopyPastCache}[i%2]
		src := newGuarded(awkward[float32](rng, rng.IntN(3000), true), rng.IntN(64))
		blank, offset := make([]float32, rng.IntN(3000)), rng.IntN(64)
		want, got := newGuarded(blank, offset), newGuarded(blank, offset)
		bytesOf := func(g guarded[float32]) []byte {
			return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(g.values))), 4*len(g.values))
		}
		require.Equal(t, copy(bytesOf(want), bytesOf(src)), bulkCopy(bytesOf(got), bytesOf(src)))
		require.True(t, bytes.Equal(want.buffer, got.buffer))
	}
}
