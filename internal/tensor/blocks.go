package tensor

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
)

// The block encodings of float32, which are not element types. Package kernel encodes and decodes them.
const (
	BlockInt8 = pb.DType_D_TYPE_BLOCK_INT8
	BlockInt4 = pb.DType_D_TYPE_BLOCK_INT4

	// BlockElements is the number of elements that share a scale.
	BlockElements = kernel.BlockElements
)

// BlockBits returns the width of a block encoding's codes, or 0 for any other type.
func BlockBits(encoding pb.DType) int {
	switch encoding {
	case BlockInt8:
		return 8
	case BlockInt4:
		return 4
	default:
		return 0
	}
}

// BlockBytes returns the size of count elements in a block encoding.
func BlockBytes(encoding pb.DType, count int64) int64 {
	return (count + BlockElements - 1) / BlockElements * int64(kernel.BlockBytes(BlockBits(encoding)))
}
