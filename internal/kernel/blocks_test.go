package kernel_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
)

func roomFor(elements, bits int) []byte {
	return make([]byte, (elements+kernel.BlockElements-1)/kernel.BlockElements*kernel.BlockBytes(bits))
}

// The digests are of what testdata/blocks.py computes, alike in NumPy, PyTorch and JAX.
func TestBlockDigestsMatchOtherLibraries(t *testing.T) {
	values := make([]float32, 5000)
	for i := range values {
		values[i] = float32(math.Ldexp(float64(i*i%2039-1019), i/128*6-126))
	}
	for bits, want := range map[int]string{8: "cff8576ba139e471", 4: "52b83932f4f9408a"} {
		for _, width := range append(kernel.Widths(), 0) {
			blocks, decoded := roomFor(len(values), bits), make([]float32, len(values))
			kernel.AtWidth(width, func() {
				kernel.Quantize(blocks, values, bits)
				kernel.AddDequantized(decoded, values, blocks, bits)
			})
			require.Equal(t, want, fmt.Sprintf("%x", sha256.Sum256(append(blocks, tensor.Bytes(decoded)...)))[:16])
		}
	}
}

func TestBlockAssemblyMatchesLoops(t *testing.T) {
	rng := rand.New(rand.NewPCG(4, 0))
	for trial := range 400 {
		n, bits, offset := rng.IntN(400), 4<<(trial%2), rng.IntN(64)
		base, target := awkward[float32](rng, n, true), awkward[float32](rng, n, true)
		run := func(width int) (all []byte) {
			moved, decoded, blocks := newGuarded(base, offset), newGuarded(base, offset), roomFor(n, bits)
			var lanes [kernel.SquareLanes]float64
			kernel.AtWidth(width, func() {
				kernel.Follow(moved.values, moved.values, target, blocks, bits)
				kernel.Dequantize(decoded.values, blocks, bits)
				kernel.AddSquares(&lanes, target)
			})
			for i := range base {
				require.Equal(t, base[i]+decoded.values[i], moved.values[i])
			}
			return slices.Concat(moved.buffer, decoded.buffer, blocks, tensor.Bytes(lanes[:]))
		}
		require.True(t, bytes.Equal(run(0), run(kernel.Widths()[0])), "trial %d", trial)
	}
}

func TestFollowingDoesNotBuildUpError(t *testing.T) {
	const n, stride = 300, 0.01
	rng := rand.New(rand.NewPCG(5, 0))
	target, held := make([]float32, n), make([]float32, n)
	for range 2000 {
		for i := range target {
			target[i] += stride * rng.Float32()
		}
		kernel.Follow(held, held, target, nil, 4)
	}
	// Each difference is at most a stride and the last error, and rounding leaves a fourteenth of it.
	require.InDeltaSlice(t, target, held, stride/12)
}

func TestABlockThatIsNotFiniteDecodesAsNaN(t *testing.T) {
	for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
		for index := range kernel.BlockElements {
			values, blocks := make([]float32, 130), roomFor(130, 8)
			values[index] = float32(bad)
			kernel.Quantize(blocks, values, 8)
			kernel.Dequantize(values, blocks, 8)
			require.True(t, math.IsNaN(float64(values[index])))
			require.Zero(t, values[128])
		}
	}
}

func BenchmarkFollow(b *testing.B) {
	const n = 1 << 15
	rng := rand.New(rand.NewPCG(6, 0))
	dst, base, target := make([]float32, n), make([]float32, n), make([]float32, n)
	for i := range target {
		target[i] = rng.Float32()
	}
	for _, bits := range []int{8, 4} {
		b.Run(fmt.Sprint(bits), func(b *testing.B) {
			b.SetBytes(4 * n)
			for blocks := roomFor(n, bits); b.Loop(); {
				kernel.Follow(dst, base, target, blocks, bits)
			}
		})
	}
}
