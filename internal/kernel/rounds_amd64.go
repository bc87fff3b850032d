//go:build !purego

package kernel

import "unsafe"

// fours returns how many leading elements the assembly takes, which is none unless they are float32.
func fours[T Float](values []T) int {
	if vectorBytes == 0 || unsafe.Sizeof(values[0]) != 4 {
		return 0
	}
	return len(values) &^ 3
}

func addWeightedVectors[T Float](sums []float64, values []T, weight float64) (done int) {
	done = fours(values)
	if done > 0 {
		addWeightedFloat32(start(sums), start(values), done, weight)
	}
	return done
}

func addFourWeightedVectors[T Float](sums []float64, sources *[4][]T, weights *[4]float64) (done int) {
	done = fours(sources[0]) &^ 15
	if done > 0 {
		starts := [4]unsafe.Pointer{start(sources[0]), start(sources[1]), start(sources[2]), start(sources[3])}
		addFourWeightedFloat32(start(sums), &starts, done, weights)
	}
	return done
}

func divideVectors[T Float](dst []T, sums []float64, divisor float64) (done int) {
	done = fours(dst)
	if done > 0 {
		divideFloat32(start(sums), start(dst), done, divisor)
	}
	return done
}

func carriesVectors(words []uint64, mask, addend uint64) (all uint64, done int) {
	if vectorBytes == 0 || len(words) < 4 {
		return 0, 0
	}
	var lanes [4]uint64
	carriesAVX2(unsafe.Pointer(&words[0]), len(words)&^3, mask, addend, unsafe.Pointer(&lanes))
	return lanes[0] | lanes[1] | lanes[2] | lanes[3], len(words) &^ 3
}

//go:noescape
func addWeightedFloat32(sums, values unsafe.Pointer, count int, scalar float64)

//go:noescape
func addFourWeightedFloat32(sums unsafe.Pointer, sources *[4]unsafe.Pointer, count int, weights *[4]float64)

//go:noescape
func divideFloat32(sums, values unsafe.Pointer, count int, scalar float64)

//go:noescape
func carriesAVX2(words unsafe.Pointer, count int, mask, addend uint64, lanes unsafe.Pointer)

func addSquaresVectors[T Float](lanes *[SquareLanes]float64, values []T) (done int) {
	done = len(values) &^ (SquareLanes - 1)
	if done == 0 || vectorBytes == 0 || unsafe.Sizeof(values[0]) != 4 {
		return 0
	}
	addSquaresFloat32(unsafe.Pointer(lanes), start(values), done)
	return done
}

//go:noescape
func addSquaresFloat32(lanes, values unsafe.Pointer, count int)
