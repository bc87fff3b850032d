// Package registry maps names to open sessions. It opens them on demand, and unloads idle ones to stay within
// a memory budget.
package registry

import (
	"container/list"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/offheap"
	"github.com/optstate/optstate/server/internal/round"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

// Options must all be set, but for Placement.
type Options struct {
	history.Options
	Scratch                       *scratch.Space
	MemoryBudget, MaxSessionBytes int64
	Placement                     placement.Placement
	MaxTensors                    int
}

// Registry is all sessions of a store.
type Registry struct {
	Options

	mu      sync.Mutex
	entries map[string]*Entry
	// idle holds the entries that nobody uses, least recently used first.
	idle list.List
	// leaving holds the sessions that are being unloaded to make room, each with what is closed at the end of that.
	leaving  map[*Memory]chan struct{}
	charged  int64
	unloaded int64
	closed   bool
	// unloading counts the entries that are being closed apart from any call.
	unloading sync.WaitGroup

	nextPages atomic.Pointer[laterNames]
	// copies is part of the process's own memory, and is charged to no session.
	copies offheap.Cache
}

// Entry is an open session. It stays open until Release.
type Entry struct {
	Run    *history.Run
	Rounds *round.Table

	name     string
	registry *Registry
	memory   *Memory
	// disown ends the entry's hold on its name.
	disown func()
	// The registry's lock guards the rest. seized is set while someone opens or closes the entry.
	seized chan struct{}
	users  int
	idle   *list.Element
}

func New(options Options) *Registry {
	return &Registry{
		Options: options, entries: map[string]*Entry{}, leaving: map[*Memory]chan struct{}{},
		copies: offheap.Cache{Limit: state.CheapBytes},
	}
}

// NotFound is the error for a session that does not exist.
func NotFound(name string) error {
	return fault.New(pb.Reason_REASON_SESSION_NOT_FOUND, "there is no session %q; `optstate sessions` lists those there are", name)
}

// Exists is the error for a name that is taken.
func Exists(name string) error {
	return fault.New(pb.Reason_REASON_SESSION_EXISTS, "session %q exists; set resume to continue it, or delete it, or choose another name", name)
}

// lookUp returns a name's entry with the lock held, once nobody has it seized. A name that is not open gets
// an entry with no run, which the caller must seize.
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
		case e.seized == nil:
			return e, nil
		}
		seized := e.seized
		g.mu.Unlock()
		select {
		case <-seized:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// seize keeps others from the name until letGo. Both need the lock.
func (g *Registry) seize(e *Entry) {
	g.entries[e.name], e.seized = e, make(chan struct{})
	g.wake(e)
}

func (g *Registry) letGo(e *Entry, open bool) {
	close(e.seized)
	if e.seized = nil; !open {
		delete(g.entries, e.name)
	} else if e.users == 0 {
		e.idle = g.idle.PushBack(e)
	}
}

func (g *Registry) wake(e *Entry) {
	if e.idle != nil {
		g.idle.Remove(e.idle)
		e.idle = nil
	}
}

// whileSeized needs the lock, which it releases. The change reports whether the entry is open afterwards.
func (g *Registry) whileSeized(e *Entry, change func() bool) {
	g.seize(e)
	g.mu.Unlock()
	open := false
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.letGo(e, open)
	}()
	open = change()
}

func (g *Registry) start(ctx context.Context, e *Entry, memory *Memory, open func() (*history.Run, error)) (err error) {
	g.whileSeized(e, func() bool {
		held, release, holdErr := g.Hold(ctx, e.name)
		if err = holdErr; err != nil {
			return false
		}
		if e.Run, err = open(); err != nil {
			release()
			return false
		}
		e.Rounds, e.memory, e.users = round.NewTable(e.name, e.Run, g.Scratch), memory, 1
		g.keep(held, e, release)
		return true
	})
	return err
}

// AcquireUnconfirmed is Acquire for a step, whose commit tells whether another server has taken the session over.
func (g *Registry) AcquireUnconfirmed(ctx context.Context, name string) (*Entry, error) {
	e, err := g.lookUp(ctx, name)
	if err != nil {
		return nil, err
	}
	if e.Run != nil && errors.Is(e.Run.Err(), store.ErrConflict) {
		g.whileSeized(e, func() bool { return g.unload(e) })
		return g.AcquireUnconfirmed(ctx, name)
	}
	if e.Run != nil {
		defer g.mu.Unlock()
		g.wake(e)
		e.users++
		return e, nil
	}
	memory := g.NewMemory()
	memory.stored = true
	err = g.start(ctx, e, memory, func() (*history.Run, error) { return history.Open(name, memory.Pool, g.Options.Options) })
	if errors.Is(err, store.ErrNotFound) {
		return nil, NotFound(name)
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

// Create stores a new session, whose state is in the given memory, and takes that memory if it succeeds.
func (g *Registry) Create(ctx context.Context, name string, seed history.Seed, memory *Memory) (*Entry, error) {
	e, err := g.lookUp(ctx, name)
	if err != nil {
		return nil, err
	}
	if e.Run != nil {
		g.mu.Unlock()
		return nil, Exists(name)
	}
	memory.stored = true
	err = g.start(ctx, e, memory, func() (*history.Run, error) { return history.Create(name, seed, memory.Pool, g.Options.Options) })
	if errors.Is(err, store.ErrExists) {
		return nil, Exists(name)
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

// Release ends a use of the entry.
func (e *Entry) Release() {
	g := e.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if e.users--; e.users == 0 && e.seized == nil && g.entries[e.name] == e {
		e.idle = g.idle.PushBack(e)
	}
}

// unload closes a seized entry, and returns false for whileSeized.
func (g *Registry) unload(e *Entry) bool {
	if err := e.close(fault.Interrupted("session %q was unloaded", e.name), e.Run.Close); err != nil {
		g.Logger.Warn("could not close a session cleanly", "session", e.name, "error", err)
	}
	return false
}

func (e *Entry) close(cause error, closeRun func(error) error) error {
	defer e.disown()
	defer e.memory.Close()
	defer e.Rounds.Close(cause)
	return closeRun(cause)
}

// Close saves and closes every session. No call may be in progress.
func (g *Registry) Close() error {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.unloading.Wait()
	g.mu.Lock()
	entries := slices.Collect(maps.Values(g.entries))
	for _, e := range entries {
		g.wake(e)
	}
	g.mu.Unlock()
	var errs []error
	for _, e := range entries {
		errs = append(errs, e.close(fault.ErrStopping, e.Run.Close))
	}
	g.Scratch.Trim()
	g.copies.Trim()
	return errors.Join(errs...)
}
