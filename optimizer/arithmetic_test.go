package optimizer

import (
	"math"
	"math/big"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOneMinusPowerIsCorrectlyRounded(t *testing.T) {
	for _, beta := range []float64{0, 1e-300, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 1 - 1e-9} {
		power := new(big.Float).SetPrec(400).SetInt64(1)
		for n := uint64(1); n <= 3000; n++ {
			power.Mul(power, big.NewFloat(beta))
			want := 1.0
			if power.MantExp(nil) > -400 {
				want, _ = new(big.Float).Sub(big.NewFloat(1), power).Float64()
			}
			if got := oneMinusPower(beta, n); got != want {
				t.Fatalf("1 − %v^%d is %v, want %v", beta, n, got, want)
			}
		}
	}
	assert.InEpsilon(t, 1-1/math.E, oneMinusPower(1-0x1p-53, 1<<53), 1e-14)
	assert.InDelta(t, 1, oneMinusPower(0.999, math.MaxUint64), 0)
}
