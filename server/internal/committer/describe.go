package committer

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

// summarize returns what a listing shows of a version.
func (s *Session) summarize(v *archive.Version) *pb.Session {
	elements, bytes := v.State.Size()
	return &pb.Session{
		Name: s.name, Id: v.Ledger.GetId(), Rule: string(v.State.Rule), Position: v.Position(),
		TensorCount: uint32(len(v.State.Tensors)), ParameterCount: uint64(elements), StateBytes: uint64(bytes),
		CreateTime: v.Ledger.GetCreateTime(), UpdateTime: v.Ledger.GetUpdateTime(),
		Settings: v.Ledger.GetSettings(), Parent: v.Ledger.GetParent(),
	}
}

// storedSummary returns the summary to commit with an entry, so that a listing need not load the session.
func (s *Session) storedSummary(v *archive.Version) []byte {
	if v.Ledger.GetUnsaved() {
		return nil // Only recovery can say where the session will be.
	}
	encoded, _ := proto.Marshal(s.summarize(v)) // With no summary, a listing loads the session.
	return encoded
}

// StoredSummary returns what a listing shows of a session that is not open, or nil if only opening it can tell.
func StoredSummary(from store.Store, name string) (*pb.Session, error) {
	encoded, err := from.Summary(name)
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

// Summary returns what a listing shows, or nil if the session is not loaded.
func (s *Session) Summary() *pb.Session {
	view := s.view.Load()
	if view == nil {
		return nil
	}
	return s.summarize(&view.Version)
}

// Describe returns all but the round. A damaged session is described as far as it can be.
func (s *Session) Describe(ctx context.Context) (*pb.Session, error) {
	view, err := s.View(ctx)
	if fault.Has(err, pb.Reason_REASON_DAMAGED) {
		stored, _ := StoredSummary(s.options.Store, s.name) // It may be damaged too.
		described := cmp.Or(stored, &pb.Session{Name: s.name})
		described.Damage = err.Error()
		return described, nil
	} else if err != nil {
		return nil, err
	}
	described := s.summarize(&view.Version)
	description := view.State.Describe()
	described.Groups, described.Tensors = description.GetGroups(), description.GetTensors()
	described.TimelineCause = view.Ledger.GetTimelineCause()
	described.Checkpoints = view.Ledger.DescribeCheckpoints()
	described.Kept = s.archive.KeptSteps(&view.Version)
	described.StoredBytes = s.archive.StoredBytes() + uint64(view.Ledger.Journal.Bytes())
	described.WholeStep, described.NoisedSteps = view.Ledger.WholeStep(), view.Ledger.GetNoisedSteps()
	described.LastReplacement = view.Ledger.GetLastReplacement()
	return described, nil
}

// ID returns the session's id without loading it, or nothing if damage hides it.
func (s *Session) ID() string {
	if summary := s.Summary(); summary != nil {
		return summary.GetId()
	}
	if summary, _ := StoredSummary(s.options.Store, s.name); summary != nil {
		return summary.GetId()
	}
	return s.archive.SessionID()
}
