package machine

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/settings"
)

const (
	// mostWastedDrafts keeps a worker whose connection keeps breaking from making the others download again and again.
	mostWastedDrafts = 2
	// mostDraftEntries bounds the work of an event, after each of which a draft is checked.
	mostDraftEntries = 512
)

// Plan is one step's worth of entries. Its exported fields do not change, but for Records.
type Plan struct {
	From   *pb.Position
	Rounds *pb.Rounds
	// Parts is in the order of the workers' names.
	Parts []Part
	// Records has the record of each part, once the plan is sealed.
	Records []*pb.Contributor

	stage stage
	// usualNorm is what outliers were held against.
	usualNorm float64
}

type stage int

const (
	drafted stage = iota
	sealed
	abandoned
)

// Part is how one entry goes into the step.
type Part struct {
	Entry  *Entry
	Weight float64
	// Scale is the factor, at most 1, that keeps its gradients within the session's clip.
	Scale float64
	// Outlier says that it is left out.
	Outlier bool
}

func (m *Machine) planFor(now time.Time, entries []*Entry) *Plan {
	rounds := m.session.Rounds
	plan := &Plan{From: m.session.Position, Rounds: rounds, Parts: make([]Part, len(entries))}
	if rounds.GetOutlier() > 0 {
		plan.usualNorm = m.usualNorm(now, entries)
	}
	for i, e := range entries {
		part := Part{Entry: e, Weight: m.weightOf(e), Scale: 1}
		part.Outlier = plan.usualNorm > 0 && e.norm > rounds.GetOutlier()*plan.usualNorm
		if clip := rounds.GetClip(); clip > 0 && e.norm > clip && !part.Outlier {
			part.Scale = clip / e.norm
		}
		plan.Parts[i] = part
	}
	return plan
}

func statedWeight(header *pb.StepHeader) float64 {
	if header.Weight == nil {
		return 1
	}
	return header.GetWeight()
}

func (m *Machine) weightOf(e *Entry) float64 {
	if most := m.session.Rounds.GetMaxWeight(); most > 0 {
		return min(statedWeight(e.Header), most)
	}
	return statedWeight(e.Header)
}

func (p *Plan) equals(other *Plan) bool {
	return other != nil && slices.Equal(p.Parts, other.Parts) &&
		proto.Equal(p.From, other.From) && proto.Equal(p.Rounds, other.Rounds)
}

// seal closes the round with the admitted entries, unless a draft of something else must end first.
func (m *Machine) seal(now time.Time) {
	plan := m.planFor(now, inNameOrder(m.in))
	if m.plan == nil {
		m.plan, m.decided.Start = plan, plan
	} else if !m.plan.equals(plan) {
		m.abandonDraft()
		return
	}
	m.plan.stage, m.plan.usualNorm, m.decided.Seal = sealed, plan.usualNorm, m.plan
	for _, part := range m.plan.Parts {
		m.plan.Records = append(m.plan.Records, m.recordOf(part, plan.usualNorm))
	}
}

// draft starts the plan that the round is heading for, or gives up one that it no longer is.
func (m *Machine) draft(now time.Time) {
	var plan *Plan
	if entries := m.foreseeable(now); entries != nil {
		plan = m.planFor(now, entries)
	}
	switch {
	case m.plan != nil && !m.plan.equals(plan):
		m.abandonDraft()
	case m.plan == nil && plan != nil && m.wasted < mostWastedDrafts:
		m.plan, m.decided.Start = plan, plan
	}
}

// foreseeable returns the entries that will close the round if all goes well, or nil if that is not known yet.
func (m *Machine) foreseeable(now time.Time) []*Entry {
	rounds := m.session.Rounds
	quorum := settings.Quorum(rounds)
	begun := len(m.in) + len(m.sending)
	if begun < quorum || begun > mostDraftEntries || begun < m.expected(now) {
		return nil
	}
	if !hasEarly(m.sending) && !hasEarly(m.in) {
		return nil
	}
	all := maps.Clone(m.in)
	needsNorms := rounds.GetClip() > 0 || rounds.GetOutlier() > 0
	for worker, e := range m.sending {
		usable := m.session.Standing(e.Header).Good() && (e.hasNorm || !needsNorms)
		if all[worker] == nil && usable && now.Before(m.silentAt(worker)) {
			all[worker] = e
		}
	}
	waitsForAll := len(all) == quorum || settings.Deadline(rounds) > 0 && len(all) == m.expected(now)
	if len(all) < max(quorum, m.expected(now)) || !waitsForAll {
		return nil
	}
	entries := inNameOrder(all)
	disagrees := func(e *Entry) bool { return m.differences(entries[0].Header, e.Header) != "" }
	isEarly := func(e *Entry) bool { return e.Early }
	if !slices.ContainsFunc(entries, isEarly) || slices.ContainsFunc(entries, disagrees) {
		return nil
	}
	return entries
}

func hasEarly(entries map[string]*Entry) bool {
	for _, e := range entries {
		if e.Early {
			return true
		}
	}
	return false
}

func (m *Machine) abandonDraft() {
	if m.Drafting() {
		m.plan.stage, m.decided.Abandon = abandoned, m.plan
	}
}

// Wasted ends the plan without a step. Its entries stay, and the round goes on.
func (m *Machine) Wasted() {
	m.wasted++
	if m.plan.stage != abandoned { // It failed by itself, and so would the next.
		m.wasted = mostWastedDrafts
	}
	m.plan = nil
}

// Failed ends a sealed plan that could not be stored.
func (m *Machine) Failed(now time.Time, cause error) {
	for _, part := range m.plan.Parts {
		if fault.Has(cause, pb.Reason_REASON_ROUND_DISCARDED) {
			m.reject(now, part.Entry, pb.Outcome_OUTCOME_REFUSED, cause)
		} else {
			m.answer(now, Verdict{Entry: part.Entry, Err: cause})
		}
	}
	m.plan, m.wasted = nil, 0
}

// Stored ends a sealed plan that has become a step. The session must be observed anew before the next Decide.
func (m *Machine) Stored(now time.Time, summary *pb.StepSummary) {
	for i, part := range m.plan.Parts {
		verdict := Verdict{Entry: part.Entry, Outcome: m.plan.Records[i].GetOutcome(), Plan: m.plan}
		if part.Outlier {
			verdict.Notice = notice(part.Entry, m.plan.Records[i].GetReason())
		}
		m.answer(now, verdict)
	}
	m.remember(summary)
	m.plan, m.wasted = nil, 0
}

func notice(e *Entry, reason string) string {
	return fmt.Sprintf("the contribution of worker %q for step %d did not count: %s",
		e.worker(), e.Header.GetStep(), reason)
}
