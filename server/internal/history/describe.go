package history

import (
	"cmp"
	"context"
	"io"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// summarize returns what a listing shows of a session.
func summarize(name string, state *state.State, ledger *storagev1.Ledger) *pb.Session {
	elements, bytes := state.Size()
	return &pb.Session{
		Name: name, Id: ledger.GetId(), Rule: string(state.Rule), Position: &pb.Position{Step: state.Step, Timeline: ledger.GetTimeline()},
		TensorCount: uint32(len(state.Tensors)), ParameterCount: uint64(elements), StateBytes: uint64(bytes),
		CreateTime: ledger.GetCreateTime(), UpdateTime: ledger.GetUpdateTime(), Settings: ledger.GetSettings(), Parent: ledger.GetParent(),
	}
}

// storedSummary returns the summary to commit with a record, so that listing need not load the session.
func (r *Run) storedSummary(state *state.State, note *Note) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	if note.GetUnsaved() || note.Unsaved == nil && r.ledger.GetUnsaved() {
		return nil // Only recovery can say where the session will be.
	}
	summary := summarize(r.name, state, r.ledger)
	summary.Position, summary.UpdateTime = note.GetSummary().GetPosition(), note.GetSummary().GetTime()
	summary.Settings = cmp.Or(note.GetSettings(), summary.GetSettings())
	return encodeSummary(summary)
}

func encodeSummary(summary *pb.Session) []byte {
	encoded, _ := proto.Marshal(summary) // With no summary, a listing loads the session.
	return encoded
}

// StoredSummary returns what a listing shows of a session that is not open, or nil if only opening it can tell.
func StoredSummary(s store.Store, name string) (*pb.Session, error) {
	encoded, err := s.Summary(name)
	if len(encoded) == 0 {
		return nil, err
	}
	summary := &pb.Session{}
	if err := proto.Unmarshal(encoded, summary); err != nil {
		return nil, err
	}
	summary.Name = name // Its directory may have been copied.
	return summary, nil
}

// Summary returns what a listing shows, or nil if the run is not loaded.
func (r *Run) Summary() *pb.Session {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == nil {
		return nil
	}
	return summarize(r.name, r.state, r.ledger)
}

// Describe returns all but the round. A damaged session is described as far as it can be.
func (r *Run) Describe(ctx context.Context) (*pb.Session, error) {
	var described *pb.Session
	err := r.Consult(ctx, func(ledger *storagev1.Ledger, state *state.State) {
		described = summarize(r.name, state, ledger)
		description := state.Describe()
		described.Groups, described.Tensors = description.GetGroups(), description.GetTensors()
		described.TimelineCause, described.Kept = ledger.GetTimelineCause(), r.keptSteps()
		for _, pinned := range ledger.GetCheckpoints() {
			described.Checkpoints = append(described.Checkpoints, pinned.GetCheckpoint())
		}
		for _, snapshot := range r.log.Snapshots() {
			described.StoredBytes += uint64(snapshot.Bytes + snapshot.LogBytes)
		}
	})
	if fault.Has(err, pb.Reason_REASON_DAMAGED) {
		stored, _ := StoredSummary(r.options.Store, r.name) // It may be damaged too.
		described = cmp.Or(stored, &pb.Session{Name: r.name})
		described.Damage = err.Error()
		return described, nil
	}
	return described, err
}

// ID returns the session's id without loading it, or nothing if damage hides it.
func (r *Run) ID() string {
	if summary := r.Summary(); summary != nil {
		return summary.GetId()
	}
	if summary, _ := StoredSummary(r.options.Store, r.name); summary != nil {
		return summary.GetId()
	}
	var ledger *storagev1.Ledger
	for _, snapshot := range r.log.Snapshots() {
		if r.log.ReadSnapshot(snapshot.Seq, func(file io.Reader) (err error) {
			ledger, err = statefile.ReadLedger(file)
			return err
		}) == nil {
			return ledger.GetId()
		}
	}
	return ""
}
