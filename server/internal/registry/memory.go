package registry

import (
	"github.com/dustin/go-humanize"

	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// sessionOverhead stands for what an open session holds beside its tensors, a small description and round included.
const sessionOverhead = 128 << 10

// Memory is one session's pool, and its share of the budget: twice the largest state that it has held, and
// the most that it has held beside that.
type Memory struct {
	*state.Pool
	registry *Registry
	// The registry's lock guards the rest. stored is false while the session's first state is being received.
	stored bool
	// charged is the sum of states and beside.
	charged, states int64
	beside          [state.Uses]int64
	closed          bool
}

// NewMemory returns memory in which to build the state of a new session. Close it unless Create takes it.
func (g *Registry) NewMemory() *Memory {
	m := &Memory{registry: g}
	m.Pool = &state.Pool{Admit: m.admit, Cache: &g.copies, Spill: func(data []byte) (state.Spilled, error) { return g.Scratch.Spill(data) }}
	m.MaxTensors = g.MaxTensors
	m.AdmitBeside = func(use state.Use, bytes int64) error { return m.grow(&m.beside[use], bytes-sessionOverhead/8) }
	return m
}

// admit makes room for a state by unloading idle sessions, least recently used first.
func (m *Memory) admit(stateBytes int64) error {
	g := m.registry
	if stateBytes > g.MaxSessionBytes {
		return fault.Limit("the session's state would take %s, and this server's limit is %s; raise --max-session-bytes and --memory-budget",
			humanize.IBytes(uint64(stateBytes)), humanize.IBytes(uint64(g.MaxSessionBytes)))
	}
	return m.grow(&m.states, 2*stateBytes+sessionOverhead)
}

// grow raises one part of the share.
func (m *Memory) grow(part *int64, to int64) error {
	g := m.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	for to > *part && !m.closed {
		more := to - *part
		if g.charged+more <= g.MemoryBudget {
			g.charged, m.charged, *part = g.charged+more, m.charged+more, to
			break
		}
		need := m.charged + more
		if need > g.MemoryBudget {
			return fault.Limit("the session needs %s of memory, and this server has %s for all; raise --memory-budget",
				humanize.IBytes(uint64(need)), humanize.IBytes(uint64(g.MemoryBudget)))
		}
		// One that another waits to unload must not wait for any in turn.
		if g.leaving[m] != nil || !g.unloadOldest(m) && !g.awaitLeaving() {
			refuse := fault.Limit
			if m.stored { // A run that is under way waits for room, which others have only borrowed.
				refuse = fault.Busy
			}
			return refuse("the session needs %s of memory, and sessions in use hold %s of this server's %s; try again when they are idle, or raise --memory-budget",
				humanize.IBytes(uint64(need)), humanize.IBytes(uint64(g.charged-m.charged)), humanize.IBytes(uint64(g.MemoryBudget)))
		}
	}
	return nil
}

// Usage is how the budget is being used.
type Usage struct {
	Bytes, Loaded int64
	// Unloaded counts the times that a session had to make room.
	Unloaded int64
}

func (g *Registry) Usage() Usage {
	g.mu.Lock()
	defer g.mu.Unlock()
	return Usage{Bytes: g.charged, Loaded: int64(len(g.entries)), Unloaded: g.unloaded}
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
		g.leaving[e.memory] = e.seized
		g.mu.Unlock()
		// Unloading must not lose steps that exist only in memory.
		err := e.Run.Save()
		if err == nil {
			g.unload(e)
		}
		g.mu.Lock()
		if delete(g.leaving, e.memory); err != nil {
			g.Logger.Warn("could not save an idle session, so it stays in memory", "session", e.name, "error", err)
		} else {
			g.unloaded++
		}
		g.letGo(e, err != nil)
		return err == nil
	}
	return false
}

// awaitLeaving reports whether it waited for a session that another call was unloading, whose room may be enough for
// both. It needs the lock, and lets go of it meanwhile.
func (g *Registry) awaitLeaving() bool {
	for _, left := range g.leaving {
		g.mu.Unlock()
		<-left
		g.mu.Lock()
		return true
	}
	return false
}
