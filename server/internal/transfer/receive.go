package transfer

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

const (
	objectPieceBytes = 4 << 20
	// These bound what a stream may announce, by what a store can have written.
	maxTextBytes     = 32 << 20
	maxLabelBytes    = 255
	maxObjectBytes   = 1 << 30
	maxSnapshotBytes = 1 << 50
	maxSeq           = 1 << 60
)

// Stream is a session that is being received. Its inventory has been read, and is well formed.
type Stream struct {
	*Inventory
	// Bytes is how much has been read.
	Bytes int64

	in   *bufio.Reader
	hash *xxh3.Hasher
}

func malformed(cause string) error {
	return fault.Invalid("the stream is not a whole copy of a session: %s", cause)
}

// Open reads the beginning of a stream.
func Open(r io.Reader) (*Stream, error) {
	s := &Stream{Inventory: &Inventory{}, in: bufio.NewReader(r), hash: xxh3.New()}
	start := make([]byte, len(magic))
	if _, err := io.ReadFull(s, start); err != nil {
		return nil, err
	} else if string(start) != magic {
		return nil, malformed("it begins otherwise, and may come from a newer optstate")
	}
	header, err := s.text(nil, maxTextBytes)
	if err != nil {
		return nil, err
	}
	if proto.Unmarshal(header, s.Inventory) != nil || !isWellFormed(s.Inventory) {
		return nil, malformed("its inventory makes no sense")
	}
	return s, nil
}

func isWellFormed(inventory *Inventory) bool {
	var previous *storagev1.CopiedSnapshot
	for _, s := range inventory.GetSnapshots() {
		inOrder := previous.GetSeq() < s.GetSeq() && previous.GetThrough() <= s.GetSeq() && s.GetSeq() <= s.GetThrough()
		if !inOrder || s.GetThrough() > maxSeq || s.GetBytes() > maxSnapshotBytes {
			return false
		}
		previous = s
	}
	return previous != nil && len(inventory.GetSummary()) <= store.MaxSummary &&
		!slices.ContainsFunc(inventory.GetObjects(), func(object *storagev1.CopiedObject) bool {
			return store.CheckObjectName(object.GetName()) != nil || object.GetBytes() > maxObjectBytes
		})
}

// IsWhole reports whether the stream leaves nothing to an earlier backup.
func (s *Stream) IsWhole() bool {
	return s.GetExtends() == 0 && !slices.ContainsFunc(s.GetSnapshots(), (*storagev1.CopiedSnapshot).GetHeld) &&
		!slices.ContainsFunc(s.GetObjects(), (*storagev1.CopiedObject).GetHeld)
}

// Plan returns what the stream makes of a session.
func (s *Stream) Plan() store.CopyPlan {
	plan := store.CopyPlan{Extends: s.GetExtends() > 0}
	for _, one := range s.GetSnapshots() {
		plan.Snapshots = append(plan.Snapshots,
			store.Snapshot{Seq: one.GetSeq(), Step: one.GetStep(), Through: one.GetThrough()})
	}
	for _, object := range s.GetObjects() {
		plan.Objects = append(plan.Objects, object.GetName())
	}
	return plan
}

// Read never returns io.EOF, since a stream says itself where it ends.
func (s *Stream) Read(p []byte) (int, error) {
	n, err := s.in.Read(p)
	_, _ = s.hash.Write(p[:n]) // It cannot fail.
	s.Bytes += int64(n)
	if errors.Is(err, io.EOF) {
		err = malformed("it is cut short")
	}
	return n, err
}

func (s *Stream) ReadByte() (byte, error) {
	var one [1]byte
	_, err := io.ReadFull(s, one[:])
	return one[0], err
}

// text reads into buffer if that is large enough.
func (s *Stream) text(buffer []byte, limit uint64) ([]byte, error) {
	length, err := binary.ReadUvarint(s)
	if err != nil {
		return nil, err
	} else if length > limit {
		return nil, malformed("a piece of it is too large")
	}
	buffer = slices.Grow(buffer[:0], int(length))[:length]
	_, err = io.ReadFull(s, buffer)
	return buffer, err
}

// CopyTo writes the rest of the stream to a copy, and checks it. The caller commits.
func (s *Stream) CopyTo(to store.Copy) error {
	for _, object := range s.GetObjects() {
		if err := s.copyObject(to.Objects(), object); err != nil {
			return err
		}
	}
	var frames frameBuffers
	for _, one := range s.GetSnapshots() {
		if err := s.copySnapshot(to, one); err != nil {
			return err
		}
		for seq := max(one.GetSeq(), s.GetExtends()) + 1; seq <= one.GetThrough(); seq++ {
			if err := s.copyRecord(to, seq, &frames); err != nil {
				return err
			}
		}
	}
	want := s.hash.Sum64()
	var end [8]byte
	if _, err := io.ReadFull(s, end[:]); err != nil {
		return err
	} else if binary.LittleEndian.Uint64(end[:]) != want {
		return malformed("it fails its checksum")
	}
	return nil
}

func (s *Stream) copyObject(to store.Objects, object *storagev1.CopiedObject) error {
	if object.GetHeld() {
		return nil
	}
	left := int64(object.GetBytes())
	writer, err := to.Create(object.GetName(), left)
	if err != nil {
		return err
	}
	buffer := bufpool.Get(objectPieceBytes)
	defer bufpool.Put(buffer)
	for ; left > 0 && err == nil; left -= objectPieceBytes {
		piece := (*buffer)[:min(objectPieceBytes, left)]
		_, err = io.ReadFull(s, piece)
		if err == nil {
			_, err = writer.Write(piece)
		}
	}
	if err != nil {
		writer.Abort()
		return err
	}
	return writer.Commit()
}

func (s *Stream) copySnapshot(to store.Copy, one *storagev1.CopiedSnapshot) error {
	if one.GetHeld() {
		return nil
	}
	return to.Snapshot(one.GetSeq(), one.GetStep(), func(w io.Writer) error {
		_, err := io.CopyN(w, s, int64(one.GetBytes()))
		return err
	})
}

type frameBuffers struct{ label, data []byte }

func (s *Stream) copyRecord(to store.Copy, seq uint64, frames *frameBuffers) error {
	record, err := to.Append(seq)
	if err != nil {
		return err
	}
	note, err := s.copyFrames(record, frames)
	if err != nil {
		record.Abort()
		return err
	}
	if seq == lastOf(s.Inventory) {
		return record.Commit(note, s.GetSummary())
	}
	return record.Commit(note, nil)
}

// copyFrames returns the record's note.
func (s *Stream) copyFrames(to store.RecordWriter, frames *frameBuffers) ([]byte, error) {
	for {
		more, err := s.ReadByte()
		if err != nil {
			return nil, err
		} else if more == 0 {
			return s.text(nil, maxTextBytes)
		}
		frames.label, err = s.text(frames.label, maxLabelBytes)
		if err == nil {
			frames.data, err = s.text(frames.data, maxTextBytes)
		}
		if err == nil {
			err = to.Write(frames.label, frames.data)
		}
		if err != nil {
			return nil, err
		}
	}
}
