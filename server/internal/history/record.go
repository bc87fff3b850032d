package history

import (
	"encoding/binary"
	"errors"
	"io"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// A record that changes the state is an Edit in a frame with no label, a frame for each piece, and a Note.
// Any other record is only a Note. A piece's label is its tensor's index, its slot and its offset.
const pieceLabelSize = 16

// maxEditBytes is what the stores take in one frame. Only the harness state of a large round comes near it.
const maxEditBytes = 32 << 20

var le = binary.LittleEndian

func pieceLabel(label *[pieceLabelSize]byte, p state.Piece) []byte {
	le.PutUint32(label[0:], uint32(p.Tensor))
	le.PutUint32(label[4:], uint32(p.Slot))
	le.PutUint64(label[8:], uint64(p.Offset))
	return label[:]
}

// readEdit returns nil if the record does not change the state.
func readEdit(record store.Record) (*state.Edit, error) {
	_, data, err := record.Next()
	if errors.Is(err, io.EOF) {
		return nil, nil
	} else if err != nil {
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
		piece := state.Piece{Tensor: int(le.Uint32(label)), Slot: pb.Slot(le.Uint32(label[4:])), Offset: int64(le.Uint64(label[8:])), Data: data}
		if err := visit(piece); err != nil {
			return err
		}
	}
}

// commitRecord ends a record that leads to a state. It needs the turn, and leaves the ledger to the caller.
func (r *Run) commitRecord(record store.RecordWriter, note *Note, state *state.State) error {
	encoded, err := proto.Marshal(note)
	if err != nil {
		record.Abort()
		return err
	}
	if synced := r.options.Synced; synced != nil {
		defer func(began time.Time) { synced(time.Since(began)) }(time.Now())
	}
	return r.checked(record.Commit(encoded, r.storedSummary(state, note)))
}

// appendNote commits a record that changes only the ledger. It needs the turn.
func (r *Run) appendNote(note *Note, urgent bool) error {
	record, err := r.log.Append(urgent)
	if err != nil {
		return r.checked(err)
	}
	if err := r.commitRecord(record, note, r.state); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	enter(r.ledger, note)
	r.seq++
	if r.backlog.records++; r.logsSteps() && !urgent {
		r.snapshotIfDue()
	}
	return nil
}

// checked passes on an error from the log, after noting what it means for the run.
func (r *Run) checked(err error) error {
	if err == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if errors.Is(err, store.ErrConflict) {
		r.unusable = err
	} else if errors.Is(err, store.ErrUnknown) {
		r.needsBase = true
	}
	return err
}
