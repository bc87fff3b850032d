package wire

import (
	"slices"

	"github.com/zeebo/xxh3"
)

// SavedBlockBytes is how much of a saved tensor each of its checksums covers.
const SavedBlockBytes = 4 << 20

// SavedChecksums returns what SavedTensor.checksums holds for a tensor's bytes.
func SavedChecksums(data []byte) (checksums []byte) {
	for block := range slices.Chunk(data, SavedBlockBytes) {
		sum := xxh3.Hash128(block).Bytes()
		checksums = append(checksums, sum[:]...)
	}
	return checksums
}
