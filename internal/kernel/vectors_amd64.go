//go:build !purego

package kernel

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const vectorBytes = 32

var hasVectors = cpu.X86.HasAVX2 && cpu.X86.HasFMA

// The assembly takes sizes in bytes, which must be positive multiples of
// vectorBytes. In stepFloat32 and stepFloat64, dst and src point at Slots.

//go:noescape
func stepFloat32(step *Step, dst, src, gradient unsafe.Pointer, size int, sums *Sums)

//go:noescape
func stepFloat64(step *Step, dst, src, gradient unsafe.Pointer, size int, sums *Sums)

//go:noescape
func probeFloat32(dst, x, v unsafe.Pointer, size int, beta float64)

//go:noescape
func probeFloat64(dst, x, v unsafe.Pointer, size int, beta float64)

// runVectors updates the leading elements that fill whole vectors, and counts them.
func runVectors[T Float](step *Step, dst, src *Slots[T], gradient []T) (sums Sums, done int) {
	size, done := wholeVectors(gradient)
	if step.Streams && !canStream(dst, src) {
		cached := *step
		cached.Streams = false
		return runVectors(&cached, dst, src, gradient)
	}
	switch {
	case done == 0:
	case size == 4*done:
		stepFloat32(step, unsafe.Pointer(dst), unsafe.Pointer(src), start(gradient), size, &sums)
	default:
		stepFloat64(step, unsafe.Pointer(dst), unsafe.Pointer(src), start(gradient), size, &sums)
	}
	return sums, done
}

// canStream is false in place, where dst is in the cache already, and for a dst
// that lacks the alignment without which a streaming store faults.
func canStream[T Float](dst, src *Slots[T]) bool {
	addresses := uintptr(start(dst.Parameters)) | uintptr(start(dst.Velocity)) |
		uintptr(start(dst.SecondMoment)) | uintptr(start(dst.MaxSecondMoment))
	return addresses%vectorBytes == 0 && start(dst.Parameters) != start(src.Parameters)
}

func probeVectors[T Float](dst, x, v []T, beta T) (done int) {
	size, done := wholeVectors(dst)
	switch {
	case done == 0:
	case size == 4*done:
		probeFloat32(start(dst), start(x[:done]), start(v[:done]), size, float64(beta))
	default:
		probeFloat64(start(dst), start(x[:done]), start(v[:done]), size, float64(beta))
	}
	return done
}

// wholeVectors measures the part of s that the assembly can take.
func wholeVectors[T Float](s []T) (bytes, elements int) {
	if !hasVectors {
		return 0, 0
	}
	width := int(unsafe.Sizeof(s[0]))
	bytes = len(s) * width &^ (vectorBytes - 1)
	return bytes, bytes / width
}

func start[T Float](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }
