package machine

import (
	"time"

	"github.com/optstate/optstate/server/internal/round/settings"
)

const (
	longestInterval  = 5 * time.Second
	shortestInterval = 10 * time.Millisecond
	// reconnection is the interval that is assumed for a worker that has not been heard since the machine was made.
	reconnection = time.Second
)

// pulse is what has been heard of a worker.
type pulse struct {
	heard time.Time
	// interval is how often it was told to send heartbeats, and beats says that it has sent one.
	interval time.Duration
	beats    bool
	// since is when it last began to send, or was answered.
	since time.Time
}

// pulseOf returns a pulse that may be changed.
func (m *Machine) pulseOf(worker string) *pulse {
	m.alarm.changed[worker] = true
	if m.pulses[worker] == nil {
		m.pulses[worker] = &pulse{}
	}
	return m.pulses[worker]
}

// Hear notes a sign of life, and reports whether the worker had been silent. Otherwise there is nothing to Decide.
func (m *Machine) Hear(now time.Time, worker string) bool {
	wasSilent := !now.Before(m.silentAt(worker))
	m.pulseOf(worker).heard = now
	return wasSilent
}

// Greet is Hear for a process that has just taken a worker's name. It returns when the first heartbeat is due.
func (m *Machine) Greet(now time.Time, worker string) time.Duration {
	*m.pulseOf(worker) = pulse{heard: now, since: now, interval: m.interval()}
	return m.interval()
}

// Heartbeat is Hear, and also returns when the next is due.
func (m *Machine) Heartbeat(now time.Time, worker string) (interval time.Duration, wasSilent bool) {
	wasSilent = m.Hear(now, worker)
	p := m.pulses[worker]
	p.interval, p.beats = m.interval(), true
	return p.interval, wasSilent
}

func (m *Machine) interval() time.Duration {
	return max(shortestInterval, min(settings.WorkerTimeout(m.session.Rounds)/4, longestInterval))
}

// silentAt returns when a worker falls silent, unless it is heard before. A timeout that has just been lowered does
// not catch a worker that keeps to the interval that it knows.
func (m *Machine) silentAt(worker string) time.Time {
	timeout, p := settings.WorkerTimeout(m.session.Rounds), m.pulses[worker]
	switch {
	case p == nil || p.heard.IsZero():
		return m.born.Add(max(timeout, 2*reconnection))
	case timeout == settings.Never && p.beats:
		return p.heard.Add(settings.DefaultWorkerTimeout)
	default:
		return p.heard.Add(max(timeout, 2*p.interval))
	}
}

// census counts the workers that a round could have.
type census struct {
	// present have joined and not left. alive are those of them that are in the round or not silent.
	present, alive int
	// unnamed are expected, and have not joined.
	unnamed int
}

func (m *Machine) census(now time.Time) census {
	var c census
	for worker, member := range m.session.Members {
		if !isPresent(member) {
			continue
		}
		c.present++
		if m.in[worker] != nil || now.Before(m.silentAt(worker)) {
			c.alive++
		}
	}
	c.unnamed = max(0, m.seats()-c.present)
	return c
}

// seats is how many workers a session that is not elastic has, without those that left.
func (m *Machine) seats() int { return int(m.session.Rounds.GetWorkers()) - m.session.Vacancies }

// expected returns how many contributions a round waits for, as long as it has the time.
func (m *Machine) expected(now time.Time) int {
	switch rounds := m.session.Rounds; {
	case settings.IsElastic(rounds):
		return m.census(now).alive
	case settings.WorkerTimeout(rounds) == settings.Never:
		return m.seats()
	default:
		c := m.census(now)
		return min(m.seats(), c.alive+c.unnamed)
	}
}
