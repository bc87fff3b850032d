package parts

import (
	"encoding/binary"
	"encoding/hex"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
)

// Values are the tensors of one saved state. Their parts are pinned until the last Release.
type Values struct {
	// Manifest must not be changed.
	Manifest *Manifest
	Tensors  []Tensor
	// Bytes is the size of all tensors.
	Bytes int64

	shelf *Shelf
	packs []string
	// sizes holds the bytes of each shard.
	sizes   []int64
	byName  map[string]int
	refs    atomic.Int32
	extents func() *extents
	content func() string
	// reusableIfSound is shared by the writers that follow the state.
	reusableIfSound func() map[checksum]storedBlock
}

// Tensor is a whole tensor, which may have been saved in shards.
type Tensor struct {
	Name  string
	DType pb.DType
	Shape []uint64
	// firstShard and endShard are indexes into the manifest.
	firstShard, endShard int
}

// Open checks a manifest, and pins its parts.
func (s *Shelf) Open(manifest *Manifest) (*Values, error) {
	shards := manifest.GetShards()
	v := &Values{
		Manifest: manifest, shelf: s, sizes: make([]int64, len(shards)), byName: make(map[string]int, len(shards)),
	}
	blocks := 0
	for i, shard := range shards {
		bytes, err := shardBytes(shard)
		if err == nil {
			err = checkBlocks(manifest, shard, bytes)
		}
		if err != nil {
			return nil, err
		}
		v.sizes[i] = bytes
		v.Bytes += bytes
		blocks += max(1, blockCount(bytes))
		if i > 0 && shard.GetName() == shards[i-1].GetName() {
			v.Tensors[len(v.Tensors)-1].endShard++
			continue
		}
		if _, repeated := v.byName[shard.GetName()]; repeated {
			return nil, fault.Invalid("the manifest has tensor %.600q twice", shard.GetName())
		}
		v.byName[shard.GetName()] = len(v.Tensors)
		v.Tensors = append(v.Tensors, Tensor{shard.GetName(), shard.GetDtype(), shard.GetShape(), i, i + 1})
	}
	if blocks > maxBlocks {
		return nil, tooManyBlocks()
	}
	for _, t := range v.Tensors {
		if err := checkCover(shards[t.firstShard:t.endShard], v.sizes[t.firstShard:t.endShard]); err != nil {
			return nil, err
		}
	}
	for _, pack := range v.Packs() {
		v.packs = append(v.packs, pack.GetName())
	}
	v.extents, v.content = sync.OnceValue(v.findExtents), sync.OnceValue(v.hashContent)
	v.reusableIfSound = sync.OnceValue(func() map[checksum]storedBlock { return v.reusable(nil) })
	s.pin(v.packs)
	return v.Retain(), nil
}

func tooManyBlocks() error {
	return fault.Limit("the state has more than %d blocks, where a block is a tensor or shard, or 4 MiB of one",
		maxBlocks)
}

// Retain keeps the values readable until one more Release.
func (v *Values) Retain() *Values {
	v.refs.Add(1)
	return v
}

// Release may be called on nil.
func (v *Values) Release() {
	if v != nil && v.refs.Add(-1) == 0 {
		v.shelf.unpin(v.packs)
	}
}

// Keep says that the manifest may have been committed. Until then, new parts go with the last Release.
func (v *Values) Keep() { v.shelf.keep(v.packs) }

// Packs returns the packs that hold the values, with their sizes.
func (v *Values) Packs() []*storagev1.Pack {
	var packs []*storagev1.Pack
	seen := map[string]bool{}
	for _, part := range v.Manifest.GetParts() {
		if name := packOf(part.GetName()); !seen[name] {
			seen[name] = true
			packs = append(packs, &storagev1.Pack{Name: name, Bytes: part.GetPackBytes()})
		}
	}
	return packs
}

// Find returns the index of a tensor.
func (v *Values) Find(name string) (int, bool) {
	index, found := v.byName[name]
	return index, found
}

// Content returns a hash of the tensors and their values, wherever those lie.
func (v *Values) Content() string { return v.content() }

func (v *Values) hashContent() string {
	hash := xxh3.New()
	var line []byte
	for _, shard := range v.Manifest.GetShards() {
		line = binary.AppendUvarint(line[:0], uint64(len(shard.GetName())))
		line = append(line, shard.GetName()...)
		line = binary.AppendUvarint(line, uint64(shard.GetDtype()))
		for _, numbers := range [][]uint64{shard.GetShape(), shard.GetBox().GetOffsets(), shard.GetBox().GetSizes()} {
			line = binary.AppendUvarint(line, uint64(len(numbers)))
			for _, number := range numbers {
				line = binary.AppendUvarint(line, number)
			}
		}
		line = append(line, shard.GetChecksums()...)
		_, _ = hash.Write(line) // A hash cannot fail.
	}
	sum := hash.Sum128().Bytes()
	return hex.EncodeToString(sum[:])
}

// counterpart returns the stored shard that has the same name, type and place as another, or nil.
func (v *Values) counterpart(shard *Shard) *Shard {
	index, found := v.Find(shard.GetName())
	if !found {
		return nil
	}
	t := v.Tensors[index]
	if t.DType != shard.GetDtype() || !slices.Equal(t.Shape, shard.GetShape()) {
		return nil
	}
	for _, stored := range v.Manifest.GetShards()[t.firstShard:t.endShard] {
		if slices.Equal(stored.GetBox().GetOffsets(), shard.GetBox().GetOffsets()) &&
			slices.Equal(stored.GetBox().GetSizes(), shard.GetBox().GetSizes()) {
			return stored
		}
	}
	return nil
}

// BoxBytes checks a block of a tensor, which is all of it if nil, and returns its size.
func (v *Values) BoxBytes(index int, box *pb.Box) (int64, error) {
	t := v.Tensors[index]
	return boxBytes(t.Name, t.DType, t.Shape, box)
}

// Read fills dst with the bytes of a box that has passed BoxBytes, from an offset on.
func (v *Values) Read(index int, box *pb.Box, dst []byte, offset int64) error {
	t, shards := v.Tensors[index], v.Manifest.GetShards()
	reader := extentReader{values: v}
	defer reader.close()
	if t.endShard == t.firstShard+1 && shards[t.firstShard].GetBox() == nil && isWhole(box, t.Shape) {
		return reader.read(t.firstShard, dst, offset)
	}
	wanted, window := boundsOf(t.Shape, box), interval{offset, offset + int64(len(dst))}
	for i := t.firstShard; i < t.endShard; i++ {
		held := boundsOf(t.Shape, shards[i].GetBox())
		err := eachRow(held, wanted, int64(tensor.Size(t.DType)), window, func(from, to, length int64) error {
			return reader.read(i, dst[to-offset:][:length], from)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
