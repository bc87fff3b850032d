//go:build !amd64 || purego

package kernel

func runVectors[T Float](_ *Step, _, _ *Slots[T], _, _ []T) (sums Sums, done int) { return Sums{}, 0 }

func probeVectors[T Float](_, _, _ []T, _ T) (done int) { return 0 }

func addWeightedVectors[T Float]([]float64, []T, float64) (done int) { return 0 }

func addFourWeightedVectors[T Float]([]float64, *[4][]T, *[4]float64) (done int) { return 0 }

func divideVectors[T Float]([]T, []float64, float64) (done int) { return 0 }

func carriesVectors([]uint64, uint64, uint64) (all uint64, done int) { return 0, 0 }

func widenVectors[T Float]([]T, []uint16, Half) (done int) { return 0 }

func narrowVectors([]uint16, []uint32, Half) (largest uint32, done int) { return 0, 0 }

func streamLines(_, _ []byte) (done int) { return 0 }

func addSquaresVectors[T Float](*[SquareLanes]float64, []T) (done int) { return 0 }

func subtractBlock(difference, target, base *block) uint32 {
	return subtractLoop(difference, target, base)
}

func writeCodes(codes []byte, values *block, scale float32, bits int) {
	writeCodesLoop(codes, values, scale, bits)
}

func addCodes(dst, base *block, codes []byte, scale float32, bits int) {
	addCodesLoop(dst, base, codes, scale, bits)
}
