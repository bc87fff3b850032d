package history

import (
	"cmp"
	"crypto/rand"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// maxWriters is how many writers' receipts are sure to be kept. An older writer's repeat of a step is still
	// refused, as stale.
	maxWriters     = 10_000
	maxWriterBytes = 128
	recentSteps    = 256

	// MaxMetrics is the most named numbers that a step records.
	MaxMetrics     = 64
	maxMetricBytes = 128
)

// Request identifies a mutation and its content.
type Request = storagev1.Request

// Note is what an entry changes in the ledger.
type Note = storagev1.Note

func newID() string { return strings.ToLower(rand.Text()[:16]) }

// noteAt returns a note that so far only says where and when.
func noteAt(step uint64, timeline string) *Note {
	return &Note{Summary: &pb.StepSummary{Position: &pb.Position{Step: step, Timeline: timeline}, Time: timestamppb.Now()}}
}

func newTimeline(state *state.State, cause string) *Note {
	note := noteAt(state.Step, newID())
	note.TimelineCause = cause
	return note
}

// enter applies a note to a ledger, live or in replay. It replaces messages and never alters one, so those
// that were handed out stay as they were.
func enter(ledger *storagev1.Ledger, note *Note) {
	ledger.UpdateTime = cmp.Or(note.GetSummary().GetTime(), ledger.GetUpdateTime()) // A takeover's note is empty.
	if note.GetTimelineCause() != "" {
		ledger.Timeline, ledger.TimelineCause = note.GetSummary().GetPosition().GetTimeline(), note.GetTimelineCause()
		// A worker that counted in a step which is now undone would otherwise be late for every round before it.
		for worker, member := range ledger.GetMembers() {
			if member.GetCountedStep() > note.GetSummary().GetPosition().GetStep() {
				ledger.Members[worker] = &storagev1.Member{Writer: member.GetWriter(), Left: member.GetLeft()}
			}
		}
	}
	ledger.Settings = cmp.Or(note.GetSettings(), ledger.GetSettings())
	ledger.Origin = cmp.Or(note.GetOrigin(), ledger.GetOrigin())
	if note.Unsaved != nil {
		ledger.Unsaved = note.GetUnsaved()
	}
	if note.Vacancies != nil {
		ledger.Vacancies = note.GetVacancies()
	}
	if len(note.GetMembers()) > 0 && ledger.Members == nil {
		ledger.Members = map[string]*storagev1.Member{}
	}
	maps.Copy(ledger.Members, note.GetMembers())
	if len(note.GetAddCheckpoints())+len(note.GetDeleteCheckpoints()) > 0 {
		kept := slices.DeleteFunc(slices.Clone(ledger.GetCheckpoints()), func(c *storagev1.Checkpoint) bool {
			return slices.Contains(note.GetDeleteCheckpoints(), c.GetCheckpoint().GetName())
		})
		ledger.Checkpoints = slices.Concat(kept, note.GetAddCheckpoints())
	}
	enterReceipts(ledger, note)
}

func enterReceipts(ledger *storagev1.Ledger, note *Note) {
	if ledger.Receipts == nil {
		ledger.Receipts = map[string]*storagev1.Receipt{}
	}
	full := note.GetSummary()
	brief := &pb.StepSummary{
		Position: full.GetPosition(), Time: full.GetTime(), Lr: full.GetLr(),
		GradientNorm: full.GetGradientNorm(), VelocityNorm: full.GetVelocityNorm(), DisplacementNorm: full.GetDisplacementNorm(),
	}
	for _, request := range note.GetRequests() {
		if id := request.GetId(); id.GetWriter() != "" {
			ledger.Receipts[id.GetWriter()] = &storagev1.Receipt{Number: id.GetNumber(), Fingerprint: request.GetFingerprint(), Summary: brief}
		}
	}
	if len(ledger.Receipts) > maxWriters+maxWriters/8 {
		written := func(writer string) int64 { return ledger.Receipts[writer].GetSummary().GetTime().AsTime().UnixNano() }
		newestFirst := slices.SortedFunc(maps.Keys(ledger.Receipts), func(a, b string) int {
			return cmp.Or(cmp.Compare(written(b), written(a)), cmp.Compare(a, b))
		})
		for _, writer := range newestFirst[maxWriters:] {
			delete(ledger.Receipts, writer)
		}
	}
}

// remember adds a step's summary to the recent ones.
func remember(recent []*pb.StepSummary, note *Note) []*pb.StepSummary {
	if !note.GetStepped() {
		return recent
	}
	return append(recent[max(0, len(recent)+1-recentSteps):], note.GetSummary())
}

// CheckID refuses a request id that cannot be stored.
func CheckID(id *pb.RequestId) error {
	if len(id.GetWriter()) > maxWriterBytes {
		return fault.Invalid("the writer id has %d bytes, and the limit is %d", len(id.GetWriter()), maxWriterBytes)
	}
	if id.GetWriter() == "" && id.GetNumber() != 0 {
		return fault.Invalid("the request has a number but no writer; give both or neither")
	}
	return nil
}

// receipt returns the receipt of a request id that has been applied, or nil for a new one. It needs mu.
func (r *Run) receipt(id *pb.RequestId) (*storagev1.Receipt, error) {
	last := r.ledger.GetReceipts()[id.GetWriter()]
	switch {
	case last == nil || id.GetNumber() > last.GetNumber():
		return nil, CheckID(id)
	case id.GetNumber() < last.GetNumber():
		return nil, fault.New(pb.Reason_REASON_REQUEST_REUSED, "request %d of writer %q is older than its last, %d; number requests upwards",
			id.GetNumber(), id.GetWriter(), last.GetNumber())
	default:
		return last, nil
	}
}

// repeats is receipt for a request whose content is known.
func (r *Run) repeats(request *Request) (*storagev1.Receipt, error) {
	last, err := r.receipt(request.GetId())
	if last != nil && last.GetFingerprint() != request.GetFingerprint() {
		return nil, fault.New(pb.Reason_REASON_REQUEST_REUSED, "request %d of writer %q was already applied, with other content; give a new request a new number",
			request.GetId().GetNumber(), request.GetId().GetWriter())
	}
	return last, err
}

// position needs mu.
func (r *Run) position() *pb.Position {
	return &pb.Position{Step: r.state.Step, Timeline: r.ledger.GetTimeline()}
}

// CheckMetrics refuses metrics that are too many or too long to record with every step.
func CheckMetrics(metrics map[string]float64) error {
	if len(metrics) > MaxMetrics {
		return fault.Limit("the step has %d metrics, and the limit is %d", len(metrics), MaxMetrics)
	}
	for name := range metrics {
		if name == "" || len(name) > maxMetricBytes {
			return fault.Invalid("the metric name %.130q is not 1 to %d bytes", name, maxMetricBytes)
		}
	}
	return nil
}
