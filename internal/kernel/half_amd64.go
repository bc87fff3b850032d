//go:build !purego

package kernel

import (
	"slices"
	"unsafe"
)

// Float16 takes F16C, which came before AVX2 and is in every CPU that has that.

func widenVectors[T Float](dst []T, src []uint16, half Half) (done int) {
	done = fours(dst) &^ 7
	switch {
	case done == 0:
	case half == BFloat16:
		widenBFloat16(start(dst), &src[0], done)
	default:
		widenFloat16(start(dst), &src[0], done)
	}
	return done
}

func narrowVectors(dst []uint16, src []uint32, half Half) (largest uint32, done int) {
	var lanes [8]uint32
	done = len(src) &^ 7
	switch {
	case done == 0 || vectorBytes == 0:
		return 0, 0
	case half == BFloat16:
		narrowBFloat16(&dst[0], &src[0], done, &lanes)
	default:
		narrowFloat16(&dst[0], &src[0], done, &lanes)
	}
	return slices.Max(lanes[:]), done
}

//go:noescape
func widenFloat16(dst unsafe.Pointer, src *uint16, count int)

//go:noescape
func widenBFloat16(dst unsafe.Pointer, src *uint16, count int)

//go:noescape
func narrowFloat16(dst *uint16, src *uint32, count int, lanes *[8]uint32)

//go:noescape
func narrowBFloat16(dst *uint16, src *uint32, count int, lanes *[8]uint32)
