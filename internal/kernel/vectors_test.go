package kernel_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/optimizer"
)

type Float = kernel.Float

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
		choices := []float64{
			0, 1, tiny * float64(rng.IntN(1<<24)), math.Ldexp(rng.Float64(), rng.IntN(120)-80), rng.Float64(),
		}
		values[i] = T(choices[min(rng.IntN(8), len(choices)-1)])
		if signed && rng.IntN(2) == 0 {
			values[i] = -values[i]
		}
	}
	return values
}

func randomUpdate(t *testing.T, rng *rand.Rand, rule optimizer.Rule) optimizer.Update {
	flip := func() bool { return rng.IntN(2) == 0 }
	for {
		var h optimizer.Hyperparameters
		for _, name := range rule.Uses() {
			var value any = rng.Float64()
			if _, isFlag := h.Get(name).(bool); isFlag {
				value = flip()
			} else if name != "eps" && rng.IntN(3) == 0 {
				value = 0.0
			}
			require.NoError(t, rule.Set(&h, name, value))
		}
		if rule.Validate(h) == nil {
			p := optimizer.Progress{
				Updates: rng.Uint64N(9), HasVelocity: flip(), HasSecondMoment: flip(), ProbeMomentum: rng.Float64(),
			}
			return rule.Plan(h, p).ForModelSize(int64(rng.IntN(2)) << 40)
		}
	}
}

// trial is one call of Apply or Exchange. Its arrays are the source's slots and the gradient, and then the
// destination's slots and the exchanged buffer.
type trial[T Float] struct {
	update             optimizer.Update
	inputs             [arrays][]T
	offsets            [2 * arrays]int
	inPlace, exchanges bool
}

const arrays = int(optimizer.SlotCount) + 1

// run returns the norms and every byte of every buffer.
func (c *trial[T]) run(t *testing.T, width int) (norms optimizer.SquaredNorms, buffers [][]byte) {
	guard := func(i int) []T {
		g := newGuarded(c.inputs[i%arrays], c.offsets[i])
		buffers = append(buffers, g.buffer)
		return g.values
	}
	var src, dst optimizer.Slots[T]
	for slot := range optimizer.SlotCount {
		*src.At(slot), *dst.At(slot) = guard(int(slot)), guard(arrays+int(slot))
	}
	gradient, exchanged := guard(arrays-1), guard(2*arrays-1)
	if c.inPlace {
		dst = src
	}
	var err error
	kernel.AtWidth(width, func() {
		if c.exchanges {
			clear(gradient)
			norms, err = optimizer.Exchange(c.update, dst, src, gradient, exchanged)
		} else {
			norms, err = optimizer.Apply(c.update, dst, src, gradient)
		}
	})
	require.NoError(t, err)
	return norms, buffers
}

func testRunMatchesLoop[T Float](t *testing.T) {
	for seed, rule := range optimizer.Rules() {
		rng := rand.New(rand.NewPCG(1, uint64(seed)))
		for i := range 300 {
			n := i % 71
			if i < 2 {
				n = kernel.SerialBytes/int(unsafe.Sizeof(T(0))) + 13
			}
			c := trial[T]{update: randomUpdate(t, rng, rule), inPlace: rng.IntN(2) == 0, exchanges: i%2 == 0}
			for slot := range optimizer.SlotCount {
				c.inputs[slot] = awkward[T](rng, n, !slot.HoldsSquares())
			}
			for j, square := range c.inputs[optimizer.SlotSecondMoment] { // A variance is never negative.
				c.inputs[optimizer.SlotMeanGradient][j] = T(math.Sqrt(float64(square)) * (rng.Float64() - 0.5))
			}
			c.inputs[arrays-1] = awkward[T](rng, n, true)
			for range rng.IntN(3) * rng.IntN(9) {
				c.offsets[rng.IntN(len(c.offsets))] = rng.IntN(64)
			}
			want, wantBytes := c.run(t, 0)
			for _, width := range kernel.Widths() {
				got, gotBytes := c.run(t, width)
				about := fmt.Sprintf("%s at width %d, trial %d", rule, width, i)
				require.True(t, slices.EqualFunc(wantBytes, gotBytes, bytes.Equal), about)
				require.InDelta(t, want.Gradient, got.Gradient, 1e-10*want.Gradient, about)
				require.InDelta(t, want.Velocity, got.Velocity, 1e-10*want.Velocity, about)
				require.InDelta(t, want.Displacement, got.Displacement, 1e-10*want.Displacement, about)
			}
		}
	}
}

func TestRunMatchesLoop(t *testing.T) {
	t.Run("float32", testRunMatchesLoop[float32])
	t.Run("float64", testRunMatchesLoop[float64])
}

func testProbeMatchesLoop[T Float](t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 0))
	for _, n := range []int{0, 1, 3, 4, 7, 8, 9, 31, 64, 1001, kernel.SerialBytes/4 + 5} {
		offset, beta := rng.IntN(64), rng.Float64()
		x, v := newGuarded(awkward[T](rng, n, true), rng.IntN(64)), newGuarded(awkward[T](rng, n, true), rng.IntN(64))
		want, got := newGuarded(x.values, offset), newGuarded(v.values, offset)
		for i := range want.values {
			want.values[i] = x.values[i] + T(T(beta)*v.values[i]) //nolint:unconvert // prevents fusing
		}
		kernel.Probe(got.values, x.values, v.values, beta)
		require.True(t, bytes.Equal(want.buffer, got.buffer), "length %d", n)
	}
}

func TestProbeMatchesLoop(t *testing.T) {
	for _, width := range kernel.Widths() {
		kernel.AtWidth(width, func() {
			t.Run("float32", testProbeMatchesLoop[float32])
			t.Run("float64", testProbeMatchesLoop[float64])
		})
	}
}

func TestCopyPastCacheIsCopy(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		src := newGuarded(awkward[float32](rng, rng.IntN(3000), true), rng.IntN(64))
		blank, offset := make([]float32, rng.IntN(3000)), rng.IntN(64)
		want, got := newGuarded(blank, offset), newGuarded(blank, offset)
		bytesOf := func(g guarded[float32]) []byte {
			return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(g.values))), 4*len(g.values))
		}
		require.Equal(t, copy(bytesOf(want), bytesOf(src)), kernel.CopyPastCache(bytesOf(got), bytesOf(src)))
		require.True(t, bytes.Equal(want.buffer, got.buffer))
	}
}
