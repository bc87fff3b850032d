package machine

import (
	"slices"
	"strings"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/settings"
)

// A stale contribution waits for the quorum for this many usual rounds, and at least leastStaleWait.
const (
	staleRounds    = 4
	leastStaleWait = 5 * time.Second
)

func (m *Machine) hasQuorum() bool {
	return len(m.in) > 0 && len(m.in) >= settings.Quorum(m.session.Rounds)
}

func (m *Machine) closes(now time.Time) bool {
	return m.hasQuorum() && (!now.Before(m.closesBy()) || len(m.in) >= m.expected(now))
}

// closesBy returns when a round that has its quorum stops waiting for more.
func (m *Machine) closesBy() time.Time {
	first := m.opened.Add(settings.Deadline(m.session.Rounds))
	for _, e := range m.in {
		if due := m.dueAt(e); due.Before(first) {
			first = due
		}
	}
	return first
}

func (m *Machine) dueAt(e *Entry) time.Time {
	return e.completed.Add(settings.WaitFor(m.session.Rounds, e.Header))
}

func (m *Machine) isStale(e *Entry) bool { return e.Header.GetStep() < m.session.Position.GetStep() }

// endOverdueWaits lets go of the entries that have waited long enough in a round below its quorum.
//
// The worker of a stale entry has not seen the current step, which may be the last of the training: then the others
// will never come, whether they have left, died or merely stopped. So it is sent on with that step once no round
// can come together, or none has for much longer than usual.
func (m *Machine) endOverdueWaits(now time.Time) {
	if m.hasQuorum() {
		return
	}
	var stale, overdue []*Entry
	for _, e := range m.in {
		if m.isStale(e) {
			stale = append(stale, e)
		} else if !now.Before(m.dueAt(e)) {
			overdue = append(overdue, e)
		}
	}
	if len(overdue) > 0 {
		err := m.belowQuorum(now)
		for _, e := range sortedByName(overdue) {
			m.reject(now, e, pb.Outcome_OUTCOME_WITHDRAWN, err)
		}
	}
	if len(stale) == 0 {
		return
	}
	c := m.census(now)
	hopeless := c.alive+c.unnamed < settings.Quorum(m.session.Rounds)
	wait := m.staleWait()
	for _, e := range sortedByName(stale) {
		if hopeless || !now.Before(m.dueAt(e)) || !now.Before(e.completed.Add(wait)) {
			m.leaveOut(now, e, pb.Outcome_OUTCOME_LATE, "its round had closed, and no later one came together")
		}
	}
}

func (m *Machine) staleWait() time.Duration {
	return max(leastStaleWait, staleRounds*min(m.usualDuration(), settings.Never/staleRounds))
}

func sortedByName(entries []*Entry) []*Entry {
	slices.SortFunc(entries, func(a, b *Entry) int { return strings.Compare(a.worker(), b.worker()) })
	return entries
}

func (m *Machine) belowQuorum(now time.Time) error {
	const mostNames = 16 // gRPC carries an error in its trailers, which must stay small.
	round := m.Round(now)
	missing := round.GetMissing()[:min(mostNames, len(round.GetMissing()))]
	return fault.New(pb.Reason_REASON_BELOW_QUORUM, "wait_for has passed, and the contribution was taken back. %s",
		round.GetAdvice()).With("contributed", len(m.in)).With("quorum", round.GetQuorum()).
		With("missing", strings.Join(missing, ","))
}
