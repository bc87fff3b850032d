package machine

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// Standing says why a contribution cannot count, in the fields of Verdict that have the same names.
type Standing struct {
	Repeat  bool
	Outcome pb.Outcome
	Reason  string
	Err     error
}

// Good reports whether nothing speaks against the contribution.
func (s Standing) Good() bool { return s == Standing{} }

// Standing judges a header by itself. A contribution that cannot count now never will.
func (s Session) Standing(header *pb.StepHeader) Standing {
	member, current := s.Members[header.GetWorker()], s.Position.GetStep()
	repeat, err := s.Applied(header.GetId())
	if repeat || err != nil {
		return Standing{Repeat: repeat, Err: err}
	}
	if !s.MayUse(header.GetWorker(), header.GetId().GetWriter()) {
		return Standing{Err: Displaced(header.GetWorker())}
	}
	claimed := &pb.Position{Step: max(header.GetStep(), current), Timeline: header.GetTimeline()}
	err = ledger.CheckPosition(s.Name, claimed, s.Position, s.TimelineCause)
	switch {
	case fault.Has(err, pb.Reason_REASON_TIMELINE_CHANGED) && header.GetFollowRewinds():
		reason := fmt.Sprintf("the session is on a new timeline (%s)", s.TimelineCause)
		return Standing{Outcome: pb.Outcome_OUTCOME_REWOUND, Reason: reason}
	case err != nil:
		return Standing{Err: err}
	case member.GetLast().GetOutcome() == pb.Outcome_OUTCOME_OUTLIER && sameRequest(member.GetLastId(), header.GetId()):
		return Standing{Outcome: pb.Outcome_OUTCOME_OUTLIER, Reason: member.GetLast().GetReason()}
	case current-header.GetStep() > uint64(s.Rounds.GetMaxStaleness()) || header.GetStep() < member.GetCountedStep():
		reason := fmt.Sprintf("its round had closed, and the session was at step %d", current)
		return Standing{Outcome: pb.Outcome_OUTCOME_LATE, Reason: reason}
	}
	return Standing{}
}

func sameRequest(a, b *pb.RequestId) bool { return a.GetWriter() != "" && proto.Equal(a, b) }

// judge answers a complete entry that cannot count, and reports whether it stays.
func (m *Machine) judge(now time.Time, e *Entry) bool {
	standing := m.session.Standing(e.Header)
	switch {
	case standing.Repeat:
		m.answer(now, Verdict{Entry: e, Repeat: true})
	case fault.Has(standing.Err, pb.Reason_REASON_TIMELINE_CHANGED):
		m.reject(now, e, pb.Outcome_OUTCOME_REWOUND, standing.Err)
	case standing.Err != nil:
		m.answer(now, Verdict{Entry: e, Err: standing.Err})
	case !standing.Good():
		m.leaveOut(now, e, standing.Outcome, standing.Reason)
	case !isPresent(m.session.Members[e.worker()]):
		m.reject(now, e, pb.Outcome_OUTCOME_WITHDRAWN, Gone(e.worker()))
	}
	return e.phase != answered
}

var errReplaced = fault.Interrupted("the same worker sent a newer contribution")

func (m *Machine) admit(now time.Time, e *Entry) {
	if !m.judge(now, e) {
		return
	}
	if err := m.checkRequest(e); err != nil {
		m.answer(now, Verdict{Entry: e, Err: err})
		return
	}
	if !m.agreeOnHyperparameters(now, e) {
		return
	}
	if len(m.in) == 0 {
		m.opened = e.completed
	}
	if earlier := m.in[e.worker()]; earlier != nil {
		m.answer(now, Verdict{Entry: earlier, Err: errReplaced})
	}
	m.remove(e)
	e.phase = admitted
	m.in[e.worker()] = e
	m.alarm.changed[e.worker()] = true
}

// checkRequest keeps the receipts of one round apart.
func (m *Machine) checkRequest(e *Entry) error {
	id := e.Header.GetId()
	if id.GetWriter() == "" {
		return nil
	}
	for worker, other := range m.in {
		earlier := other.Header.GetId()
		switch {
		case id.GetWriter() != earlier.GetWriter():
		case worker != e.worker():
			return fault.Invalid("worker %q: its writer id is also that of worker %q; give each worker its own",
				e.worker(), worker)
		case id.GetNumber() < earlier.GetNumber(), sameRequest(id, earlier) && e.fingerprint != other.fingerprint:
			return fault.New(pb.Reason_REASON_REQUEST_REUSED, "worker %q: request %d is already in the round, with "+
				"other content or a higher number; give a new request a new number", worker, id.GetNumber())
		}
	}
	return nil
}

// agreeOnHyperparameters reports whether an entry stays. Where it and the admitted ones disagree, the side that
// differs from the session is refused, and the newcomer if both do.
func (m *Machine) agreeOnHyperparameters(now time.Time, e *Entry) bool {
	var other *Entry // The admitted ones agree among themselves.
	for worker, candidate := range m.in {
		if worker != e.worker() {
			other = candidate
			break
		}
	}
	if other == nil || m.differences(other.Header, e.Header) == "" {
		return true
	}
	if m.differences(nil, e.Header) != "" {
		m.reject(now, e, pb.Outcome_OUTCOME_REFUSED, m.disagreement(e, other))
		return false
	}
	for _, differing := range inNameOrder(m.in) {
		if differing.worker() != e.worker() {
			m.reject(now, differing, pb.Outcome_OUTCOME_REFUSED, m.disagreement(differing, e))
		}
	}
	return true
}

func (m *Machine) disagreement(e, other *Entry) error {
	return fault.Invalid("worker %q: its hyperparameters are neither the session's nor those of the round's other "+
		"contributions, in which %s; every worker must make a change in the same round",
		e.worker(), m.differences(other.Header, e.Header)).With("worker", e.worker())
}

// differences says in words how the hyperparameters that two headers ask for differ.
func (m *Machine) differences(before, after *pb.StepHeader) string {
	if !setsHyperparameters(before) && !setsHyperparameters(after) {
		return ""
	}
	var words []string
	was, is := m.session.Groups(before), m.session.Groups(after)
	for i := range min(len(was), len(is)) {
		_, changes := state.Difference(was[i], is[i])
		words = append(words, changes...)
	}
	return strings.Join(words, ", ")
}

func setsHyperparameters(header *pb.StepHeader) bool {
	return header.GetHyperparameters() != nil || len(header.GetGroups()) > 0
}

func inNameOrder(entries map[string]*Entry) []*Entry {
	return slices.SortedFunc(maps.Values(entries), func(a, b *Entry) int {
		return strings.Compare(a.worker(), b.worker())
	})
}
