// Package archive is a session's past in its store. It writes snapshots, rebuilds earlier states from them and the
// log, prunes what retention no longer covers, and verifies and repairs the files.
//
// It adds no entry by itself. Package committer decides on those, and tells it which version is the latest.
package archive

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fair"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// Version is a session at one moment.
type Version struct {
	State  *state.State
	Ledger *ledger.Ledger
	// Seq is the last entry that the ledger reflects, and StoredStep the step there. Under checkpoint durability the
	// state may be past it.
	Seq, StoredStep uint64
	// StateSeq is the last entry that changed the state or has a snapshot, so pruning has not passed it. It is 0 if
	// the state is only in memory.
	StateSeq uint64
}

// Position names the version's state.
func (v *Version) Position() *pb.Position {
	return &pb.Position{Step: v.State.Step, Timeline: v.Ledger.GetTimeline()}
}

// LastWhole marks the last state that ended an iteration, which is usually the version's own.
func (v *Version) LastWhole() *ledger.Mark {
	if v.Ledger.Unfinished() {
		return v.Ledger.GetLastWhole()
	}
	if save := v.Ledger.LastSave(); save != nil {
		return &ledger.Mark{Seq: save.GetSeq(), Step: save.GetStep()}
	}
	return &ledger.Mark{Seq: v.StateSeq, Step: v.State.Step}
}

// lineage returns the spans of entries that led to the version, with the last one ended there.
func (v *Version) lineage() []*storagev1.Span {
	spans := slices.Clone(v.Ledger.GetLineage())
	if last := len(spans) - 1; last >= 0 {
		spans[last] = &storagev1.Span{
			FirstSeq: spans[last].GetFirstSeq(), FirstStep: spans[last].GetFirstStep(),
			LastSeq: v.Seq, LastStep: v.StoredStep,
		}
	}
	return spans
}

// followsFrom reports whether an entry is among those that led to the version.
func (v *Version) followsFrom(seq uint64) bool {
	return slices.ContainsFunc(v.lineage(), func(span *storagev1.Span) bool { return within(span, seq) })
}

func within(span *storagev1.Span, seq uint64) bool {
	return span.GetFirstSeq() <= seq && seq <= span.GetLastSeq()
}

// Archive is one session's log and snapshots.
type Archive struct {
	// InDoubt reports whether the log may end in an entry that the latest version does not reflect.
	InDoubt func() bool

	name string
	pool *state.Pool
	// latest returns nil while the session is not loaded. The archive never reads that state's values.
	latest func() *Version
	log    atomic.Pointer[store.Log]

	// files admits one caller that reads, removes or reopens stored entries. So a session rebuilds one old state at a
	// time, which takes a state's worth of memory.
	files fair.Lock
	// files guards these. While a backup holds the files, nothing is removed.
	closed error
	held   bool
}

func New(name string, log store.Log, pool *state.Pool, latest func() *Version) *Archive {
	a := &Archive{name: name, pool: pool, latest: latest, files: fair.NewLock()}
	a.log.Store(&log)
	if pool.Shelf == nil {
		pool.Shelf = parts.NewShelf(log)
	}
	return a
}

// Log returns the store's log, which Reopen replaces.
func (a *Archive) Log() store.Log { return *a.log.Load() }

// withFiles runs use while nothing else reads or removes entries.
func (a *Archive) withFiles(ctx context.Context, use func() error) error {
	if err := a.files.Acquire(ctx); err != nil {
		return err
	}
	defer a.files.Release()
	if a.closed != nil {
		return a.closed
	}
	return a.explain(use())
}

// explain turns damage into the error that a client gets, and passes on any other.
func (a *Archive) explain(err error) error {
	damage, ok := errors.AsType[*store.DamageError](err)
	if !ok {
		return err
	}
	return fault.New(pb.Reason_REASON_DAMAGED,
		"session %q is damaged: %v; its files are kept, and `optstate verify %s` shows what can be recovered",
		a.name, damage, a.name)
}

// inconsistent reports damage that lies in no one file.
func (a *Archive) inconsistent(format string, args ...any) *store.DamageError {
	return &store.DamageError{File: a.name, Offset: -1, Cause: fmt.Sprintf(format, args...)}
}

// Reopen replaces a log that has failed. No snapshot may be under way.
func (a *Archive) Reopen(open func() (store.Log, error)) error {
	return a.withFiles(context.Background(), func() error {
		_ = a.Log().Close() // It has failed already.
		log, err := open()
		if err == nil {
			a.log.Store(&log)
			a.pool.Shelf.Reopen(log)
		}
		return err
	})
}

// Close waits for the read in progress. Later ones get cause. No snapshot may be under way.
func (a *Archive) Close(cause error) error {
	a.files.MustAcquire()
	defer a.files.Release()
	a.closed = cause
	a.pool.Shelf.Close(cause)
	return a.Log().Close()
}

// StoredBytes returns the size of the snapshots, the log and the kept saves.
func (a *Archive) StoredBytes() uint64 {
	var bytes int64
	if latest := a.latest(); latest != nil {
		bytes = usedBy(latest.Ledger.GetSaves()).bytes
	}
	for _, snapshot := range a.Log().Snapshots() {
		bytes += snapshot.Bytes + snapshot.LogBytes
	}
	return uint64(bytes)
}

// SessionID returns the id in the first snapshot that is whole, or nothing.
func (a *Archive) SessionID() string {
	for _, snapshot := range a.Log().Snapshots() {
		var stored *storagev1.Ledger
		err := a.Log().ReadSnapshot(snapshot.Seq, func(file io.Reader) (err error) {
			stored, err = statefile.ReadLedger(file)
			return err
		})
		if err == nil {
			return stored.GetId()
		}
	}
	return ""
}
