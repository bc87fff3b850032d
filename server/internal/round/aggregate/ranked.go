package aggregate

import (
	"math"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// tableBytes bounds the values that are sorted at a time. widestRow keeps those of a few workers in the cache.
	tableBytes = 4 << 20
	widestRow  = 1024
)

// eachSorted cuts a range into blocks of elements, and visits each as a table with a row for every contribution and
// its columns in ascending order. toKeys turns a contribution's elements into integers that sort as they do.
func (m *Method) eachSorted(
	size int, dst []byte, read Source,
	toKeys func(i int, keys []int64, data []byte), visit func(dst []byte, rows [][]int64) error,
) error {
	rows := make([][]int64, len(m.weights))
	width := max(1, min(widestRow, tableBytes/8/len(rows)))
	memory := bufpool.Get(8 * width * len(rows))
	defer bufpool.Put(memory)
	for start := 0; start < len(dst); start += width * size {
		block := dst[start:min(start+width*size, len(dst))]
		for i := range rows {
			data, err := read(i, block, start)
			if err != nil {
				return err
			}
			rows[i] = tensor.View[int64](*memory)[i*width:][:len(block)/size]
			toKeys(i, rows[i], data)
		}
		sortColumns(rows)
		if err := visit(block, rows); err != nil {
			return err
		}
	}
	return nil
}

// sortColumns is Batcher's odd-even merge sort. Its comparisons do not depend on the values, so each is made for a
// whole row, with no branch to mispredict.
func sortColumns(rows [][]int64) {
	n := len(rows)
	for merged := 1; merged < n; merged *= 2 {
		for gap := merged; gap >= 1; gap /= 2 {
			for start := gap % merged; start+gap < n; start += 2 * gap {
				for i := start; i < start+gap && i+gap < n; i++ {
					if i/(2*merged) == (i+gap)/(2*merged) {
						order(rows[i], rows[i+gap])
					}
				}
			}
		}
	}
}

func order(low, high []int64) {
	high = high[:len(low)]
	for j, a := range low {
		b := high[j]
		low[j], high[j] = min(a, b), max(a, b)
	}
}

// flip turns the bits of a float64 into an integer that sorts as it does, and back.
func flip(bits int64) int64 { return bits ^ (bits >> 63 & math.MaxInt64) }

func valueOf(key int64) float64 { return math.Float64frombits(uint64(flip(key))) }

// meanOfMiddle is the median, or the trimmed mean. Where the values that remain agree, they pass unchanged.
func (m *Method) meanOfMiddle(t *state.Spec, dst []byte, read Source) error {
	toKeys := func(i int, keys []int64, data []byte) {
		values, scale := tensor.View[float64](tensor.Bytes(keys)), m.scales[i]
		if t.Buffer {
			scale = 1
		}
		tensor.ToValues(values, data, t.DType)
		for j, value := range values {
			keys[j] = flip(int64(math.Float64bits(scale * value)))
		}
	}
	var sums [widestRow]float64
	return m.eachSorted(int(t.ElementSize()), dst, read, toKeys, func(dst []byte, rows [][]int64) error {
		kept := rows[m.cut : len(rows)-m.cut]
		lowest, highest := kept[0], kept[len(kept)-1]
		means := sums[:len(lowest)]
		clear(means)
		for _, row := range kept {
			for j, key := range row {
				means[j] += valueOf(key)
			}
		}
		for j := range means {
			means[j] /= float64(len(kept))
			if lowest[j] == highest[j] {
				means[j] = valueOf(lowest[j])
			}
		}
		return tensor.FromValues(dst, t.DType, means)
	})
}

var integers = map[pb.DType]func(*Method, []byte, Source) error{
	tensor.Int8: highest[int8], tensor.Uint8: highest[uint8], tensor.Bool: highest[uint8],
	tensor.Int16: highest[int16], tensor.Uint16: highest[uint16],
	tensor.Int32: highest[int32], tensor.Uint32: highest[uint32],
	tensor.Int64: highest[int64], tensor.Uint64: highest[uint64],
}

type integer interface {
	int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

// highest is for counters and masks: the largest value that the method does not drop.
func highest[T integer](m *Method, dst []byte, read Source) error {
	if !m.ranked {
		return maximum[T](m, dst, read)
	}
	var sign int64
	if ^T(0) > 0 { // The largest unsigned values must not sort as negative ones.
		sign = math.MinInt64
	}
	toKeys := func(_ int, keys []int64, data []byte) {
		for j, value := range tensor.View[T](data) {
			keys[j] = int64(value) ^ sign
		}
	}
	size := len(dst) / len(tensor.View[T](dst))
	return m.eachSorted(size, dst, read, toKeys, func(dst []byte, rows [][]int64) error {
		result := tensor.View[T](dst)
		for j, key := range rows[len(rows)-1-m.cut] {
			result[j] = T(key ^ sign)
		}
		return nil
	})
}

func maximum[T integer](m *Method, dst []byte, read Source) error {
	spare := bufpool.Get(len(dst))
	defer bufpool.Put(spare)
	maxima := tensor.View[T](dst)
	for i := range m.weights {
		data, err := read(i, *spare, 0)
		if err != nil {
			return err
		}
		if i == 0 {
			copy(dst, data)
		}
		for j, value := range tensor.View[T](data) {
			maxima[j] = max(maxima[j], value)
		}
	}
	return nil
}
