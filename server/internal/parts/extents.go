package parts

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/optstate/optstate/server/store"
)

const (
	// maxGap is how many needless bytes cost less to read than a request of their own.
	maxGap = 64 << 10
	// A disk is kept busy by a few requests. A store of small objects takes longer to begin each.
	diskReadAhead = 3
	readAhead     = 7
)

// extent is neighbouring blocks of one part, which are read at once.
type extent struct {
	part   uint32
	bytes  interval
	blocks []blockID
}

type blockID struct{ shard, block int }

func inManifestOrder(a, b blockID) int {
	return cmp.Or(cmp.Compare(a.shard, b.shard), cmp.Compare(a.block, b.block))
}

// endsBefore reports whether whoever reads whole tensors in order is done with an extent on reaching another.
func (e *extent) endsBefore(next *extent, v *Values) bool {
	last := e.blocks[len(e.blocks)-1]
	return inManifestOrder(last, next.blocks[0]) < 0 && v.Manifest.GetShards()[last.shard].GetBox() == nil
}

// extents are those of one state, in the order of their first blocks in the manifest.
type extents struct {
	list []*extent
	// of holds, for each block of each shard, an index into the list.
	of [][]int32
	// ahead is how many are fetched beyond the one in use, once they are being read in order.
	ahead int
	// reached is one more than the highest extent of the current run of reads.
	reached atomic.Int32
}

func (v *Values) place(id blockID) (part uint32, bytes interval) {
	shard := v.Manifest.GetShards()[id.shard]
	start := int64(shard.GetOffsets()[id.block])
	return shard.GetParts()[id.block], interval{start, start + blockLength(v.sizes[id.shard], id.block)}
}

func (v *Values) findExtents() *extents {
	found := &extents{of: make([][]int32, len(v.sizes)), ahead: readAhead}
	if objects, _ := v.shelf.store(); isDirect(objects) {
		found.ahead = diskReadAhead
	}
	var blocks []blockID
	for shard, bytes := range v.sizes {
		found.of[shard] = make([]int32, blockCount(bytes))
		for block := range found.of[shard] {
			blocks = append(blocks, blockID{shard, block})
		}
	}
	slices.SortFunc(blocks, func(a, b blockID) int {
		aPart, aBytes := v.place(a)
		bPart, bBytes := v.place(b)
		return cmp.Or(cmp.Compare(aPart, bPart), cmp.Compare(aBytes.start, bBytes.start))
	})
	var last *extent
	for _, id := range blocks {
		part, bytes := v.place(id)
		if last == nil || part != last.part || bytes.start > last.bytes.end+maxGap ||
			bytes.end > last.bytes.start+blockBytes {
			last = &extent{part: part, bytes: bytes}
			found.list = append(found.list, last)
		}
		last.bytes.end = max(last.bytes.end, bytes.end)
		last.blocks = append(last.blocks, id)
	}
	for _, e := range found.list {
		slices.SortFunc(e.blocks, inManifestOrder)
	}
	slices.SortFunc(found.list, func(a, b *extent) int { return inManifestOrder(a.blocks[0], b.blocks[0]) })
	for index, e := range found.list {
		for _, id := range e.blocks {
			found.of[id.shard][id.block] = int32(index)
		}
	}
	return found
}

// fetched is the bytes of an extent, of which the blocks that are not in damage have been checked.
type fetched struct {
	// data begins at the offset start of the part.
	data   []byte
	start  int64
	damage map[blockID]error
}

// fetch reads an extent into a buffer that has room for it and for two alignments.
func (v *Values) fetch(e *extent, buffer []byte) (fetched, error) {
	part := v.Manifest.GetParts()[e.part]
	start, end := alignDown(e.bytes.start), min(alignUp(e.bytes.end), int64(part.GetBytes()))
	f := fetched{data: buffer[:end-start], start: start}
	objects, err := v.shelf.store()
	if err != nil {
		return f, err
	}
	reader, err := objects.Open(part.GetName())
	if err == nil {
		err = reader.ReadAt(f.data, start)
		reader.Close()
	}
	if err != nil {
		return f, v.shelf.explain(part.GetName(), err)
	}
	for _, id := range e.blocks {
		shard := v.Manifest.GetShards()[id.shard]
		_, bytes := v.place(id)
		if checksumOf(f.data[bytes.start-start:bytes.end-start]) == checksumAt(shard.GetChecksums(), id.block) {
			continue
		}
		if f.damage == nil {
			f.damage = map[blockID]error{}
		}
		f.damage[id] = v.shelf.explain(part.GetName(), &store.DamageError{
			File: objects.Locate(part.GetName()), Offset: bytes.start,
			Cause: fmt.Sprintf("tensor %.200q fails its checksum", shard.GetName()),
		})
	}
	return f, nil
}

// extentReader reads shards through the cache. It holds on to the extent that it used last.
type extentReader struct {
	values *Values
	held   *cached
}

func (r *extentReader) read(shard int, dst []byte, offset int64) error {
	for len(dst) > 0 {
		id := blockID{shard, int(offset / blockBytes)}
		if err := r.hold(r.values.extents().of[shard][id.block]); err != nil {
			return err
		}
		if err := r.held.damage[id]; err != nil {
			return err
		}
		_, bytes := r.values.place(id)
		n := copy(dst, r.held.data[bytes.start-r.held.start : bytes.end-r.held.start][offset%blockBytes:])
		dst, offset = dst[n:], offset+int64(n)
	}
	return nil
}

func (r *extentReader) hold(index int32) error {
	all := r.values.extents()
	if r.held != nil && r.held.extent == all.list[index] {
		return r.held.err
	}
	r.close()
	r.held = cache.acquire(r.values, all.list[index])
	// A read a little behind is of an extent that holds the tails of several tensors, and does not end the run.
	reached := all.reached.Load()
	if index >= reached || index < reached-2*readAhead {
		all.reached.Store(index + 1)
	}
	if index == reached {
		if index > 0 && all.list[index-1].endsBefore(all.list[index], r.values) {
			cache.pass(all.list[index-1])
		}
		for _, next := range all.list[index+1 : min(len(all.list), int(index)+1+all.ahead)] {
			cache.prefetch(r.values, next)
		}
	}
	<-r.held.ready
	return r.held.err
}

func (r *extentReader) close() {
	cache.release(r.held)
	r.held = nil
}

// Audit checks the parts of many states, and reads each block that they share only once.
type Audit struct {
	results map[location]*store.DamageError
}

type location struct {
	part   string
	offset int64
}

// Check returns the damage to a state's values.
func (a *Audit) Check(v *Values) ([]*store.DamageError, error) {
	if a.results == nil {
		a.results = map[location]*store.DamageError{}
	}
	buffer, err := takeBuffer()
	if err != nil {
		return nil, err
	}
	defer returnBuffer(buffer)
	locate := func(id blockID) location {
		part, bytes := v.place(id)
		return location{v.Manifest.GetParts()[part].GetName(), bytes.start}
	}
	isUnread := func(id blockID) bool {
		_, read := a.results[locate(id)]
		return !read
	}
	var found []*store.DamageError
	for _, e := range v.extents().list {
		if slices.ContainsFunc(e.blocks, isUnread) {
			f, fetchErr := v.fetch(e, buffer)
			for _, id := range e.blocks {
				err := cmp.Or(fetchErr, f.damage[id])
				damage, isDamage := errors.AsType[*store.DamageError](err)
				if err != nil && !isDamage {
					return nil, err
				}
				a.results[locate(id)] = damage
			}
		}
		for _, id := range e.blocks {
			damage := a.results[locate(id)]
			sameFile := func(d *store.DamageError) bool { return d.File == damage.File }
			if damage != nil && !slices.ContainsFunc(found, sameFile) {
				found = append(found, damage)
			}
		}
	}
	return found, nil
}
