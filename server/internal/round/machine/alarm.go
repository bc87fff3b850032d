package machine

import (
	"time"

	"github.com/optstate/optstate/server/internal/round/settings"
)

// alarm is a moment before which time alone changes no decision. It is kept from one event to the next, since to look
// at every worker after each would make a round's work grow with the square of the workers.
type alarm struct {
	// at is zero if no such moment is in sight.
	at time.Time
	// known says that at holds for all workers but those in changed.
	known   bool
	changed map[string]bool
}

func (a *alarm) consider(now, moment time.Time) {
	if moment.After(now) && moment.Sub(now) < settings.Never/2 && (a.at.IsZero() || moment.Before(a.at)) {
		a.at = moment
	}
}

// nextAlarm returns a moment after now that is no later than the first at which a decision can turn out otherwise.
func (m *Machine) nextAlarm(now time.Time) time.Time {
	a := &m.alarm
	defer clear(a.changed)
	if len(m.in)+len(m.sending) == 0 {
		a.known = false
		return time.Time{}
	}
	staleWait := m.staleWait()
	considerWorker := func(worker string) {
		switch e := m.in[worker]; {
		case e != nil:
			a.consider(now, m.dueAt(e))
			if m.isStale(e) {
				a.consider(now, e.completed.Add(staleWait))
			}
		case isPresent(m.session.Members[worker]):
			a.consider(now, m.silentAt(worker))
		}
	}
	if a.known && (a.at.IsZero() || now.Before(a.at)) {
		for worker := range a.changed {
			considerWorker(worker)
		}
	} else {
		a.at, a.known = time.Time{}, true
		for worker := range m.session.Members {
			considerWorker(worker)
		}
	}
	if m.hasQuorum() {
		a.consider(now, m.opened.Add(settings.Deadline(m.session.Rounds)))
	}
	return a.at
}
