//go:build arm64 || amd64.v3

package kernel

// FMA returns a·b + c, rounded once. Here the compiler makes it one instruction,
// which is the only way to a float32 FMA in Go. The conversion keeps it from fusing
// a product that c came from instead.
func FMA[T Float](a, b, c T) T { return a*b + T(c) } //nolint:unconvert // see above

// The language allows that but does not promise it, and other bits would corrupt
// every replay.
func init() {
	if !fuses[float32](0x1p-20) || !fuses[float64](0x1p-40) {
		panic("kernel: this Go compiler does not fuse a*b + c; build with the standard one and its default flags")
	}
}

// fuses computes (1 + h)(1 − h) − 1, which is 0 if the product is rounded.
//
//go:noinline
func fuses[T Float](h T) bool { return FMA(1+h, 1-h, -1) != 0 }
