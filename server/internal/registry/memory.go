package registry

import (
	"cmp"
	"time"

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

	// The registry's lock guards the rest. charged is the sum of states and beside.
	charged, states int64
	beside          [state.Uses]int64
	closed          bool
	// stored is false while the session's first state is being received, and entry is nil until it is open.
	stored bool
	entry  *Entry
	// abandoned is closed if the call that is loading the session gives up.
	abandoned <-chan struct{}
	// waiting counts the requests for room that are in the queue, and waited is the time that they spent there.
	waiting int
	waited  time.Duration
	// since is when the session last went from idle to in use, or back.
	since time.Time
	turn  turn
	// leaving says that the session is being unloaded to make room.
	leaving bool
}

// NewMemory returns memory in which to build the state of a new session. Close it unless Create takes it.
func (g *Registry) NewMemory() *Memory {
	m := &Memory{registry: g, since: time.Now()}
	m.Pool = &state.Pool{
		Admit: m.admit,
		AdmitOverhead: func(use state.Use, bytes int64) error {
			return m.grow(&m.beside[use], bytes-sessionOverhead/8)
		},
		MaxTensors:    g.MaxTensors,
		MaxSavedBytes: g.MaxSessionBytes,
		Spill:         func(data []byte) (state.Spilled, error) { return g.Scratch.Spill(data) },
		Cache:         &g.copies,
	}
	return m
}

func (m *Memory) admit(stateBytes int64) error {
	if most := cmp.Or(m.registry.MaxSessionBytes, m.registry.MemoryBudget/2); stateBytes > most {
		return fault.Limit("the session's state would take %s, and this server's limit is %s; "+
			"raise --max-session-bytes and --memory-budget", size(stateBytes), size(most))
	}
	return m.grow(&m.states, 2*stateBytes+sessionOverhead)
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

// grow raises one part of the share, and waits for its turn if there is no room.
func (m *Memory) grow(part *int64, to int64) error {
	g := m.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	if to <= *part || m.closed {
		return nil
	}
	r := &request{memory: m, part: part, to: to}
	switch {
	case r.total() > g.MemoryBudget:
		return fault.Limit("the session needs %s of memory, and this server has %s for all; raise --memory-budget",
			size(r.total()), size(g.MemoryBudget))
	case g.fits(r) && (len(g.queue) == 0 || m.charged > 0):
		g.grant(r)
		return nil
	case m.leaving: // Others wait for it, so it must not wait for them.
		return g.noRoom(r)
	default:
		return g.await(r)
	}
}

// Close gives the share back.
func (m *Memory) Close() {
	m.closeUnusedLog()
	g := m.registry
	g.mu.Lock()
	defer g.mu.Unlock()
	g.charged -= m.charged
	m.charged, m.closed = 0, true
	delete(g.holders, m)
	g.serveQueue()
}

// Usage is how the budget is being used.
type Usage struct {
	Bytes, Loaded, Waiting int64
	// Unloaded counts the times that a session had to make room.
	Unloaded int64
}

func (g *Registry) Usage() Usage {
	g.mu.Lock()
	defer g.mu.Unlock()
	return Usage{Bytes: g.charged, Loaded: int64(len(g.entries)), Waiting: int64(len(g.queue)), Unloaded: g.unloaded}
}
