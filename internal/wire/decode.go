package wire

import (
	"errors"
	"fmt"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
)

// Count checks that a chunk's form suits a tensor of the given type, and returns its number of elements.
func Count(chunk *pb.Chunk, dtype pb.DType) (int64, error) {
	if chunk.GetShared() != nil {
		return 0, errors.New("a chunk is in shared memory, but its message lends none")
	}
	if len(chunk.GetValues()) > 0 {
		if len(chunk.GetData()) > 0 {
			return 0, errors.New("a chunk has both data and values; send one")
		}
		return int64(len(chunk.GetValues())), nil
	}
	if !IsPlain(chunk, dtype) {
		if !tensor.IsHalf(chunk.GetEncoding()) || dtype != tensor.Float32 && dtype != tensor.Float64 {
			return 0, fmt.Errorf("%s data cannot stand for %s", tensor.TypeName(chunk.GetEncoding()),
				tensor.TypeName(dtype))
		}
		dtype = chunk.GetEncoding()
	}
	if len(chunk.GetData())%tensor.Size(dtype) != 0 {
		return 0, fmt.Errorf("%d bytes are not a whole number of %s elements", len(chunk.GetData()),
			tensor.TypeName(dtype))
	}
	return int64(len(chunk.GetData()) / tensor.Size(dtype)), nil
}

// IsPlain reports whether a chunk's Data already holds its elements in the given type.
func IsPlain(chunk *pb.Chunk, dtype pb.DType) bool {
	encoding := chunk.GetEncoding()
	return len(chunk.GetValues()) == 0 && (encoding == pb.DType_D_TYPE_UNSPECIFIED || encoding == dtype)
}

// Decode writes the elements of a chunk that has passed Count to dst, in the given type.
func Decode(dst []byte, dtype pb.DType, chunk *pb.Chunk) error {
	switch {
	case IsPlain(chunk, dtype):
		copy(dst, chunk.GetData())
	case len(chunk.GetValues()) > 0:
		return tensor.FromValues(dst, dtype, chunk.GetValues())
	default:
		tensor.Widen(dst, dtype, chunk.GetData(), chunk.GetEncoding())
	}
	return nil
}
