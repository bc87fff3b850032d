package archive

import (
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// A record that changes the state is an Edit in a frame with no label, a frame for each piece, and a Note.
// Any other record is only a Note. A piece's label is its tensor's index, its slot and its offset.
const pieceLabelSize = 16

// maxEditBytes is what the stores take in one frame. The harness state of a large round comes near it. A manifest may
// pass it, and then all of its frames but the last have the continuedLabel.
const (
	maxEditBytes   = 32 << 20
	continuedLabel = "+"
)

var le = binary.LittleEndian

// Record is the next entry, on its way into the log. It must end with Commit or Abort.
type Record struct {
	// Bytes is the size of what has been written.
	Bytes int64

	writer store.RecordWriter
	label  [pieceLabelSize]byte
}

// BeginNote begins a record that changes only the ledger. An urgent one leads to freeing space.
func (a *Archive) BeginNote(urgent bool) (*Record, error) {
	writer, err := a.Log().Append(urgent)
	if err != nil {
		return nil, err
	}
	return &Record{writer: writer}, nil
}

// BeginEdit begins a record that changes the state.
func (a *Archive) BeginEdit(edit *state.Edit) (*Record, error) {
	encoded, err := proto.Marshal(edit)
	if err != nil {
		return nil, err
	}
	if len(encoded) > maxEditBytes && edit.GetSave() == nil {
		return nil, fault.Limit("the harness state of the round's workers takes %d bytes together, "+
			"and the limit is %d; send less of it with each contribution", len(encoded), maxEditBytes)
	}
	record, err := a.BeginNote(false)
	if err != nil {
		return nil, err
	}
	record.Bytes = int64(len(encoded))
	for more := true; more; {
		frame, label := encoded[:min(len(encoded), maxEditBytes)], ""
		encoded = encoded[len(frame):]
		more = len(encoded) > 0
		if more {
			label = continuedLabel
		}
		if err := record.writer.Write([]byte(label), frame); err != nil {
			record.Abort()
			return nil, err
		}
	}
	return record, nil
}

// Write adds a piece.
func (r *Record) Write(p state.Piece) error {
	le.PutUint32(r.label[0:], uint32(p.Tensor))
	le.PutUint32(r.label[4:], uint32(p.Slot))
	le.PutUint64(r.label[8:], uint64(p.Offset))
	r.Bytes += int64(len(p.Data))
	return r.writer.Write(r.label[:], p.Data)
}

// Commit makes the record durable, with the summary that listings show.
func (r *Record) Commit(note *ledger.Note, summary []byte) error {
	encoded, err := proto.Marshal(note)
	if err != nil {
		r.Abort()
		return err
	}
	return r.writer.Commit(encoded, summary)
}

func (r *Record) Abort() { r.writer.Abort() }

// readEdit returns nil if the record does not change the state.
func readEdit(record store.Record) (*state.Edit, error) {
	label, data, err := record.Next()
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	for err == nil && string(label) == continuedLabel {
		earlier := slices.Clone(data)
		label, data, err = record.Next()
		data = append(earlier, data...)
	}
	if err != nil {
		return nil, err
	}
	edit := &state.Edit{}
	return edit, proto.Unmarshal(data, edit)
}

func readPieces(record store.Record, visit func(state.Piece) error) error {
	for {
		label, data, err := record.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if len(label) != pieceLabelSize {
			return errors.New("a frame is not a piece of a tensor")
		}
		piece := state.Piece{
			Tensor: int(le.Uint32(label)), Slot: pb.Slot(le.Uint32(label[4:])), Offset: int64(le.Uint64(label[8:])),
			Data: data,
		}
		if err := visit(piece); err != nil {
			return err
		}
	}
}

// readNotes visits the notes of a stretch's records, until visit returns false.
func (a *Archive) readNotes(s stretch, visit func(*ledger.Note) bool) error {
	err := a.Log().Notes(s.seq, s.lastSeq, func(_ uint64, encoded []byte) error {
		note := &ledger.Note{}
		if err := proto.Unmarshal(encoded, note); err != nil {
			return err
		}
		if note.GetSummary().GetPosition().GetStep() > s.lastStep || !visit(note) {
			return errStopped
		}
		return nil
	})
	if errors.Is(err, errStopped) {
		return nil
	}
	return err
}
