//go:build !arm64 && !amd64.v3

package kernel

// FMA returns a·b + c, rounded once.
func FMA[T Float](a, b, c T) T { return portableFMA(a, b, c) }
