package transfer

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

// PieceBytes is the size of the writes to a stream.
const PieceBytes = 256 << 10

// Source is a session from which nothing is removed while it is being sent.
type Source struct {
	Name string
	Log  store.Log
	// Last is the entry at which the copy ends, and Summary what a listing shows of the session there.
	Last    uint64
	Summary []byte
	// Needs, if set, says which objects to send.
	Needs func(object string) bool
	// Check, if set, is given those that the receiver lacks. A store checks only its snapshots and records.
	Check func(objects []string) error
}

// Send writes the stream of a session, without what an Offer, which may be empty, says that the receiver has.
func Send(w io.Writer, from Source, offer []byte) error {
	inventory, err := from.plan(offer)
	if err != nil {
		return err
	}
	header, err := proto.Marshal(inventory)
	if err != nil {
		return err
	}
	hash := xxh3.New()
	out := sender{bufio.NewWriterSize(io.MultiWriter(hash, w), PieceBytes), from.Log}
	_, _ = out.WriteString(magic) // An error stays, so a later call reports it.
	if err := out.text(header); err != nil {
		return err
	}
	for _, object := range inventory.GetObjects() {
		if err := out.object(object); err != nil {
			return err
		}
	}
	for _, s := range inventory.GetSnapshots() {
		if err := out.snapshot(s); err != nil {
			return err
		}
		if err := from.Log.Replay(max(s.GetSeq(), inventory.GetExtends()), s.GetThrough(), out.record); err != nil {
			return err
		}
	}
	if err := out.Flush(); err != nil {
		return err
	}
	_, err = w.Write(binary.LittleEndian.AppendUint64(nil, hash.Sum64()))
	return err
}

func (from Source) plan(offer []byte) (*Inventory, error) {
	backup := &Inventory{}
	if err := proto.Unmarshal(offer, backup); err != nil {
		return nil, fault.Invalid("the inventory of the earlier backup cannot be read: %v", err)
	}
	inventory, err := list(from.Log, from.Last, from.Needs)
	if err != nil {
		return nil, err
	}
	if lastOf(inventory) != from.Last {
		return nil, &store.DamageError{File: from.Name, Offset: -1, Cause: "no snapshot leads to the last entry"}
	}
	inventory.Summary = from.Summary
	markHeld(from.Log, inventory, backup)
	if from.Check == nil {
		return inventory, nil
	}
	var lacking []string
	for _, object := range inventory.GetObjects() {
		if !object.GetHeld() {
			lacking = append(lacking, object.GetName())
		}
	}
	return inventory, from.Check(lacking)
}

type sender struct {
	*bufio.Writer
	log store.Log
}

func (out sender) text(data []byte) error {
	_, _ = out.Write(binary.AppendUvarint(out.AvailableBuffer(), uint64(len(data)))) // An error stays.
	_, err := out.Write(data)
	return err
}

func (out sender) object(object *storagev1.CopiedObject) error {
	if object.GetHeld() {
		return nil
	}
	reader, err := out.log.Objects().Open(object.GetName())
	if err != nil {
		return err
	}
	defer reader.Close()
	buffer := bufpool.Get(objectPieceBytes)
	defer bufpool.Put(buffer)
	size := int64(object.GetBytes())
	for offset := int64(0); offset < size; offset += objectPieceBytes {
		piece := (*buffer)[:min(objectPieceBytes, size-offset)]
		if err := reader.ReadAt(piece, offset); err != nil {
			return err
		}
		if _, err := out.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

func (out sender) snapshot(s *storagev1.CopiedSnapshot) error {
	if s.GetHeld() {
		return nil
	}
	return out.log.ReadSnapshot(s.GetSeq(), func(file io.Reader) error {
		_, err := io.CopyN(out, file, int64(s.GetBytes()))
		return err
	})
}

func (out sender) record(record store.Record) error {
	for {
		label, data, err := record.Next()
		if errors.Is(err, io.EOF) {
			return errors.Join(out.WriteByte(0), out.text(record.Note()))
		} else if err != nil {
			return err
		}
		_, _ = out.WriteByte(1), out.text(label) // An error stays.
		if err := out.text(data); err != nil {
			return err
		}
	}
}
