// Package committer is the one writer of a session. It makes each change durable, and then publishes a View, which
// never changes. Readers take the latest view and no lock.
//
// A change takes these locks, in this order:
//
//  1. Session.incoming, while an upload receives its state, or Session.copying, while a backup is sent.
//  2. Session.changing, for any change but a step.
//  3. Session.turn, to publish a view. A step holds it from Begin to Commit.
//  4. The archive's lock on its files, to read or remove stored entries.
//
// Background work takes only the last, so the holder of the turn may wait for it. The mutex in contest is held for a
// few instructions, and nothing is locked under it.
package committer

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fair"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/journal"
	"github.com/optstate/optstate/server/internal/ledger"
	roundsettings "github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// Options are the same for all sessions of a server.
type Options struct {
	Store  store.Store
	Logger *slog.Logger
	// SnapshotBytes and SnapshotRecords bound the log between snapshots. Zero is the default.
	SnapshotBytes   int64
	SnapshotRecords int
	// Synced, if set, is told how long each record took to become durable.
	Synced func(time.Duration)
	// Contested, if set, reports whether another server may take sessions over without notice. Steps are then logged
	// under any durability.
	Contested func() bool
}

// Session is one open session.
type Session struct {
	name    string
	options Options
	pool    *state.Pool
	archive *archive.Archive

	incoming, copying, changing, turn fair.Lock
	contest                           contest
	background                        sync.WaitGroup

	// view is nil until the session is loaded.
	view atomic.Pointer[View]
	// failure is why the session is out of service: it is damaged, taken over or closed.
	failure atomic.Pointer[error]
	// inDoubt says that the log's last entry may not be durable. No other may follow it but a base.
	inDoubt atomic.Bool
	// snapshotting and confirming are set while that work runs in the background.
	snapshotting, confirming atomic.Bool

	// The turn guards the rest.
	backlog backlog
	pending *pendingBase
	// unsealed is a record that was loaded but may not be durable, until a base of its state supersedes it.
	unsealed uint64
	// confirmed is when a step last had the store asked whether the session is still ours.
	confirmed time.Time
}

func newSession(name string, log store.Log, pool *state.Pool, options Options) *Session {
	options.Logger = options.Logger.With("session", name)
	s := &Session{
		name: name, pool: pool, options: options,
		incoming: fair.NewLock(), copying: fair.NewLock(), changing: fair.NewLock(), turn: fair.NewLock(),
	}
	s.archive = archive.New(name, log, pool, func() *archive.Version {
		if view := s.view.Load(); view != nil {
			return &view.Version
		}
		return nil
	})
	s.archive.InDoubt = s.inDoubt.Load
	return s
}

// Open opens a stored session. Its state is recovered when first needed.
func Open(name string, pool *state.Pool, options Options) (*Session, error) {
	log, err := options.Store.Open(name)
	if err != nil {
		return nil, err
	}
	return newSession(name, log, pool, options), nil
}

// Seed is what a new session starts from.
type Seed struct {
	State    *state.State
	Request  *ledger.Request
	Settings *pb.Settings
	// Origin is the state's own if nil.
	Origin *storagev1.Origin
	Parent *pb.Parent
	Cause  string
	// NoisedSteps is the count of the session that the state comes from.
	NoisedSteps uint64
	// Past, if set, stores the journal of the steps that led to the state.
	Past func(store.Objects) (journal.Journal, error)
}

// Create stores a new session, and retains its state, which must be of the given pool.
func Create(name string, seed Seed, pool *state.Pool, options Options) (*Session, error) {
	settings, err := ledger.CheckSettings(seed.Settings, seed.State.Rule)
	if err != nil {
		return nil, err
	}
	settings.Rounds = roundsettings.Declare(settings.GetRounds())
	log, err := newLog(name, pool, options.Store)
	if err != nil {
		return nil, err
	}
	var past journal.Journal
	if seed.Past != nil {
		past, err = seed.Past(log.Objects())
	}
	if err != nil {
		return nil, errors.Join(err, log.Close())
	}
	empty := ledger.New(seed.Parent, past)
	note := empty.NewNote(seed.State.Step)
	ledger.StartTimeline(note, seed.Cause)
	note.Summary.Time, note.NoisedSteps = empty.GetCreateTime(), seed.NoisedSteps
	note.Requests, note.Settings, note.Origin = []*ledger.Request{seed.Request}, settings, seed.Origin
	if note.Origin == nil {
		note.Origin = seed.State.Origin()
	}
	s := newSession(name, log, pool, options)
	if err := s.startFrom(archive.Version{State: seed.State, Ledger: empty}, note); err != nil {
		return nil, errors.Join(err, log.Close())
	}
	return s, nil
}

// newLog takes over the log that holds a saved seed's parts, or else creates one.
func newLog(name string, pool *state.Pool, in store.Store) (store.Log, error) {
	pool.NewShelf = nil
	if pool.Shelf != nil {
		return pool.Shelf.Log(), nil
	}
	return in.Create(name)
}

// Pool returns the session's memory.
func (s *Session) Pool() *state.Pool { return s.pool }

// Err returns why the session is out of service, if it is.
func (s *Session) Err() error {
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// noteFailure passes on an error from the log, after noting what it means for the session.
func (s *Session) noteFailure(err error) error {
	if errors.Is(err, store.ErrConflict) {
		s.failure.Store(new(err))
	} else if errors.Is(err, store.ErrUnknown) {
		s.inDoubt.Store(true)
	}
	return err
}

// load recovers the state, unless that has been done. It needs the turn.
func (s *Session) load() error {
	if err := s.Err(); err != nil || s.view.Load() != nil {
		return err
	}
	tail := s.archive.Log().Tail()
	if tail.Torn != "" {
		s.options.Logger.Warn("left aside a step that was cut short and never acknowledged", "where", tail.Torn)
	}
	found, err := s.archive.Load()
	if fault.Has(err, pb.Reason_REASON_DAMAGED) {
		s.options.Logger.Error("the session is damaged and out of service", "error", err)
		s.failure.Store(new(err))
	}
	if err != nil {
		return s.noteFailure(err)
	}
	defer found.State.Release()
	note := &ledger.Note{}
	if found.Ledger.GetUnsaved() {
		note = found.Ledger.NewNote(found.State.Step)
		cause := fmt.Sprintf("a crash lost the steps after step %d, which were not checkpointed", found.State.Step)
		ledger.ReplaceState(note, cause, nil)
		note.Unsaved = new(false)
	}
	if tail.Unsealed {
		s.unsealed = found.Seq
	}
	// What was replayed is served only once it is durable, but a full disk must not stop reads.
	if tail.Unsealed || found.Ledger.GetUnsaved() {
		err := s.reopenIfInDoubt()
		if err == nil {
			err = s.startFrom(found.Version, note)
		}
		if err == nil && found.State.IsSaved() {
			s.pruneInBackground()
		}
		note.Save, note.DropSaves = nil, nil // They go only with the base.
		if !errors.Is(err, store.ErrFull) {
			return err
		}
		s.inDoubt.Store(true)
		found.Ledger = found.Ledger.After(note)
	}
	s.resetBacklog(found.Replayed)
	s.backlog.journalUnsaved = found.JournalUnsaved
	s.publish(&View{Version: found.Version})
	if found.State.IsSaved() { // A crash may have left parts that nothing names.
		s.pruneInBackground()
	}
	return nil
}

// Save writes the steps that checkpoint durability has kept only in memory.
func (s *Session) Save() error {
	defer s.lockOutChanges()()
	return s.saveIfUnsaved()
}

// lockOutChanges waits for the change and the step in progress, and returns how to admit others again.
func (s *Session) lockOutChanges() (unlock func()) {
	s.changing.MustAcquire()
	s.turn.MustAcquire()
	return func() {
		s.turn.Release()
		s.changing.Release()
	}
}

func (s *Session) saveIfUnsaved() error {
	if view := s.view.Load(); view == nil || !view.Ledger.GetUnsaved() {
		return nil
	}
	return s.save(&ledger.Note{})
}

// Close saves what is not yet saved, and ends the session. Later calls get cause.
func (s *Session) Close(cause error) error { return s.close(cause, s.Err() == nil) }

// Discard is Close for a session that is being deleted.
func (s *Session) Discard(cause error) error { return s.close(cause, false) }

func (s *Session) close(cause error, save bool) error {
	s.failure.Store(&cause)
	s.contest.interrupt(cause)
	defer s.lockOutChanges()()
	var saveErr error
	if save {
		saveErr = s.saveIfUnsaved()
	}
	s.Wait()
	closeErr := s.archive.Close(cause)
	s.failure.Store(&cause) // A recovery may have cleared it meanwhile.
	s.publish(nil)
	return errors.Join(saveErr, closeErr)
}

// Wait returns when no snapshot or pruning is under way. No change may run beside it.
func (s *Session) Wait() { s.background.Wait() }
