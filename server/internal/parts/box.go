package parts

import (
	"sort"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

type interval struct{ start, end int64 }

func (i interval) length() int64 { return i.end - i.start }

// bounds is a block of a tensor: an interval of each dimension.
type bounds []interval

// boundsOf takes a box that has been checked, or nil for the whole tensor.
func boundsOf(shape []uint64, box *pb.Box) bounds {
	b := make(bounds, len(shape))
	for d, extent := range shape {
		b[d].end = int64(extent)
		if box != nil {
			start := int64(box.GetOffsets()[d])
			b[d] = interval{start, start + int64(box.GetSizes()[d])}
		}
	}
	return b
}

func (b bounds) intersect(other bounds) (common bounds, meet bool) {
	common = make(bounds, len(b))
	for d := range b {
		common[d] = interval{max(b[d].start, other[d].start), min(b[d].end, other[d].end)}
		if common[d].length() <= 0 {
			return nil, false
		}
	}
	return common, true
}

// eachRow visits the contiguous runs of bytes that a shard holds of a window of a box's bytes. It gives each run's
// offsets in the shard and in the box, which both ascend.
func eachRow(shard, box bounds, elementSize int64, window interval, visit func(from, to, length int64) error) error {
	common, meet := shard.intersect(box)
	if !meet {
		return nil
	}
	// A row spans the last dimensions that are whole in both, and the one before them.
	outer, rowBytes := len(common), elementSize
	for outer > 0 {
		outer--
		rowBytes *= common[outer].length()
		if common[outer] != shard[outer] || common[outer] != box[outer] {
			break
		}
	}
	rows := int64(1)
	for _, dimension := range common[:outer] {
		rows *= dimension.length()
	}
	offset := func(within bounds, row int64) (offset int64) {
		stride := elementSize
		for d := len(common) - 1; d >= 0; d-- {
			index := common[d].start
			if d < outer {
				index += row % common[d].length()
				row /= common[d].length()
			}
			offset += (index - within[d].start) * stride
			stride *= within[d].length()
		}
		return offset
	}
	first := sort.Search(int(rows), func(row int) bool { return offset(box, int64(row))+rowBytes > window.start })
	for row := int64(first); row < rows; row++ {
		to := offset(box, row)
		start, end := max(to, window.start), min(to+rowBytes, window.end)
		if start >= end {
			break
		}
		if err := visit(offset(shard, row)+start-to, start, end-start); err != nil {
			return err
		}
	}
	return nil
}
