package machine

import (
	"math"
	"slices"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
)

// Session is the stored session at one moment. Nothing that it refers to may change.
type Session struct {
	Name          string
	Rounds        *pb.Rounds
	Position      *pb.Position
	TimelineCause string
	Members       map[string]*storagev1.Member
	// Vacancies is how many workers have left and not been replaced.
	Vacancies int
	// Applied reports whether a request has a receipt, and refuses one that is out of order.
	Applied func(*pb.RequestId) (bool, error)
	// Groups returns the hyperparameters that a header asks for. For nil, those are the session's own.
	Groups func(*pb.StepHeader) []*pb.Hyperparameters
}

// Entry is a contribution without its values.
type Entry struct {
	Header *pb.StepHeader
	// Early says that its worker can take an answer while it is still sending.
	Early bool

	phase       phase
	fingerprint uint64
	norm        float64
	hasNorm     bool
	completed   time.Time
}

type phase int

const (
	arriving phase = iota
	queued
	admitted
	answered
)

func (e *Entry) worker() string { return e.Header.GetWorker() }

// Verdict is what became of an entry. Exactly one of Outcome, Repeat and Err says so.
type Verdict struct {
	Entry   *Entry
	Outcome pb.Outcome
	// Repeat says that an earlier try of the request has counted.
	Repeat bool
	Err    error
	// Plan is set if the entry was part of a step that has been stored.
	Plan *Plan
	// Notice says why it did not count.
	Notice string
	// Record is set if the contribution belongs in the session's record, and no step has put it there.
	Record *pb.Contributor
}

// Decisions are what the caller must do.
type Decisions struct {
	Verdicts []Verdict
	// Start is to be computed. Seal, which may be the same, is then to be stored. Abandon is to be given up. Every
	// plan that was started must end in Stored, Failed or Wasted.
	Start, Seal, Abandon *Plan
	// Wake is when to call Decide again if nothing else happens. It is zero if time alone will change nothing.
	Wake time.Time
}

// Machine is one session's open round.
type Machine struct {
	session Session
	// moved says that the admitted entries have not been judged against this session yet.
	moved bool
	// names is the session's members in order, once they have been needed so.
	names  []string
	born   time.Time
	pulses map[string]*pulse
	alarm  alarm
	// past holds the recent rounds. openings goes further back, with only when each had its first contribution.
	past     []closedRound
	openings []time.Time

	// sending holds each worker's newest entry while it arrives, and in holds the admitted entries.
	sending, in map[string]*Entry
	queue       []*Entry
	// opened is when the first of the admitted entries was complete.
	opened time.Time

	plan *Plan
	// wasted counts the drafts of this round that came to nothing.
	wasted int
	pauses int

	decided Decisions
}

// New returns a machine that must Observe a session before anything else.
func New(now time.Time) *Machine {
	return &Machine{
		born: now, pulses: map[string]*pulse{}, alarm: alarm{changed: map[string]bool{}},
		sending: map[string]*Entry{}, in: map[string]*Entry{},
	}
}

// Observe tells the machine how the session now stands.
func (m *Machine) Observe(session Session) {
	m.session, m.moved, m.names = session, true, nil
	m.alarm.known = false
}

// Session returns what was last observed.
func (m *Machine) Session() Session { return m.session }

// Begin says that an entry's header has come. Complete, Refuse or BreakOff must follow.
func (m *Machine) Begin(now time.Time, e *Entry) {
	if stated := e.Header.GetNorm(); e.Header.Norm != nil && stated >= 0 && !math.IsInf(stated, 0) {
		e.norm, e.hasNorm = stated, true
	}
	m.sending[e.worker()] = e
	m.Hear(now, e.worker())
	m.pulses[e.worker()].since = now
}

// normTolerance is how far a stated norm may be from the measured one. Within it the stated norm stands, so that
// a draft does.
const normTolerance = 1e-3

// Complete says that all of an entry's values have come, and gives their norm and a hash of the request.
func (m *Machine) Complete(now time.Time, e *Entry, norm float64, fingerprint uint64) {
	if e.phase != arriving {
		return
	}
	norm = min(norm, math.MaxFloat64) // The squares of float64 gradients can overflow.
	if !e.hasNorm || math.Abs(e.norm-norm) > normTolerance*norm {
		e.norm, e.hasNorm = norm, true
	}
	m.remove(e)
	e.phase, e.fingerprint, e.completed = queued, fingerprint, now
	m.queue = append(m.queue, e)
	m.Hear(now, e.worker())
}

// Refuse ends an arriving entry that is at fault.
func (m *Machine) Refuse(now time.Time, e *Entry, cause error) {
	if e.phase == arriving {
		m.reject(now, e, pb.Outcome_OUTCOME_REFUSED, cause)
	}
}

// BreakOff ends an arriving entry whose rest will not come. It leaves no record, since a retry is to be expected.
func (m *Machine) BreakOff(now time.Time, e *Entry, cause error) {
	if e.phase == arriving {
		m.answer(now, Verdict{Entry: e, Err: cause})
	}
}

// Withdraw takes out a worker's complete entries, and reports whether there were any. The machine must be Idle.
func (m *Machine) Withdraw(now time.Time, worker string, cause error) bool {
	withdrawn := false
	for _, e := range m.complete() {
		switch {
		case e.worker() != worker:
		case m.session.Standing(e.Header).Repeat: // It was queued while an earlier try was being stored.
			m.answer(now, Verdict{Entry: e, Repeat: true})
		default:
			m.reject(now, e, pb.Outcome_OUTCOME_WITHDRAWN, cause)
			withdrawn = true
		}
	}
	return withdrawn
}

// Fail answers every complete entry with an error, unless a plan is sealed and must end first.
func (m *Machine) Fail(now time.Time, cause error) {
	if m.plan != nil && m.plan.stage == sealed {
		return
	}
	m.abandonDraft()
	for _, e := range m.complete() {
		m.answer(now, Verdict{Entry: e, Err: cause})
	}
}

// Pause keeps the machine from judging and planning until as many calls of Resume.
func (m *Machine) Pause() { m.pauses++ }

// Resume undoes one Pause.
func (m *Machine) Resume() { m.pauses-- }

// Idle reports whether every plan has ended.
func (m *Machine) Idle() bool { return m.plan == nil }

// Drafting reports whether a plan is waiting for entries to arrive.
func (m *Machine) Drafting() bool { return m.plan != nil && m.plan.stage == drafted }

// Decide acts on the events so far, and on the time.
func (m *Machine) Decide(now time.Time) Decisions {
	switch {
	case m.pauses > 0:
		m.abandonDraft()
	case m.Idle() || m.Drafting():
		m.review(now)
	}
	decided := m.decided
	m.decided = Decisions{}
	if m.pauses == 0 && (m.Idle() || m.Drafting()) {
		decided.Wake = m.nextAlarm(now)
	}
	return decided
}

func (m *Machine) review(now time.Time) {
	if m.moved {
		m.moved = false
		for _, e := range inNameOrder(m.in) {
			m.judge(now, e)
		}
	}
	for !m.closes(now) && len(m.queue) > 0 {
		m.admit(now, m.queue[0])
	}
	if m.closes(now) {
		m.seal(now)
		return
	}
	m.endOverdueWaits(now)
	m.draft(now)
}

func (m *Machine) complete() []*Entry { return append(inNameOrder(m.in), m.queue...) }

// remove takes an entry out of wherever its phase keeps it.
func (m *Machine) remove(e *Entry) {
	switch {
	case m.sending[e.worker()] == e:
		delete(m.sending, e.worker())
	case e.phase == admitted:
		delete(m.in, e.worker())
	case e.phase == queued:
		m.queue = slices.DeleteFunc(m.queue, func(other *Entry) bool { return other == e })
	}
}

func (m *Machine) answer(now time.Time, verdict Verdict) {
	e := verdict.Entry
	m.remove(e)
	e.phase = answered
	p := m.pulseOf(e.worker())
	p.since = now
	if !p.beats && !e.completed.IsZero() { // A worker without heartbeats could not be heard while it waited.
		p.heard = now
	}
	m.decided.Verdicts = append(m.decided.Verdicts, verdict)
}

func (m *Machine) reject(now time.Time, e *Entry, outcome pb.Outcome, cause error) {
	m.answer(now, Verdict{Entry: e, Err: cause, Record: m.record(e, outcome, cause.Error())})
}

// leaveOut sends an entry's worker on its way with the current state.
func (m *Machine) leaveOut(now time.Time, e *Entry, outcome pb.Outcome, reason string) {
	m.answer(now, Verdict{Entry: e, Outcome: outcome, Notice: notice(e, reason), Record: m.record(e, outcome, reason)})
}
