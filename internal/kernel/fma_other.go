//go:build !arm64 && !amd64.v3

package kernel

// fma returns a·b + c, rounded once.
func fma[T Float](a, b, c T) T { return portableFMA(a, b, c) }
