package machine

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
)

const (
	maxReasonBytes = 300
	// maxMetricBytes is for the metrics of all workers of a round together, so that a summary fits a message.
	maxMetricBytes = 512 << 10
	// maxUnlisted is how many of one worker's contributions that did not count are listed with one step.
	maxUnlisted = 8
)

func (m *Machine) record(e *Entry, outcome pb.Outcome, reason string) *pb.Contributor {
	if len(reason) > maxReasonBytes {
		reason = strings.ToValidUTF8(reason[:maxReasonBytes], "") + "…"
	}
	share := maxMetricBytes / max(1, len(m.session.Members))
	if outcome != pb.Outcome_OUTCOME_COUNTED && outcome != pb.Outcome_OUTCOME_OUTLIER {
		share /= maxUnlisted
	}
	record := &pb.Contributor{
		Worker: e.worker(), Weight: m.weightOf(e), Step: e.Header.GetStep(), Outcome: outcome, Reason: reason,
		InnerSteps: e.Header.GetInnerSteps(), Norm: e.norm,
		Metrics: metricsWithin(e.Header.GetMetrics(), share),
	}
	if !e.completed.IsZero() {
		record.Lateness = durationpb.New(m.lateness(e))
	}
	return record
}

func (m *Machine) recordOf(part Part, usualNorm float64) *pb.Contributor {
	e := part.Entry
	if part.Outlier {
		record := m.record(e, pb.Outcome_OUTCOME_OUTLIER, fmt.Sprintf("its norm, %.4g, is over %g times the usual %.4g",
			e.norm, m.session.Rounds.GetOutlier(), usualNorm))
		record.UsualNorm = usualNorm
		return record
	}
	var bounds []string
	if part.Scale < 1 {
		bounds = append(bounds, fmt.Sprintf("its norm was clipped to %g", m.session.Rounds.GetClip()))
	}
	if stated := statedWeight(e.Header); stated > part.Weight {
		bounds = append(bounds, fmt.Sprintf("its weight was lowered from %g", stated))
	}
	return m.record(e, pb.Outcome_OUTCOME_COUNTED, strings.Join(bounds, ", and "))
}

// metricsWithin returns the metrics that come first by name and fit into a number of bytes.
func metricsWithin(metrics map[string]float64, bytes int) map[string]float64 {
	const overhead = 16
	if len(metrics) == 0 {
		return nil
	}
	kept := map[string]float64{}
	for _, name := range slices.Sorted(maps.Keys(metrics)) {
		bytes -= len(name) + overhead
		if bytes >= 0 {
			kept[name] = metrics[name]
		}
	}
	return kept
}

// Account gathers changes to the records of a session's members.
type Account struct {
	Session Session
	// Changed holds the members to store, and Forgotten those to drop.
	Changed   map[string]*storagev1.Member
	Forgotten []string
}

// NewAccount returns an account with no changes.
func NewAccount(session Session) *Account {
	return &Account{Session: session, Changed: map[string]*storagev1.Member{}}
}

// member returns a member that may be changed.
func (a *Account) member(worker string) *storagev1.Member {
	if a.Changed[worker] == nil {
		a.Changed[worker] = &storagev1.Member{}
		proto.Merge(a.Changed[worker], a.Session.Members[worker])
	}
	return a.Changed[worker]
}

// Enter adds a record that no step has stored. That of a retry is entered once.
func (a *Account) Enter(id *pb.RequestId, record *pb.Contributor) {
	known := a.Changed[record.GetWorker()]
	if known == nil {
		known = a.Session.Members[record.GetWorker()]
	}
	if known == nil || sameRequest(known.GetLastId(), id) && known.GetLast().GetOutcome() == record.GetOutcome() {
		return
	}
	member := a.tally(id, record)
	member.Unlisted = append(member.Unlisted[max(0, len(member.Unlisted)+1-maxUnlisted):], record)
}

func (a *Account) tally(id *pb.RequestId, record *pb.Contributor) *storagev1.Member {
	member := a.member(record.GetWorker())
	member.Last, member.LastId = record, id
	if record.GetOutcome() == pb.Outcome_OUTCOME_COUNTED {
		member.Counted++
		member.InnerSteps += record.GetInnerSteps()
	} else {
		member.LeftOut++
	}
	return member
}

// Close enters a sealed plan, and returns the summary of its step with all records that no earlier one has.
func (a *Account) Close(plan *Plan) *pb.StepSummary {
	summary := &pb.StepSummary{}
	for worker, member := range a.Session.Members {
		if len(member.GetUnlisted()) > 0 {
			a.member(worker)
		}
	}
	for _, worker := range slices.Sorted(maps.Keys(a.Changed)) {
		member := a.Changed[worker]
		summary.LeftOut = append(summary.LeftOut, member.GetUnlisted()...)
		member.Unlisted = nil
	}
	for i, part := range plan.Parts {
		member := a.tally(part.Entry.Header.GetId(), plan.Records[i])
		if part.Outlier {
			summary.LeftOut = append(summary.LeftOut, plan.Records[i])
		} else {
			member.CountedStep = plan.From.GetStep() + 1
			summary.Contributors = append(summary.Contributors, plan.Records[i])
		}
	}
	return summary
}
