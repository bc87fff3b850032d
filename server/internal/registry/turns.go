package registry

import (
	"context"
	"slices"
	"time"

	"github.com/optstate/optstate/server/internal/fault"
)

// Sessions that do not fit in memory together take turns. Requests for room wait in a queue, and a loaded session
// keeps its room for several times as long as a swap costs, so that swapping stays a small share of the work.
// Everything in this file needs the registry's lock.

const (
	// A turn lasts for this many swaps, which then cost a sixth of the work.
	turnSwaps = 6
	// A pause of this many swaps ends a turn early, since others can use the room meanwhile.
	pauseSwaps = 2
	// stuckAfter is the least time for which a session must be in use before the queue stops counting on its room.
	stuckAfter = time.Second
)

// turn is a session's stay in memory.
type turn struct {
	began time.Time
	// swap is about what it costs to unload the session and load it again.
	swap time.Duration
	// extended is set if the session could not be saved, and so has to stay until then.
	extended time.Time
}

// request asks to raise one part of a session's share.
type request struct {
	memory *Memory
	part   *int64
	to     int64
	answer chan error
	// blocked is since when the request has needed room that is stuck.
	blocked time.Time
}

func (r *request) more() int64  { return max(0, r.to-*r.part) }
func (r *request) total() int64 { return r.memory.charged + r.more() }

func (g *Registry) fits(r *request) bool { return g.charged+r.more() <= g.MemoryBudget }

func (g *Registry) grant(r *request) {
	if m, more := r.memory, r.more(); !m.closed {
		g.charged += more
		m.charged += more
		*r.part += more
		g.holders[m] = struct{}{}
	}
}

func (g *Registry) noRoom(r *request) error {
	refuse := fault.Limit
	if r.memory.stored { // A run that is under way waits for room, which others have only borrowed.
		refuse = fault.Busy
	}
	return refuse("the session needs %s of memory, and sessions in use hold %s of this server's %s; "+
		"try again when they are idle, or raise --memory-budget",
		size(r.total()), size(g.charged-r.memory.charged), size(g.MemoryBudget))
}

// await queues a request, and lets go of the lock until it is answered.
func (g *Registry) await(r *request) (err error) {
	m, began, place := r.memory, time.Now(), len(g.queue)
	if m.charged > 0 { // Those ahead might be waiting for what it holds.
		place = 0
	}
	r.answer = make(chan error, 1)
	g.queue = slices.Insert(g.queue, place, r)
	m.waiting++
	g.serveQueue()

	abandoned := m.abandoned
	g.mu.Unlock()
	select {
	case err = <-r.answer:
	case <-abandoned:
		err = context.Canceled
	}
	g.mu.Lock()
	if i := slices.Index(g.queue, r); i >= 0 {
		g.answer(i, err)
		g.serveQueue()
	}
	m.waited += time.Since(began)
	return err
}

func (g *Registry) answer(place int, err error) {
	r := g.queue[place]
	g.queue = slices.Delete(g.queue, place, place+1)
	r.memory.waiting--
	if r.memory.entry == nil {
		r.memory.since = time.Now()
	}
	r.answer <- err
}

// serveQueue grants requests in order, and unloads sessions for the first that does not fit. It passes over one
// that depends on sessions that are stuck, and refuses it after MaxWait.
func (g *Registry) serveQueue() {
	for place := 0; place < len(g.queue); {
		r := g.queue[place]
		if g.closed {
			g.answer(place, fault.ErrStopping)
			continue
		}
		if g.fits(r) {
			g.grant(r)
			g.answer(place, nil)
			continue
		}
		now := time.Now()
		if g.makeRoom(r, now) {
			r.blocked = time.Time{}
			return
		}
		if r.blocked.IsZero() {
			r.blocked = now
		}
		if deadline := r.blocked.Add(g.MaxWait); now.Before(deadline) {
			g.serveQueueAt(deadline)
			place++
		} else {
			g.answer(place, g.noRoom(r))
		}
	}
}

// makeRoom unloads sessions whose turns are over, least recently used first. It reports whether enough room is
// to be expected.
func (g *Registry) makeRoom(r *request, now time.Time) bool {
	var ready []*Memory
	var expected int64
	missing := g.charged + r.more() - g.MemoryBudget
	for m := range g.holders {
		if m.leaving {
			missing -= m.charged
			continue
		}
		if m.waiting > 0 {
			continue
		}
		if now.Before(m.turn.extended) {
			g.serveQueueAt(m.turn.extended)
			continue
		}
		switch due := m.due(); {
		case m.stored && (m.entry == nil || m.entry.reserved != nil): // It is being loaded, deleted or handed over.
			expected += m.charged
		case now.Before(due):
			expected += m.charged
			g.serveQueueAt(due)
		case m.isIdle():
			expected += m.charged
			ready = append(ready, m)
		}
	}
	if expected < missing {
		return false
	}
	slices.SortFunc(ready, func(a, b *Memory) int { return a.since.Compare(b.since) })
	for ; missing > 0 && len(ready) > 0; ready = ready[1:] {
		missing -= ready[0].charged
		g.evict(ready[0].entry)
	}
	return true
}

func (m *Memory) isIdle() bool {
	return m.entry != nil && m.entry.users == 0 && m.entry.reserved == nil
}

// due returns when an idle session's turn is over, or when one that is in use counts as stuck.
func (m *Memory) due() time.Time {
	length := turnSwaps * m.turn.swap
	if !m.isIdle() {
		return m.since.Add(max(stuckAfter, length))
	}
	return slices.MinFunc([]time.Time{m.turn.began.Add(length), m.since.Add(pauseSwaps * m.turn.swap)},
		time.Time.Compare)
}

func (g *Registry) serveQueueAt(when time.Time) {
	if g.alarmAt.IsZero() || when.Before(g.alarmAt) {
		g.alarmAt = when
		g.alarm.Reset(time.Until(when))
	}
}

func (g *Registry) onAlarm() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.alarmAt = time.Time{}
	g.serveQueue()
}

// evict begins to unload an idle session.
func (g *Registry) evict(e *Entry) {
	g.reserve(e)
	e.memory.leaving = true
	g.unloading.Go(func() {
		began := time.Now()
		err := e.Run.Save() // Unloading must not lose steps that exist only in memory.
		if err == nil {
			g.unload(e)
		} else {
			g.Logger.Warn("could not save an idle session, so it stays in memory", "session", e.name, "error", err)
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		if err == nil {
			g.unloaded++
			g.lastUnload = time.Since(began)
		} else {
			e.memory.leaving = false
			e.memory.turn.extended = time.Now().Add(g.MaxWait + stuckAfter)
		}
		g.unreserve(e, err != nil)
	})
}
