package registry

import (
	"context"
	"errors"

	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

// Acquire opens a session, whose state in memory is then known to be current.
func (g *Registry) Acquire(ctx context.Context, name string) (*Entry, error) {
	for again := true; ; again = false {
		e, err := g.AcquireUnconfirmed(ctx, name)
		if err != nil {
			return nil, err
		}
		err = e.Run.Confirm()
		if err == nil {
			return e, nil
		}
		e.Release()
		if !again || !errors.Is(err, store.ErrConflict) {
			return nil, err
		}
	}
}

// Hold keeps a name on this node, if it is one of a fleet, until release. An open session is held.
func (g *Registry) Hold(ctx context.Context, name string) (held context.Context, release func(), err error) {
	if err := fault.CheckName("session", name); err != nil || g.Placement == nil {
		return context.Background(), func() {}, err
	}
	return g.Placement.Hold(ctx, name)
}

// keep ties a started entry to its hold.
func (g *Registry) keep(held context.Context, e *Entry, release func()) {
	stop := context.AfterFunc(held, func() { g.unloadIf(e.name, func(found *Entry) bool { return found == e }) })
	e.releaseName = func() {
		stop()
		release()
	}
}

// Offer leaves a session that nobody uses to whichever node has room for it.
func (g *Registry) Offer(name string) {
	if g.Placement != nil {
		g.unloadIf(name, func(e *Entry) bool { return e.Run != nil && e.users == 0 })
	}
}

func (g *Registry) unloadIf(name string, wanted func(*Entry) bool) {
	e, err := g.lookUp(context.Background(), name)
	if err != nil { // Close sees to it.
		return
	}
	if !wanted(e) {
		g.mu.Unlock()
		return
	}
	g.unloading.Add(1)
	defer g.unloading.Done()
	g.whileReserved(e, func() bool { return g.unload(e) })
}

// Save stores what the open sessions have only in memory, and logs what fails.
func (g *Registry) Save() {
	var entries []*Entry
	g.mu.Lock()
	for _, e := range g.entries {
		if e.reserved == nil && !g.closed {
			e.users++
			g.unloading.Add(1) // Close must wait for this.
			entries = append(entries, e)
		}
	}
	g.mu.Unlock()
	for _, e := range entries {
		if err := e.Run.Save(); err != nil {
			g.Logger.Warn("could not save a session", "session", e.name, "error", err)
		}
		e.Release()
		g.unloading.Done()
	}
}
