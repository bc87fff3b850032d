package history

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// replica is the session as it was at an entry, rebuilt from a snapshot and the records after it.
type replica struct {
	state         *state.State
	ledger        *storagev1.Ledger
	seq, stateSeq uint64
	// origin is the snapshot that the replica began as.
	origin  uint64
	recent  []*pb.StepSummary
	logSize logSize
}

// watcher follows a replay. Either of its functions may be nil.
type watcher struct {
	// stop ends the replay before a record that changes the state.
	stop  func(before *replica, edit *state.Edit) bool
	piece func(next *state.State, p state.Piece) error
}

var errStopped = errors.New("the replay was stopped")

// rebuild returns the session at an entry. Like all that reads the log, it needs files, or a run that is not
// yet loaded.
func (r *Run) rebuild(ctx context.Context, seq uint64, watch *watcher) (*replica, error) {
	for _, snapshot := range slices.Backward(r.log.Snapshots()) {
		if snapshot.Seq <= seq {
			return r.replayFrom(ctx, snapshot.Seq, seq, watch)
		}
	}
	return nil, &store.DamageError{File: r.name, Offset: -1, Cause: fmt.Sprintf("no snapshot precedes entry %d", seq)}
}

func (r *Run) replayFrom(ctx context.Context, snapshot, through uint64, watch *watcher) (*replica, error) {
	found, err := r.readSnapshot(snapshot)
	if err != nil {
		return nil, err
	}
	if err := r.replay(ctx, found, through, watch); err != nil {
		found.state.Release()
		return nil, err
	}
	return found, nil
}

func (r *Run) readSnapshot(seq uint64) (*replica, error) {
	found := &replica{seq: seq, stateSeq: seq, origin: seq}
	err := r.log.ReadSnapshot(seq, func(file io.Reader) (err error) {
		found.state, found.ledger, err = statefile.ReadSnapshot(file, r.pool)
		return err
	})
	if err != nil {
		found.state.Release()
		return nil, err
	}
	return found, nil
}

// replay advances a replica. After an error its seq is the last good entry, but its state is spoiled.
func (r *Run) replay(ctx context.Context, found *replica, through uint64, watch *watcher) error {
	if watch == nil {
		watch = &watcher{}
	}
	err := r.log.Replay(found.seq, through, func(record store.Record) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		err := found.apply(record, watch)
		_, damaged := errors.AsType[*store.DamageError](err)
		_, unreadable := errors.AsType[*fs.PathError](err)
		if err == nil || damaged || unreadable || errors.Is(err, errStopped) || errors.Is(err, store.ErrUnavailable) || fault.Has(err, pb.Reason_REASON_LIMIT, pb.Reason_REASON_BUSY) {
			return err
		}
		return &store.DamageError{File: r.name, Offset: -1, Cause: fmt.Sprintf("record %d cannot be replayed: %v", record.Seq(), err)}
	})
	if errors.Is(err, errStopped) {
		return nil
	}
	return err
}

func (found *replica) apply(record store.Record, watch *watcher) error {
	edit, err := readEdit(record)
	if err != nil {
		return err
	}
	if edit != nil {
		if watch.stop != nil && watch.stop(found, edit) {
			return errStopped
		}
		if err := found.applyEdit(record, edit, watch); err != nil {
			return err
		}
	}
	note := &Note{}
	if err := proto.Unmarshal(record.Note(), note); err != nil {
		return err
	}
	enter(found.ledger, note)
	found.seq, found.recent = record.Seq(), remember(found.recent, note)
	found.logSize.records++
	return nil
}

func (found *replica) applyEdit(record store.Record, edit *state.Edit, watch *watcher) error {
	attempt, err := found.state.Replay(edit)
	if err != nil {
		return err
	}
	defer attempt.Abort()
	if err := readPieces(record, func(p state.Piece) error {
		found.logSize.bytes += int64(len(p.Data))
		if watch.piece != nil {
			if err := watch.piece(attempt.Next(), p); err != nil {
				return err
			}
		}
		return attempt.Apply(p)
	}); err != nil {
		return err
	}
	if _, err := attempt.Finish(); err != nil {
		return err
	}
	found.state.Release()
	found.state, found.stateSeq = attempt.Commit(), record.Seq()
	return nil
}

// reading runs read with the log safe from pruning, and with the right to rebuild a state.
func (r *Run) reading(ctx context.Context, read func() error) error {
	if err := r.replaying.enter(ctx); err != nil {
		return err
	}
	defer r.replaying.leave()
	r.files.RLock()
	defer r.files.RUnlock()
	err := read()
	if damage, ok := errors.AsType[*store.DamageError](err); ok {
		return r.damaged(damage)
	}
	return err
}
