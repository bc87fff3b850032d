package kernel

import (
	"math"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func exactFMA(a, b, c float32) float32 {
	wide := func(x float32) *big.Float { return new(big.Float).SetPrec(1000).SetFloat64(float64(x)) }
	product := wide(0).Mul(wide(a), wide(b))
	rounded, _ := product.Add(product, wide(c)).Float32()
	return rounded
}

// Products within a hair of half of c's last place are where rounding twice fails.
func TestFMARoundsOnce(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 0))
	doubleRoundingFailures := 0
	for range 20_000 {
		exponent := rng.IntN(200) - 149
		c := float32(math.Ldexp(float64(rng.IntN(1<<24)), exponent)) * float32(1-2*rng.IntN(2))
		hair := float64(rng.IntN(64)) * 0x1p-23
		a := float32(math.Ldexp(1+hair, (exponent-1)/2))
		b := float32(math.Ldexp(1-hair, exponent-1-(exponent-1)/2)) * float32(1-2*rng.IntN(2))

		want := exactFMA(a, b, c)
		require.Equal(t, math.Float32bits(want), math.Float32bits(FMA(a, b, c)), "%x * %x + %x", a, b, c)
		require.Equal(t, math.Float32bits(want), math.Float32bits(portableFMA(a, b, c)), "%x * %x + %x", a, b, c)
		if float32(math.FMA(float64(a), float64(b), float64(c))) != want {
			doubleRoundingFailures++
		}
	}
	require.Greater(t, doubleRoundingFailures, 1000, "the inputs must be hard ones")
}
