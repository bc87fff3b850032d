package kernel

// What a round does to every element of every contribution: check it, add it in, and divide the sum.

// AddWeighted adds weight × values to sums, rounding after each operation.
func AddWeighted[T Float](sums []float64, values []T, weight float64) {
	sums = sums[:len(values)]
	for i := addWeightedVectors(sums, values, weight); i < len(values); i++ {
		sums[i] += float64(weight * float64(values[i]))
	}
}

// AddFourWeighted is AddWeighted of each source in turn. All must be as long as sums.
func AddFourWeighted[T Float](sums []float64, sources *[4][]T, weights *[4]float64) {
	for i := range sources {
		sources[i] = sources[i][:len(sums)]
	}
	done := addFourWeightedVectors(sums, sources, weights)
	for i, values := range sources {
		AddWeighted(sums[done:], values[done:], weights[i])
	}
}

// Divide sets dst to sums ÷ divisor, rounded to float64 and then to T.
func Divide[T Float](dst []T, sums []float64, divisor float64) {
	sums = sums[:len(dst)]
	for i := divideVectors(dst, sums, divisor); i < len(dst); i++ {
		dst[i] = T(sums[i] / divisor)
	}
}

// Carries returns the OR of word&mask + addend over all words.
func Carries(words []uint64, mask, addend uint64) uint64 {
	all, done := carriesVectors(words, mask, addend)
	for _, word := range words[done:] {
		all |= word&mask + addend
	}
	return all
}

// SquareLanes is the number of partial sums in a sum of squares.
const SquareLanes = 16

// AddSquares adds the square of element i to lane i mod 16, in float64. The lanes have the same bits however an
// array is cut, if it is cut at multiples of 16.
func AddSquares[T Float](lanes *[SquareLanes]float64, values []T) {
	for i := addSquaresVectors(lanes, values); i < len(values); i++ {
		value := float64(values[i])
		lanes[i%SquareLanes] += float64(value * value)
	}
}
