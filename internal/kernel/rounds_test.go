package kernel

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// One element at a time takes the plain loop, whatever the CPU has.
func TestRoundKernelsMatchTheirLoopsAtOddLengths(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for length := range 40 {
		sums, values := make([]float64, length+2), make([]float32, length+2)
		for i := range sums {
			sums[i], values[i] = random.NormFloat64(), float32(random.NormFloat64())
		}
		wantSums, wantValues := slices.Clone(sums), slices.Clone(values)
		for i := 1; i <= length; i++ {
			AddWeighted(wantSums[i:], wantValues[i:i+1], 0.3)
			Divide(wantValues[i:i+1], wantSums[i:], 0.7)
		}
		AddWeighted(sums[1:], values[1:length+1], 0.3)
		Divide(values[1:length+1], sums[1:], 0.7)
		require.Equal(t, wantSums, sums)
		require.Equal(t, wantValues, values)
	}
}

func TestFourSourcesAddUpAsOneAfterAnother(t *testing.T) {
	random, weights := rand.New(rand.NewPCG(3, 4)), [4]float64{0.3, 1e-9, 7, 0.11}
	for length := range 70 {
		sums := make([]float64, length+2)
		var sources [4][]float32
		for i := range sums {
			sums[i] = random.NormFloat64()
			for k := range sources {
				sources[k] = append(sources[k], float32(random.NormFloat64()))
			}
		}
		want := slices.Clone(sums)
		for k, values := range sources {
			for i, value := range values[:length] {
				want[i+1] += float64(weights[k] * float64(value))
			}
		}
		AddFourWeighted(sums[1:length+1], &sources, &weights)
		require.Equal(t, want, sums)
	}
}
