package kernel

import (
	"math"
	"unsafe"
)

// portableFMA returns a·b + c, rounded once, on any CPU.
func portableFMA[T Float](a, b, c T) T {
	if unsafe.Sizeof(a) == 8 {
		return T(math.FMA(float64(a), float64(b), float64(c)))
	}
	// The product of two float32 values is exact in float64, but the sum is
	// rounded, and rounding it again goes wrong if it fell on the midpoint of two
	// float32 values. Every such midpoint ends in at least 28 zero bits.
	product := float64(float64(a) * float64(b))
	sum := product + float64(c)
	if math.Float64bits(sum)&(1<<28-1) == 0 {
		sum = roundToOdd(sum, product, float64(c))
	}
	return T(sum)
}

// roundToOdd takes the rounded sum of a and b, whose last bit is zero, and moves
// it one place towards the true sum unless it is exact.
func roundToOdd(sum, a, b float64) float64 {
	fromB := sum - a
	switch lost := (a - (sum - fromB)) + (b - fromB); {
	case lost > 0:
		return math.Nextafter(sum, math.Inf(1))
	case lost < 0:
		return math.Nextafter(sum, math.Inf(-1))
	}
	return sum
}
