package archive

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// Backlog is the amount of log that a recovery would replay.
type Backlog struct {
	Records int
	Bytes   int64
}

// replica is a version that is being rebuilt from a snapshot and the records after it.
type replica struct {
	Version
	backlog Backlog
	// note is that of the last record.
	note *ledger.Note
}

// watcher follows a replay. Either of its functions may be nil.
type watcher struct {
	// stop ends the replay before a record that changes the state.
	stop  func(before *state.State, edit *state.Edit) bool
	piece func(next *state.State, p state.Piece)
}

// stopAfter ends a replay with the amendments that followed a step.
func stopAfter(step uint64) watcher {
	return watcher{stop: func(before *state.State, edit *state.Edit) bool {
		return before.Step >= step && !edit.GetAmend()
	}}
}

var errStopped = errors.New("the replay was stopped")

// Loaded is the version at the end of the log, whose state must be released.
type Loaded struct {
	Version
	Replayed Backlog
	// JournalUnsaved says that its journal has steps from format 1 that only old records hold.
	JournalUnsaved bool
}

func (a *Archive) Load() (*Loaded, error) {
	var loaded *Loaded
	err := a.withFiles(context.Background(), func() error {
		if damage := a.Log().Tail().Damage; damage != nil {
			return damage
		}
		found, err := a.rebuild(context.Background(), a.Log().Last())
		if err != nil {
			return err
		}
		grew, err := a.completeJournal(&found.Version)
		if err != nil {
			found.State.Release()
			return err
		}
		loaded = &Loaded{Version: found.Version, Replayed: found.backlog, JournalUnsaved: grew}
		return nil
	})
	return loaded, err
}

// rebuild returns the version at an entry. Like all that reads the log, it needs the lock on the files.
func (a *Archive) rebuild(ctx context.Context, seq uint64) (*replica, error) {
	for _, snapshot := range slices.Backward(a.Log().Snapshots()) {
		if snapshot.Seq <= seq {
			return a.replayFrom(ctx, snapshot.Seq, seq, watcher{})
		}
	}
	return nil, a.inconsistent("no snapshot precedes entry %d", seq)
}

func (a *Archive) replayFrom(ctx context.Context, snapshot, through uint64, watch watcher) (*replica, error) {
	found, err := a.readSnapshot(snapshot)
	if err != nil {
		return nil, err
	}
	if err := a.replay(ctx, found, through, watch); err != nil {
		found.State.Release()
		return nil, err
	}
	return found, nil
}

func (a *Archive) readSnapshot(seq uint64) (*replica, error) {
	found := &replica{Version: Version{Seq: seq, StateSeq: seq}}
	err := a.Log().ReadSnapshot(seq, func(file io.Reader) error {
		held, stored, err := statefile.ReadSnapshot(file, a.pool)
		if err != nil {
			return err
		}
		found.State, found.StoredStep = held, held.Step
		found.Ledger, err = ledger.FromStored(stored)
		return err
	})
	if err != nil {
		found.State.Release()
		return nil, err
	}
	return found, nil
}

// replay advances a replica. After an error its Seq is the last good entry, but its state is spoiled.
func (a *Archive) replay(ctx context.Context, found *replica, through uint64, watch watcher) error {
	err := a.Log().Replay(found.Seq, through, func(record store.Record) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		err := found.apply(record, watch)
		if err == nil || hasKnownCause(err) {
			return err
		}
		return a.inconsistent("record %d cannot be replayed: %v", record.Seq(), err)
	})
	if errors.Is(err, errStopped) {
		return nil
	}
	return err
}

// hasKnownCause reports whether an error in a replay is explained by something other than a senseless record.
func hasKnownCause(err error) bool {
	_, damaged := errors.AsType[*store.DamageError](err)
	_, unreadable := errors.AsType[*fs.PathError](err)
	return damaged || unreadable || errors.Is(err, errStopped) || errors.Is(err, store.ErrUnavailable) ||
		fault.Has(err, pb.Reason_REASON_LIMIT, pb.Reason_REASON_BUSY)
}

func (found *replica) apply(record store.Record, watch watcher) error {
	edit, err := readEdit(record)
	if err != nil {
		return err
	}
	if edit != nil {
		if watch.stop != nil && watch.stop(found.State, edit) {
			return errStopped
		}
		if err := found.applyEdit(record, edit, watch); err != nil {
			return err
		}
	}
	found.note = &ledger.Note{}
	if err := proto.Unmarshal(record.Note(), found.note); err != nil {
		return err
	}
	found.Ledger = found.Ledger.After(found.note)
	found.Seq, found.StoredStep = record.Seq(), found.State.Step
	found.backlog.Records++
	return nil
}

func (found *replica) applyEdit(record store.Record, edit *state.Edit, watch watcher) error {
	attempt, err := found.State.Replay(edit)
	if err != nil {
		return err
	}
	defer attempt.Abort()
	err = readPieces(record, func(p state.Piece) error {
		found.backlog.Bytes += int64(len(p.Data))
		if watch.piece != nil {
			watch.piece(attempt.Next(), p)
		}
		return attempt.Apply(p)
	})
	if err != nil {
		return err
	}
	if _, err := attempt.Finish(); err != nil {
		return err
	}
	found.State.Release()
	found.State, found.StateSeq = attempt.Commit(), record.Seq()
	return nil
}
