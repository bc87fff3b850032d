// Package history ties a session's state to its store: it commits changes, recovers them, and keeps the
// snapshots, checkpoints and log from which earlier states are rebuilt.
package history

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// Options are the same for all runs of a server.
type Options struct {
	Store  store.Store
	Logger *slog.Logger
	// SnapshotBytes and SnapshotRecords bound the log between snapshots. Zero is the default.
	SnapshotBytes   int64
	SnapshotRecords int
	// Synced, if set, is told how long each record took to become durable.
	Synced func(time.Duration)
}

// gate is a lock that is fair, and whose waiters can give up.
type gate chan struct{}

func (g gate) enter(ctx context.Context) error {
	select {
	case g <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (g gate) leave() { <-g }

// Run is one open session. Its locks are taken in the order of its fields.
type Run struct {
	name    string
	options Options
	pool    *state.Pool

	// receiving admits one state on its way in, which takes a state's worth of memory.
	receiving gate
	// admin admits one mutation other than a step.
	admin gate
	// turn admits one mutation of any kind. Its holder reads the fields below mu without the lock, but for
	// those that a background save changes: the ledger, seq, stateSeq, loggedStep and needsBase.
	turn gate
	// replaying admits one rebuilding of an old state, which takes a state's worth of memory.
	replaying gate
	// files is shared by those who read the log or write a snapshot, and exclusive to prune or replace it.
	files      sync.RWMutex
	background sync.WaitGroup

	mu  sync.Mutex
	log store.Log
	// state and ledger are nil until the run is loaded.
	state  *state.State
	ledger *storagev1.Ledger
	// seq is the last entry that the ledger reflects. stateSeq is the last that changed the state or has a
	// snapshot, which makes it the one for a checkpoint to pin: pruning never passes it.
	seq, stateSeq uint64
	// loggedStep is the step at seq. Under checkpoint durability the state may be past it.
	loggedStep uint64
	recent     []*pb.StepSummary
	// attempt is the latest step to ask for the turn.
	attempt *Step
	// needsBase says that the log's last entry is in doubt. No other may follow it but a base.
	needsBase bool
	// unusable is why the run is out of service: it is damaged or closed.
	unusable error
	backlog  backlog
	// confirmed is when confirmIfDue last heard from the store.
	confirmed  time.Time
	confirming bool
}

func newRun(name string, log store.Log, pool *state.Pool, options Options) *Run {
	options.Logger = options.Logger.With("session", name)
	return &Run{
		name: name, log: log, pool: pool, options: options,
		receiving: make(gate, 1), admin: make(gate, 1), turn: make(gate, 1), replaying: make(gate, 1),
	}
}

// Open opens a stored session. Its state is recovered when first needed.
func Open(name string, pool *state.Pool, options Options) (*Run, error) {
	log, err := options.Store.Open(name)
	if err != nil {
		return nil, err
	}
	return newRun(name, log, pool, options), nil
}

// Pool returns the run's memory.
func (r *Run) Pool() *state.Pool { return r.pool }

// Receive builds a state for Upload or Override, and retains it while use runs. Others wait meanwhile.
func (r *Run) Receive(ctx context.Context, build func(*state.Pool) (*state.State, error), use func(*state.State) error) error {
	if err := r.receiving.enter(ctx); err != nil {
		return err
	}
	defer r.receiving.leave()
	state, err := build(r.pool)
	if err != nil {
		return err
	}
	defer state.Release()
	return use(state)
}

// Err returns why the run is out of service, if it is.
func (r *Run) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.unusable
}

// ready loads the run if it has not been loaded.
func (r *Run) ready(ctx context.Context) error {
	r.mu.Lock()
	loaded, err := r.state != nil, r.unusable
	r.mu.Unlock()
	if loaded || err != nil {
		return err
	}
	if err := r.turn.enter(ctx); err != nil {
		return err
	}
	defer r.turn.leave()
	return r.load()
}

// load recovers the state, unless that has been done. It needs the turn.
func (r *Run) load() error {
	if err := r.Err(); err != nil || r.state != nil {
		return err
	}
	tail := r.log.Tail()
	if tail.Torn != "" {
		r.options.Logger.Warn("left aside a step that was cut short and never acknowledged", "where", tail.Torn)
	}
	found, err := (*replica)(nil), tail.Damage
	if err == nil {
		found, err = r.rebuild(context.Background(), r.log.Last(), nil)
	}
	if damage, ok := errors.AsType[*store.DamageError](err); ok {
		r.options.Logger.Error("the session is damaged and out of service", "error", damage)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.unusable = r.damaged(damage)
		return r.unusable
	} else if err != nil {
		return r.checked(err)
	}
	// What was replayed is served only once it is durable, but a full disk must not stop reads.
	doubtful := tail.Unsealed || found.ledger.GetUnsaved()
	if found.ledger.GetUnsaved() {
		note := newTimeline(found.state, fmt.Sprintf("a crash lost the steps after step %d, which were not checkpointed", found.state.Step))
		note.Unsaved = new(false)
		enter(found.ledger, note)
	}
	if doubtful {
		if err := r.settle(found); err != nil && !errors.Is(err, store.ErrFull) {
			found.state.Release()
			return err
		}
	}
	r.adopt(found)
	return nil
}

func (r *Run) damaged(damage *store.DamageError) error {
	return fault.New(pb.Reason_REASON_DAMAGED, "session %q is damaged: %v; its files are kept, and `optstate verify %s` shows what can be recovered",
		r.name, damage, r.name)
}

// adopt makes a recovered state the current one.
func (r *Run) adopt(found *replica) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pool.Advance(r.state, found.state)
	r.state, r.ledger, r.recent, r.backlog.logSize = found.state, found.ledger, found.recent, found.logSize
	r.seq, r.stateSeq, r.loggedStep, r.unusable = found.seq, found.stateSeq, found.state.Step, nil
}

// takeTurn waits for the turn, and leaves the run ready for an entry.
func (r *Run) takeTurn(ctx context.Context) error {
	if err := r.turn.enter(ctx); err != nil {
		return err
	}
	err := r.load()
	if err == nil {
		err = r.heal()
	}
	if err != nil {
		r.turn.leave()
	}
	return err
}

// Close saves what is not yet saved, and ends the run. Later calls get cause.
func (r *Run) Close(cause error) error { return r.close(cause, true) }

// Discard is Close for a session that is being deleted.
func (r *Run) Discard(cause error) error { return r.close(cause, false) }

// Save writes the steps that checkpoint durability has kept only in memory.
func (r *Run) Save() error {
	defer r.seize()()
	return r.saveIfUnsaved()
}

// seize takes admin and the turn, and returns how to give them back.
func (r *Run) seize() func() {
	r.admin <- struct{}{}
	r.turn <- struct{}{}
	return (&mutation{run: r}).end
}

func (r *Run) saveIfUnsaved() error {
	if r.state == nil || !r.ledger.GetUnsaved() {
		return nil
	}
	if _, err := r.reopenIfDoubtful(); err != nil {
		return err
	}
	return r.save()
}

func (r *Run) close(cause error, save bool) error {
	r.mu.Lock()
	usable := r.unusable == nil
	r.unusable = cause
	r.oust(nil, cause)
	r.mu.Unlock()
	defer r.seize()()
	var err error
	if save && usable {
		err = r.saveIfUnsaved()
	}
	r.Wait()
	r.files.Lock()
	defer r.files.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pool.Advance(r.state, nil)
	r.state, r.unusable = nil, cause
	return errors.Join(err, r.log.Close())
}

// Wait returns when no snapshot or pruning is under way. No mutation may run beside it.
func (r *Run) Wait() { r.background.Wait() }
