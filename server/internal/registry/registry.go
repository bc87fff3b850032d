// Package registry maps names to open sessions. It opens them on demand, and unloads idle ones to stay within
// a memory budget.
package registry

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/offheap"
	"github.com/optstate/optstate/server/internal/round"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

// Options must all be set, but for Placement.
type Options struct {
	committer.Options
	Scratch                       *scratch.Space
	MemoryBudget, MaxSessionBytes int64
	Placement                     placement.Placement
	MaxTensors                    int
	// MaxWait is how long a session waits for memory that sessions in use do not give up.
	MaxWait time.Duration
}

// Registry is all sessions of a store.
type Registry struct {
	Options

	mu      sync.Mutex
	entries map[string]*Entry
	closed  bool
	// holders is all memory that has a share of the budget, and charged is the sum of the shares.
	holders map[*Memory]struct{}
	charged int64
	// queue holds the requests for room. alarm serves it again at alarmAt, if that is set.
	queue      []*request
	alarm      *time.Timer
	alarmAt    time.Time
	unloaded   int64
	lastUnload time.Duration
	// unloading counts the entries that are being closed apart from any call.
	unloading sync.WaitGroup

	nextPages atomic.Pointer[laterNames]
	// copies is part of the process's own memory, and is charged to no session.
	copies offheap.Cache
}

// Entry is an open session. It stays open until Release.
type Entry struct {
	Run    *committer.Session
	Rounds *round.Table

	name     string
	registry *Registry
	memory   *Memory
	// releaseName ends the entry's hold on its name.
	releaseName func()
	// answering ends the answer of the latest step, while that is being sent.
	answering atomic.Pointer[func()]
	// The registry's lock guards the rest. reserved is set while someone opens or closes the entry.
	reserved chan struct{}
	users    int
}

func New(options Options) *Registry {
	g := &Registry{
		Options: options,
		entries: map[string]*Entry{},
		holders: map[*Memory]struct{}{},
		copies:  offheap.Cache{Limit: state.CheapBytes},
	}
	g.alarm = time.AfterFunc(math.MaxInt64, g.onAlarm)
	g.followPlacement()
	return g
}

// NotFound is the error for a session that does not exist.
func NotFound(name string) error {
	return fault.New(pb.Reason_REASON_SESSION_NOT_FOUND,
		"there is no session %q; `optstate sessions` lists those there are", name)
}

// Exists is the error for a name that is taken.
func Exists(name string) error {
	return fault.New(pb.Reason_REASON_SESSION_EXISTS,
		"session %q exists; set resume to continue it, or delete it, or choose another name", name)
}

// lookUp returns a name's entry with the lock held, once nobody has it reserved. A name that is not open gets
// an entry with no run, which the caller must reserve.
func (g *Registry) lookUp(ctx context.Context, name string) (*Entry, error) {
	if err := fault.CheckName("session", name); err != nil {
		return nil, err
	}
	for {
		g.mu.Lock()
		e := g.entries[name]
		switch {
		case g.closed:
			g.mu.Unlock()
			return nil, fault.ErrStopping
		case e == nil:
			return &Entry{name: name, registry: g}, nil
		case e.reserved == nil:
			return e, nil
		}
		reserved := e.reserved
		g.mu.Unlock()
		select {
		case <-reserved:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// reserve keeps others from the name until unreserve. Both need the lock.
func (g *Registry) reserve(e *Entry) {
	g.entries[e.name], e.reserved = e, make(chan struct{})
}

func (g *Registry) unreserve(e *Entry, open bool) {
	close(e.reserved)
	e.reserved = nil
	if !open {
		delete(g.entries, e.name)
	}
	g.serveQueue()
}

// whileReserved needs the lock, which it releases. The change reports whether the entry is open afterwards.
func (g *Registry) whileReserved(e *Entry, change func() bool) {
	g.reserve(e)
	g.mu.Unlock()
	open := false
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.unreserve(e, open)
	}()
	open = change()
}

// start opens an entry, and begins its turn. It needs the lock, which it releases.
func (g *Registry) start(
	ctx context.Context, e *Entry, memory *Memory, open func() (*committer.Session, error),
) (err error) {
	memory.stored, memory.abandoned, memory.waited = true, ctx.Done(), 0
	g.whileReserved(e, func() bool {
		held, release, holdErr := g.Hold(ctx, e.name)
		if holdErr != nil {
			err = holdErr
			return false
		}
		began := time.Now()
		e.Run, err = open()
		if err == nil {
			err = load(ctx, e.Run)
		}
		if err != nil {
			release()
			return false
		}
		e.Rounds = round.NewTable(e.name, e.Run, g.Scratch)
		g.keep(held, e, release)

		g.mu.Lock()
		defer g.mu.Unlock()
		e.memory, e.users = memory, 1
		memory.entry, memory.abandoned, memory.since = e, nil, time.Now()
		memory.turn = turn{began: memory.since, swap: time.Since(began) - memory.waited + g.lastUnload}
		return true
	})
	return err
}

// load reads a session's state, and closes the session if there is no room for it. Other failures are left for its
// users to meet, since a damaged session must open to be verified and recovered.
func load(ctx context.Context, run *committer.Session) error {
	_, err := run.View(ctx)
	if ctx.Err() != nil && err != nil || fault.Has(err, pb.Reason_REASON_BUSY, pb.Reason_REASON_LIMIT) {
		_ = run.Discard(err) // It was only read.
		return err
	}
	return nil
}

// AcquireUnconfirmed is Acquire for a step, whose commit tells whether another server has taken the session over.
func (g *Registry) AcquireUnconfirmed(ctx context.Context, name string) (*Entry, error) {
	e, err := g.lookUp(ctx, name)
	if err != nil {
		return nil, err
	}
	if e.Run != nil && errors.Is(e.Run.Err(), store.ErrConflict) {
		g.whileReserved(e, func() bool { return g.unload(e) })
		return g.AcquireUnconfirmed(ctx, name)
	}
	if e.Run != nil {
		defer g.mu.Unlock()
		if e.users == 0 {
			e.memory.since = time.Now()
		}
		e.users++
		return e, nil
	}
	memory := g.NewMemory()
	err = g.start(ctx, e, memory, func() (*committer.Session, error) {
		return committer.Open(name, memory.Pool, g.Options.Options)
	})
	if err != nil {
		memory.Close()
	}
	if errors.Is(err, store.ErrNotFound) {
		return nil, NotFound(name)
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

// Create stores a new session, whose state is in the given memory, and takes that memory if it succeeds.
func (g *Registry) Create(ctx context.Context, name string, seed committer.Seed, memory *Memory) (*Entry, error) {
	e, err := g.lookUp(ctx, name)
	if err != nil {
		return nil, err
	}
	if e.Run != nil {
		g.mu.Unlock()
		return nil, Exists(name)
	}
	err = g.start(ctx, e, memory, func() (*committer.Session, error) {
		return committer.Create(name, seed, memory.Pool, g.Options.Options)
	})
	if errors.Is(err, store.ErrExists) {
		return nil, Exists(name)
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

// Loaded returns a session's entry if it is open, or nil. That is no use of it, so it may be closed at any moment.
func (g *Registry) Loaded(name string) *Entry {
	g.mu.Lock()
	defer g.mu.Unlock()
	if e := g.entries[name]; e != nil && e.reserved == nil {
		return e
	}
	return nil
}

// Overtake tells the last step, if it is still being answered, that another has come. The next is told the same
// through overtaken, until done.
func (e *Entry) Overtake(overtaken func()) (done func()) {
	if last := e.answering.Swap(&overtaken); last != nil {
		(*last)()
	}
	return func() { e.answering.CompareAndSwap(&overtaken, nil) }
}

// Release ends a use of the entry.
func (e *Entry) Release() {
	g := e.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	e.users--
	if e.users == 0 {
		e.memory.since = time.Now()
		g.serveQueue()
	}
}

// unload closes a reserved entry, and returns false for whileReserved.
func (g *Registry) unload(e *Entry) bool {
	if err := e.close(fault.Interrupted("session %q was unloaded", e.name), e.Run.Close); err != nil {
		g.Logger.Warn("could not close a session cleanly", "session", e.name, "error", err)
	}
	return false
}

func (e *Entry) close(cause error, closeRun func(error) error) error {
	defer e.releaseName()
	defer e.memory.Close()
	defer e.Rounds.Close(cause)
	return closeRun(cause)
}

// Close saves and closes every session. No call may be in progress.
func (g *Registry) Close() error {
	g.mu.Lock()
	g.closed = true
	g.serveQueue()
	g.alarm.Stop()
	g.mu.Unlock()
	g.unloading.Wait()
	g.mu.Lock()
	entries := slices.Collect(maps.Values(g.entries))
	g.mu.Unlock()
	var errs []error
	for _, e := range entries {
		errs = append(errs, e.close(fault.ErrStopping, e.Run.Close))
	}
	g.Scratch.Trim()
	g.copies.Trim()
	return errors.Join(errs...)
}
