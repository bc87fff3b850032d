package parts

import (
	"errors"
	"maps"

	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

const (
	// A run of shared memory that is shorter than leastRun is copied, to be written with others.
	leastRun = 256 << 10
	// Runs grow from firstRun, which starts the disk early, to longestRun, at which it is fastest.
	firstRun   = 1 << 20
	longestRun = 16 << 20
)

// isDirect reports whether a store takes long runs as they lie. One that wants small objects copies them anyway.
func isDirect(objects store.Objects) bool { return objects.BestSize() >= 2*longestRun }

// Writer stores shards as a new pack. It must be closed.
type Writer struct {
	shelf *Shelf
	pack  packWriter
	// base is the state whose blocks need not be written again, or nil. stored is where those lie.
	base   *Values
	stored map[checksum]storedBlock

	manifest  *Manifest
	partIndex map[*storagev1.Part]uint32
	blocks    int
	closed    bool

	// buffer gathers bytes that are copied, and buffered is the complete blocks in it.
	buffer   []byte
	buffered []unplaced
	// run is a range of region that is to be written as it lies, and inRun is its blocks.
	region *shm.Region
	run    interval
	inRun  []unplaced
}

type storedBlock struct {
	part   *storagev1.Part
	offset uint64
}

// unplaced is a block that has no place in a part yet.
type unplaced struct {
	shard *Shard
	block int
	// bytes is where it lies in the buffer or the region.
	bytes interval
}

// Incoming is a shard whose values are being written.
type Incoming struct {
	// Bytes is its size, and Missing is how much of that has not come yet.
	Bytes, Missing int64

	shard *Shard
	// claimed holds the checksums that its sender gave, if any.
	claimed []byte
}

// Name returns the name of the shard's tensor.
func (in *Incoming) Name() string { return in.shard.GetName() }

// NewWriter begins a save by the session's owner. The base may be nil.
func (s *Shelf) NewWriter(base *Values) (*Writer, error) {
	return s.newWriter(packName(ownKind, s.Log().Last()), base)
}

func (s *Shelf) newWriter(pack string, base *Values) (*Writer, error) {
	objects, err := s.store()
	if err != nil {
		return nil, err
	}
	w := &Writer{shelf: s, manifest: &Manifest{}, partIndex: map[*storagev1.Part]uint32{}}
	w.pack.objects, w.pack.name = objects, pack
	s.mu.Lock()
	s.pins[pack]++
	w.pack.expected = s.lastWritten
	damaged := maps.Clone(s.damaged)
	s.mu.Unlock()
	if base != nil && base.shelf == s {
		w.base = base.Retain()
		if len(damaged) == 0 {
			w.stored = base.reusableIfSound()
		} else {
			w.stored = base.reusable(damaged)
		}
	}
	return w, nil
}

// reusable returns the blocks that the next save may refer to.
func (v *Values) reusable(damaged map[string]bool) map[checksum]storedBlock {
	sparse := v.sparsePacks()
	stored := make(map[checksum]storedBlock, len(v.sizes))
	for _, shard := range v.Manifest.GetShards() {
		for block, index := range shard.GetParts() {
			part := v.Manifest.GetParts()[index]
			if !damaged[part.GetName()] && !sparse[packOf(part.GetName())] {
				stored[checksumAt(shard.GetChecksums(), block)] = storedBlock{part, shard.GetOffsets()[block]}
			}
		}
	}
	return stored
}

// sparsePacks returns the packs to move out of, if the state keeps much more room than it uses. That happens when
// tensors stop changing at different saves, and each keeps a pack of otherwise dead bytes.
func (v *Values) sparsePacks() map[string]bool {
	const wasteRatio, slack = 3, 16 << 20
	packs := v.Packs()
	var held int64
	for _, pack := range packs {
		held += int64(pack.GetBytes())
	}
	if held <= wasteRatio*v.Bytes+slack {
		return nil
	}
	used := map[string]int64{}
	for i, shard := range v.Manifest.GetShards() {
		for block, index := range shard.GetParts() {
			used[packOf(v.Manifest.GetParts()[index].GetName())] += blockLength(v.sizes[i], block)
		}
	}
	sparse := map[string]bool{}
	for _, pack := range packs {
		sparse[pack.GetName()] = wasteRatio*used[pack.GetName()] < int64(pack.GetBytes())
	}
	return sparse
}

// Follows reports whether the writer's base has a content.
func (w *Writer) Follows(content string) bool { return w.base != nil && w.base.Content() == content }

// Declare adds a shard, of which only the name, type, shape and box are set. The checksums may be nil.
func (w *Writer) Declare(shard *Shard, checksums []byte) (*Incoming, error) {
	if err := fault.CheckTensorName(shard.GetName()); err != nil {
		return nil, err
	}
	bytes, err := shardBytes(shard)
	if err != nil {
		return nil, err
	}
	if bytes > maxBlocks*blockBytes {
		return nil, tooManyBlocks()
	}
	count := blockCount(bytes)
	w.blocks += max(1, count)
	if w.blocks > maxBlocks {
		return nil, tooManyBlocks()
	}
	if len(checksums) > 0 && len(checksums) != count*checksumSize {
		return nil, fault.Invalid("tensor %.600q has %d bytes of checksums, and needs %d or none",
			shard.GetName(), len(checksums), count*checksumSize)
	}
	if isWhole(shard.GetBox(), shard.GetShape()) {
		shard.Box = nil
	}
	shard.Checksums = make([]byte, count*checksumSize)
	shard.Parts, shard.Offsets = make([]uint32, count), make([]uint64, count)
	w.manifest.Shards = append(w.manifest.Shards, shard)
	return &Incoming{Bytes: bytes, Missing: bytes, shard: shard, claimed: checksums}, nil
}

// Reuse completes a shard if all its blocks are stored, going by its checksums or, if it is said to be unchanged,
// by those of its counterpart in the base.
func (w *Writer) Reuse(in *Incoming, unchanged bool) {
	checksums := in.claimed
	if unchanged && len(checksums) == 0 && w.base != nil {
		checksums = w.base.counterpart(in.shard).GetChecksums()
	}
	if len(checksums) == 0 {
		return
	}
	for block := range in.shard.GetParts() {
		stored, found := w.stored[checksumAt(checksums, block)]
		if !found {
			return
		}
		w.place(in.shard, block, stored)
	}
	copy(in.shard.Checksums, checksums)
	in.Missing = 0
}

func (w *Writer) place(shard *Shard, block int, at storedBlock) {
	index, known := w.partIndex[at.part]
	if !known {
		index = uint32(len(w.manifest.Parts))
		w.partIndex[at.part] = index
		w.manifest.Parts = append(w.manifest.Parts, at.part)
	}
	shard.Parts[block], shard.Offsets[block] = index, at.offset
}

// hash enters a block's checksum, and reports whether the block must be written.
func (w *Writer) hash(in *Incoming, block int, data []byte) (isNew bool, err error) {
	sum := checksumOf(data)
	if len(in.claimed) > 0 && sum != checksumAt(in.claimed, block) {
		return false, fault.Invalid("the values of tensor %.600q do not match the checksums that came with it; "+
			"leave a tensor alone while it is being saved", in.shard.GetName())
	}
	copy(in.shard.Checksums[block*checksumSize:], sum[:])
	stored, found := w.stored[sum]
	if found {
		w.place(in.shard, block, stored)
	}
	return !found, w.pack.err()
}

// Write copies a shard's next bytes, which are at most those that are missing. One shard must be complete before
// the bytes of another begin.
func (w *Writer) Write(in *Incoming, data []byte) error {
	for len(data) > 0 {
		done := in.Bytes - in.Missing
		block, filled := int(done/blockBytes), done%blockBytes
		length := blockLength(in.Bytes, block)
		if filled == 0 {
			if err := w.makeRoom(length); err != nil {
				return err
			}
		}
		start := int64(len(w.buffer)) - filled
		n := copy(w.buffer[len(w.buffer):start+length], data)
		w.buffer, data = w.buffer[:len(w.buffer)+n], data[n:]
		in.Missing -= int64(n)
		if filled+int64(n) < length {
			break
		}
		isNew, err := w.hash(in, block, w.buffer[start:])
		if err != nil {
			return err
		}
		if isNew {
			w.buffered = append(w.buffered, unplaced{in.shard, block, interval{start, start + length}})
		} else {
			w.buffer = w.buffer[:start]
		}
	}
	return nil
}

func (w *Writer) makeRoom(length int64) error {
	if int64(len(w.buffer))+length > blockBytes {
		w.flushBuffer()
	}
	if w.buffer != nil {
		return nil
	}
	buffer, err := takeBuffer()
	w.buffer = buffer[:0]
	return err
}

func (w *Writer) flushBuffer() {
	if len(w.buffered) == 0 {
		return
	}
	padded := w.buffer[:alignUp(int64(len(w.buffer)))]
	clear(padded[len(w.buffer):]) // The buffer has held other sessions' values.
	part, offset := w.pack.add(queued{data: padded, buffer: w.buffer})
	for _, b := range w.buffered {
		w.place(b.shard, b.block, storedBlock{part, uint64(offset + b.bytes.start)})
	}
	w.buffer, w.buffered = nil, w.buffered[:0]
}

// WriteShared takes all of a shard's bytes from shared memory, which must stay mapped and unchanged until Close.
func (w *Writer) WriteShared(in *Incoming, region *shm.Region, offset int64) error {
	w.region = region
	for block := 0; in.Missing > 0; block++ {
		bytes := interval{offset, offset + blockLength(in.Bytes, block)}
		offset = bytes.end
		data := region.Use(bytes.start, bytes.length())
		if !isDirect(w.pack.objects) {
			if err := w.Write(in, data); err != nil {
				return err
			}
			continue
		}
		in.Missing -= bytes.length()
		isNew, err := w.hash(in, block, data)
		if err == nil && isNew {
			err = w.extendRun(unplaced{in.shard, block, bytes})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *Writer) extendRun(b unplaced) error {
	if gap := b.bytes.start - w.run.end; gap < 0 || gap >= alignment {
		if err := w.flushRun(); err != nil {
			return err
		}
	}
	if len(w.inRun) == 0 {
		w.run.start = b.bytes.start
	}
	w.run.end = b.bytes.end
	w.inRun = append(w.inRun, b)
	if w.run.length() >= min(firstRun+2*w.pack.written, longestRun) {
		return w.flushRun()
	}
	return nil
}

func (w *Writer) flushRun() error {
	blocks := w.inRun
	w.inRun = w.inRun[:0]
	if len(blocks) > 0 && w.run.length() >= leastRun {
		start := alignDown(w.run.start)
		part, offset := w.pack.add(queued{data: w.region.Bytes[start:alignUp(w.run.end)]})
		for _, b := range blocks {
			w.place(b.shard, b.block, storedBlock{part, uint64(offset + b.bytes.start - start)})
		}
		return nil
	}
	for _, b := range blocks {
		if err := w.makeRoom(b.bytes.length()); err != nil {
			return err
		}
		start := int64(len(w.buffer))
		w.buffer = append(w.buffer, w.region.Bytes[b.bytes.start:b.bytes.end]...)
		w.buffered = append(w.buffered, unplaced{b.shard, b.block, interval{start, int64(len(w.buffer))}})
	}
	return nil
}

// Finish follows the last byte of every shard. It makes the parts durable, and returns where the shards lie.
func (w *Writer) Finish() (*Manifest, error) {
	if err := w.flushRun(); err != nil {
		return nil, err
	}
	w.flushBuffer()
	if err := w.pack.finish(); err != nil {
		return nil, w.shelf.explain("", err)
	}
	w.shelf.mu.Lock()
	defer w.shelf.mu.Unlock()
	w.shelf.lastWritten = w.pack.written
	w.enterDraft()
	return w.manifest, nil
}

// enterDraft needs the shelf's lock.
func (w *Writer) enterDraft() {
	if w.pack.parts == nil {
		return
	}
	for _, part := range w.pack.parts {
		w.shelf.drafts[w.pack.name] = append(w.shelf.drafts[w.pack.name], part.GetName())
	}
	w.pack.parts = nil
}

// Written returns the bytes in the new parts.
func (w *Writer) Written() int64 { return w.pack.written }

var errClosed = errors.New("the save was given up")

// Close removes the new parts, unless Values have been opened with them. It may be called again.
func (w *Writer) Close() {
	if w.closed {
		return
	}
	w.closed = true
	w.pack.fail(errClosed)
	_ = w.pack.finish() // That is the error just given, or one that Finish has returned.
	returnBuffer(w.buffer)
	w.shelf.mu.Lock()
	w.enterDraft()
	w.shelf.mu.Unlock()
	w.shelf.unpin([]string{w.pack.name})
	w.base.Release()
}
