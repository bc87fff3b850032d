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
