package parts

import (
	"cmp"
	"slices"

	"github.com/zeebo/xxh3"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	blockBytes   = wire.SavedBlockBytes
	checksumSize = 16
	maxRank      = 32
	// maxBlocks bounds a manifest, which is all of a save that the server holds in memory.
	maxBlocks = 1 << 19
)

type (
	// Manifest says where the values of a state lie.
	Manifest = storagev1.Manifest
	// Shard is a tensor or a block of one.
	Shard = storagev1.Shard
)

type checksum [checksumSize]byte

func checksumOf(data []byte) checksum { return xxh3.Hash128(data).Bytes() }

func checksumAt(checksums []byte, block int) checksum {
	return checksum(checksums[block*checksumSize:])
}

func blockCount(bytes int64) int { return int((bytes + blockBytes - 1) / blockBytes) }

// blockLength returns the size of one of the blocks into which so many bytes are cut.
func blockLength(bytes int64, block int) int64 { return min(blockBytes, bytes-int64(block)*blockBytes) }

// boxBytes checks a block of a tensor, which is all of it if nil, and returns its size.
func boxBytes(name string, dtype pb.DType, shape []uint64, box *pb.Box) (int64, error) {
	count, countable := tensor.Count(dtype, shape)
	switch {
	case tensor.Size(dtype) == 0:
		return 0, fault.Invalid("tensor %.600q has the unknown type %d", name, dtype)
	case len(shape) > maxRank:
		return 0, fault.Limit("tensor %.600q has %d dimensions, and the limit is %d", name, len(shape), maxRank)
	case !countable && tensor.IsPacked(dtype):
		return 0, fault.Invalid("tensor %.600q of shape %v does not fill a whole number of bytes", name, shape)
	case !countable:
		return 0, fault.Limit("tensor %.600q has the shape %v, which is past any limit on size", name, shape)
	case isWhole(box, shape):
		return count * int64(tensor.Size(dtype)), nil
	case tensor.IsPacked(dtype):
		return 0, fault.Invalid("tensor %.600q is %s, which is saved and read only whole", name, tensor.TypeName(dtype))
	}
	offsets, sizes := box.GetOffsets(), box.GetSizes()
	inside := len(offsets) == len(shape) && len(sizes) == len(shape)
	for d := 0; inside && d < len(shape); d++ {
		inside = offsets[d] <= shape[d] && sizes[d] <= shape[d]-offsets[d]
	}
	if !inside {
		return 0, fault.Invalid("tensor %.600q has the shape %v, so it has no block of sizes %v at %v",
			name, shape, sizes[:min(len(sizes), maxRank)], offsets[:min(len(offsets), maxRank)])
	}
	count, _ = tensor.Count(dtype, sizes)
	return count * int64(tensor.Size(dtype)), nil
}

func isWhole(box *pb.Box, shape []uint64) bool {
	return box == nil || slices.Equal(box.GetSizes(), shape) &&
		slices.Equal(box.GetOffsets(), make([]uint64, len(shape)))
}

func shardBytes(shard *Shard) (int64, error) {
	return boxBytes(shard.GetName(), shard.GetDtype(), shard.GetShape(), shard.GetBox())
}

// merge joins the manifests of several writers. It takes their shards over.
func merge(manifests []*Manifest) *Manifest {
	merged := &Manifest{}
	partIndex, order := map[string]uint32{}, map[string]int{}
	for _, manifest := range manifests {
		for _, shard := range manifest.GetShards() {
			for block, index := range shard.GetParts() {
				part := manifest.GetParts()[index]
				if _, known := partIndex[part.GetName()]; !known {
					partIndex[part.GetName()] = uint32(len(merged.Parts))
					merged.Parts = append(merged.Parts, part)
				}
				shard.Parts[block] = partIndex[part.GetName()]
			}
			if _, known := order[shard.GetName()]; !known {
				order[shard.GetName()] = len(order)
			}
			merged.Shards = append(merged.Shards, shard)
		}
	}
	if len(order) < len(merged.Shards) {
		slices.SortStableFunc(merged.Shards, func(a, b *Shard) int {
			return cmp.Or(
				cmp.Compare(order[a.GetName()], order[b.GetName()]),
				slices.Compare(a.GetBox().GetOffsets(), b.GetBox().GetOffsets()),
			)
		})
	}
	return merged
}

// checkBlocks refuses a shard whose blocks do not lie in the manifest's parts.
func checkBlocks(manifest *Manifest, shard *Shard, bytes int64) error {
	count := blockCount(bytes)
	sound := len(shard.GetChecksums()) == count*checksumSize && len(shard.GetParts()) == count &&
		len(shard.GetOffsets()) == count
	for block := 0; sound && block < count; block++ {
		index, offset := shard.GetParts()[block], shard.GetOffsets()[block]
		sound = int(index) < len(manifest.GetParts()) && offset < 1<<60 &&
			offset+uint64(blockLength(bytes, block)) <= manifest.GetParts()[index].GetBytes()
	}
	if !sound {
		return fault.Invalid("the manifest does not say where tensor %.600q lies", shard.GetName())
	}
	return nil
}

// checkCover refuses shards, in the order of their offsets, that do not cover their tensor exactly once.
func checkCover(shards []*Shard, sizes []int64) error {
	first := shards[0]
	name := first.GetName()
	whole, _ := boxBytes(name, first.GetDtype(), first.GetShape(), nil)
	var covered int64
	for i, shard := range shards {
		if shard.GetDtype() != first.GetDtype() || !slices.Equal(shard.GetShape(), first.GetShape()) {
			return fault.Invalid("tensor %.600q is given as %s of shape %v, and as %s of shape %v", name,
				tensor.TypeName(first.GetDtype()), first.GetShape(),
				tensor.TypeName(shard.GetDtype()), shard.GetShape())
		}
		if sizes[i] == 0 {
			continue
		}
		if len(shards) > 1 && overlapsAny(shard, shards[i+1:]) {
			return fault.Invalid("tensor %.600q, or a part of it, is given twice; "+
				"a tied or replicated weight is saved once", name)
		}
		covered += sizes[i]
	}
	if covered != whole {
		return fault.Invalid("the shards of tensor %.600q cover %d of its %d bytes; every process must contribute",
			name, covered, whole)
	}
	return nil
}

func overlapsAny(shard *Shard, later []*Shard) bool {
	own := boundsOf(shard.GetShape(), shard.GetBox())
	for _, other := range later {
		theirs := boundsOf(other.GetShape(), other.GetBox())
		if len(theirs) != len(own) {
			continue // It is refused for its shape.
		}
		if len(own) > 0 && theirs[0].start >= own[0].end {
			return false
		}
		if _, meet := own.intersect(theirs); meet {
			return true
		}
	}
	return false
}
