package registry

import (
	"github.com/dustin/go-humanize"

	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/session"
)

// sessionOverhead stands for what an open session holds beside its tensors.
const sessionOverhead = 128 << 10

// Memory is one session's pool, and its share of the budget: twice the largest state that it has held.
type Memory struct {
	*session.Pool
	registry *Registry
	// charged and closed are guarded by the registry's lock.
	charged int64
	closed  bool
}

// NewMemory returns memory in which to build the state of a new session. Close it unless Create takes it.
func (g *Registry) NewMemory() *Memory {
	m := &Memory{registry: g}
	m.Pool = &session.Pool{Admit: m.admit, Spill: func(data []byte) (session.Spilled, error) { return g.Scratch.Spill(data) }}
	return m
}

// admit makes room for a state by unloading idle sessions, least recently used first.
func (m *Memory) admit(stateBytes int64) error {
	g := m.registry
	if stateBytes > g.MaxSessionBytes {
		return fault.Limit("the session's state would take %s, and this server's limit is %s; raise --max-session-bytes and --memory-budget",
			humanize.IBytes(uint64(stateBytes)), humanize.IBytes(uint64(g.MaxSessionBytes)))
	}
	need := 2*stateBytes + sessionOverhead
	g.mu.Lock()
	defer g.mu.Unlock()
	for need > m.charged && !m.closed {
		if g.charged-m.charged+need <= g.MemoryBudget {
			g.charged, m.charged = g.charged-m.charged+need, need
		} else if !g.unloadOldest(m) {
			return fault.Limit("the session needs %s of memory, and sessions in use hold %s of this server's %s; try again when they are idle, or raise --memory-budget",
				humanize.IBytes(uint64(need)), humanize.IBytes(uint64(g.charged-m.charged)), humanize.IBytes(uint64(g.MemoryBudget)))
		}
	}
	return nil
}

// Close gives the share back.
func (m *Memory) Close() {
	g := m.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	g.charged, m.charged, m.closed = g.charged-m.charged, 0, true
}

// unloadOldest reports whether it unloaded a session. It needs the lock, and lets go of it meanwhile.
func (g *Registry) unloadOldest(except *Memory) bool {
	for element := g.idle.Front(); element != nil; element = element.Next() {
		e := element.Value.(*Entry)
		if e.memory == except {
			continue
		}
		g.seize(e)
		g.mu.Unlock()
		// Unloading must not lose steps that exist only in memory.
		err := e.Run.Save()
		if err == nil {
			g.unload(e)
		}
		g.mu.Lock()
		if err != nil {
			g.Logger.Warn("could not save an idle session, so it stays in memory", "session", e.name, "error", err)
		}
		g.letGo(e, err != nil)
		return err == nil
	}
	return false
}
