//go:build !purego

package kernel

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// vectorBytes is the width of the assembly in use, or 0 for none.
var vectorBytes = widestVector()

func widestVector() int {
	switch {
	case !cpu.X86.HasAVX2 || !cpu.X86.HasFMA:
		return 0
	// VBMI2 is not used. It rules out the early CPUs on which AVX-512 lowers the clock.
	case cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL && cpu.X86.HasAVX512VBMI2:
		return 64
	}
	return 32
}

// runVectors updates the leading elements that fill whole vectors, and counts them.
func runVectors[T Float](step *Step, dst, src *Slots[T], gradient, exchanged []T) (sums Sums, done int) {
	if step.Streams && !canStream(dst, src) {
		cached := *step
		cached.Streams = false
		return runVectors(&cached, dst, src, gradient, exchanged)
	}
	size, done := wholeVectors(gradient)
	d, s, g, e := unsafe.Pointer(dst), unsafe.Pointer(src), start(gradient), start(exchanged)
	switch single := size == 4*done; {
	case done == 0:
	case single && vectorBytes == 64:
		stepFloat32x16(step, d, s, g, e, size, &sums)
	case single:
		stepFloat32x8(step, d, s, g, e, size, &sums)
	case vectorBytes == 64:
		stepFloat64x8(step, d, s, g, e, size, &sums)
	default:
		stepFloat64x4(step, d, s, g, e, size, &sums)
	}
	return sums, done
}

// canStream is false in place, where dst is in the cache already, and for a dst
// that lacks the alignment without which a streaming store faults.
func canStream[T Float](dst, src *Slots[T]) bool {
	var addresses uintptr
	for _, slot := range dst {
		addresses |= uintptr(start(slot))
	}
	return addresses&uintptr(vectorBytes-1) == 0 && start(dst[0]) != start(src[0])
}

func probeVectors[T Float](dst, x, v []T, beta T) (done int) {
	size, done := wholeVectors(dst)
	d, xs, vs := start(dst), start(x[:done]), start(v[:done])
	switch single := size == 4*done; {
	case done == 0:
	case single && vectorBytes == 64:
		probeFloat32x16(d, xs, vs, size, float64(beta))
	case single:
		probeFloat32x8(d, xs, vs, size, float64(beta))
	case vectorBytes == 64:
		probeFloat64x8(d, xs, vs, size, float64(beta))
	default:
		probeFloat64x4(d, xs, vs, size, float64(beta))
	}
	return done
}

func streamLines(dst, src []byte) (done int) {
	done = len(dst) &^ (cacheLine - 1)
	if done == 0 || vectorBytes == 0 {
		return 0
	}
	streamAVX2(unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0]), done)
	return done
}

// wholeVectors measures the part of s that the assembly can take.
func wholeVectors[T Float](s []T) (bytes, elements int) {
	width := int(unsafe.Sizeof(s[0]))
	bytes = len(s) * width &^ (vectorBytes - 1) // with no vectors, that clears every bit
	return bytes, bytes / width
}

func start[T Float](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

// The assembly takes sizes in bytes, which must be positive multiples of its
// width. A step's dst and src point at Slots, and its exchanged may be nil.

//go:noescape
func stepFloat32x8(step *Step, dst, src, gradient, exchanged unsafe.Pointer, size int, sums *Sums)

//go:noescape
func stepFloat32x16(step *Step, dst, src, gradient, exchanged unsafe.Pointer, size int, sums *Sums)

//go:noescape
func stepFloat64x4(step *Step, dst, src, gradient, exchanged unsafe.Pointer, size int, sums *Sums)

//go:noescape
func stepFloat64x8(step *Step, dst, src, gradient, exchanged unsafe.Pointer, size int, sums *Sums)

//go:noescape
func probeFloat32x8(dst, x, v unsafe.Pointer, size int, beta float64)

//go:noescape
func probeFloat32x16(dst, x, v unsafe.Pointer, size int, beta float64)

//go:noescape
func probeFloat64x4(dst, x, v unsafe.Pointer, size int, beta float64)

//go:noescape
func probeFloat64x8(dst, x, v unsafe.Pointer, size int, beta float64)

//go:noescape
func streamAVX2(dst, src unsafe.Pointer, count int)
