package registry

import (
	"context"
	"errors"

	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// NewMemoryFor is NewMemory for a session that is being created. A saved state goes to the store as it is built.
func (g *Registry) NewMemoryFor(name string) *Memory {
	m := g.NewMemory()
	m.NewShelf = func() (*parts.Shelf, error) {
		log, err := g.Store.Create(name)
		if err != nil {
			return nil, err
		}
		return parts.NewShelf(log), nil
	}
	return m
}

// closeUnusedLog ends the log of a session whose creation was given up before it was tried.
func (m *Memory) closeUnusedLog() {
	if m.NewShelf != nil && m.Shelf != nil {
		m.NewShelf = nil
		_ = m.Shelf.Log().Close() // If this fails, the next start removes its files.
	}
}

// Visit returns a pool that has a session's shelf, until leave. On a shared store the session stays with its owner.
func (g *Registry) Visit(ctx context.Context, name string) (pool *state.Pool, leave func(), err error) {
	shared, isShared := g.Store.(store.SharedStore)
	if !isShared {
		entry, err := g.Acquire(ctx, name)
		if err != nil {
			return nil, nil, err
		}
		return entry.Run.Pool(), entry.Release, nil
	}
	if err := fault.CheckName("session", name); err != nil {
		return nil, nil, err
	}
	objects, err := shared.Objects(name)
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil, NotFound(name)
	} else if err != nil {
		return nil, nil, err
	}
	memory := g.NewMemory()
	memory.Shelf = parts.Visit(objects)
	return memory.Pool, memory.Close, nil
}
