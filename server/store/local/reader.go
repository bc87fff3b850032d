package local

import (
	"errors"
	"fmt"
	"io"

	"github.com/zeebo/xxh3"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/vfs"
	"github.com/optstate/optstate/server/store"
)

// segmentReader reads the records of one segment in order. It is the store.Record that it has begun.
type segmentReader struct {
	*blockReader
	path  string
	seq   uint64
	chain uint64
	// skim leaves data frames unread, and so unchecked.
	skim bool

	header frameHeader
	label  [255]byte
	data   *[]byte
	ended  bool
}

func openSegmentReader(files vfs.FS, path string, window int) (*segmentReader, error) {
	blocks, err := openBlockReader(files, path, window)
	if err != nil {
		return nil, err
	}
	return &segmentReader{blockReader: blocks, path: path, data: bufpool.Get(0)}, nil
}

func (r *segmentReader) close() {
	bufpool.Put(r.data)
	r.blockReader.close()
}

// seek places the reader after the record that a seal names.
func (r *segmentReader) seek(after seal) {
	r.offset, r.seq, r.chain = after.end, after.last, after.chain
}

func (r *segmentReader) damage(offset int64, cause string) error {
	return &store.DamageError{File: r.path, Offset: offset, Cause: fmt.Sprintf("record %d %s", r.seq, cause)}
}

// begin moves to the next record.
func (r *segmentReader) begin() error {
	r.seq, r.ended = r.seq+1, false
	offset := r.offset
	label, err := r.frame()
	if err == nil && (r.header.kind() != beginFrame || !r.marks(label)) {
		return r.damage(offset, "does not begin here")
	}
	return err
}

func (r *segmentReader) marks(label []byte) bool {
	return len(label) == markLabelSize && le.Uint64(label) == r.seq
}

func (r *segmentReader) Seq() uint64  { return r.seq }
func (r *segmentReader) Note() []byte { return *r.data }

func (r *segmentReader) Next() (label, data []byte, err error) {
	if r.ended {
		return nil, nil, io.EOF
	}
	offset := r.offset
	label, err = r.frame()
	if err != nil || r.header.kind() == dataFrame {
		return label, *r.data, err
	}
	// The note has a checksum of its own, since skimming takes the chain on trust.
	if r.header.kind() != commitFrame || !r.marks(label) || le.Uint64(label[8:]) != xxh3.Hash(*r.data) {
		return nil, nil, r.damage(offset, "has no valid end")
	}
	r.offset, r.ended = blockCeil(r.offset), true
	return nil, nil, io.EOF
}

// finish reads to the end of the record.
func (r *segmentReader) finish() error {
	for !r.ended {
		if _, _, err := r.Next(); err != nil && !r.ended {
			return err
		}
	}
	return nil
}

func (r *segmentReader) frame() (label []byte, err error) {
	offset := r.offset
	if offset+frameHeaderSize > r.size {
		return nil, r.damage(offset, "is cut short")
	}
	if _, err := io.ReadFull(r, r.header[:]); err != nil {
		return nil, err
	}
	label = r.label[:r.header.labelSize()]
	end := r.offset + int64(len(label)+r.header.dataSize())
	if r.header.dataSize() > maxFrameData || end > r.size {
		return nil, r.damage(offset, "has a frame that runs past the end of the file")
	}
	if r.skim && r.header.kind() == dataFrame {
		r.offset, r.chain = end, r.header.chain()
		return nil, nil
	}
	if cap(*r.data) < r.header.dataSize() {
		bufpool.Put(r.data)
		r.data = bufpool.Get(r.header.dataSize())
	}
	*r.data = (*r.data)[:r.header.dataSize()]
	for _, part := range [][]byte{label, *r.data} {
		if _, err := io.ReadFull(r, part); err != nil {
			return nil, err
		}
	}
	if r.header != newFrameHeader(r.chain, r.header.kind(), label, *r.data) {
		return nil, r.damage(offset, "fails its checksum")
	}
	r.chain = r.header.chain()
	return label, nil
}

// segment is a log file. Its seal is where it truly ends, which may be past what the file's seals say.
type segment struct {
	seal
	path string
	size int64
	// nextSlot is the seal block that holds the older seal.
	nextSlot int64
	// damage is set if neither seal can be read.
	damage error
}

// surveySegment finds the end of a segment from its newer seal and any whole records after that.
func surveySegment(files vfs.FS, path string, first uint64) (*segment, store.Tail, error) {
	var tail store.Tail
	r, err := openSegmentReader(files, path, 4*blockSize)
	if err != nil {
		return nil, tail, err
	}
	defer r.close()
	s := &segment{path: path, size: r.size}
	sealed := false
	for slot := range int64(2) {
		block := make([]byte, blockSize)
		if _, err := io.ReadFull(r, block); err != nil && r.size >= firstRecord {
			return nil, tail, err
		}
		if found, ok := decodeSeal(block); ok && found.first == first && (!sealed || found.last > s.last) {
			s.seal, s.nextSlot, sealed = found, 1-slot, true
		}
	}
	if !sealed {
		s.damage = &store.DamageError{File: path, Offset: 0, Cause: "neither seal is valid"}
		s.first, s.last = first, first+uint64(r.size/blockSize)
		return s, store.Tail{Damage: s.damage}, nil
	}
	for r.seek(s.seal); ; {
		if err = r.begin(); err == nil {
			if err = r.finish(); err != nil {
				tail.Torn = err.Error()
			}
		}
		if _, bad := errors.AsType[*store.DamageError](err); bad {
			return s, tail, nil
		} else if err != nil {
			return nil, tail, err
		}
		s.last, s.end, s.chain, tail.Unsealed = r.seq, r.offset, r.chain, true
	}
}

// read visits the segment's records after one sequence number and up to another.
func (s *segment) read(files vfs.FS, after, through uint64, skim bool, visit func(*segmentReader) error) error {
	if s.damage != nil {
		return s.damage
	}
	window := largeBuffer
	if skim {
		window = 4 * blockSize
	}
	r, err := openSegmentReader(files, s.path, window)
	if err != nil {
		return err
	}
	defer r.close()
	r.seek(seal{last: s.first - 1, end: firstRecord, chain: s.salt})
	for r.seq < through {
		if err := r.begin(); err != nil {
			return err
		}
		r.skim = skim || r.seq <= after
		if r.seq > after {
			if err := visit(r); err != nil {
				return err
			}
		}
		if err := r.finish(); err != nil {
			return err
		}
	}
	return nil
}
