package committer

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/journal"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/store"
)

// View is the session as its last commit left it, and never changes. Holding one costs nothing, so the values of its
// state may be gone: ask Read for those.
type View struct {
	archive.Version
	// unsavedWhole is the last whole state and its ledger, while the state is unfinished and that one is only in
	// memory. This happens only under checkpoint durability.
	unsavedWhole *archive.Version
}

// after returns the view that follows a note which leaves the state alone.
func (v *View) after(note *ledger.Note) *View {
	next := *v
	next.Ledger = v.Ledger.After(note)
	if v.unsavedWhole != nil {
		next.unsavedWhole = new(*v.unsavedWhole)
		next.unsavedWhole.Ledger = v.unsavedWhole.Ledger.After(note)
	}
	return &next
}

// wholeInMemory returns the last whole state, or nil if only the archive has it.
func (v *View) wholeInMemory() *archive.Version {
	if v.Ledger.Unfinished() {
		return v.unsavedWhole
	}
	return &v.Version
}

// inMemory returns the version at a point, or nil if only the archive can have it.
func (v *View) inMemory(point *pb.Point) *archive.Version {
	switch at := point.GetPoint().(type) {
	case nil:
		return &v.Version
	case *pb.Point_Checkpoint:
		if pinned := v.Ledger.Checkpoint(at.Checkpoint); pinned == nil || pinned.GetSeq() != v.LastWhole().GetSeq() {
			return nil
		}
	case *pb.Point_Step:
		if at.Step != v.LastWhole().GetStep() {
			return nil
		}
	}
	return v.wholeInMemory()
}

// publish makes a view the latest, and retains its states in place of the previous one's. It needs the turn.
func (s *Session) publish(next *View) {
	var before, after View
	if next != nil {
		after = *next
		after.State.Retain()
	}
	if after.unsavedWhole != nil {
		after.unsavedWhole.State.Retain()
	}
	if previous := s.view.Swap(next); previous != nil {
		before = *previous
	}
	if before.unsavedWhole != nil {
		before.unsavedWhole.State.Release()
	}
	if before.State == after.State {
		before.State.Release()
	} else {
		s.pool.Advance(before.State, after.State)
	}
}

// View returns the latest view. Only the first call on a session waits, to load it.
func (s *Session) View(ctx context.Context) (*View, error) {
	if err := s.Err(); err != nil {
		return nil, err
	}
	if view := s.view.Load(); view != nil {
		return view, nil
	}
	if err := s.turn.Acquire(ctx); err != nil {
		return nil, err
	}
	defer s.turn.Release()
	if err := s.load(); err != nil {
		return nil, err
	}
	return s.view.Load(), nil
}

// Kept is a state that can be read while steps go on, with its ledger. The state must be released.
type Kept = archive.Version

// Whole is the point of the last state that ended an iteration.
var Whole = &pb.Point{Point: &pb.Point_Whole{Whole: true}}

// OrWhole returns a point that is set, and otherwise Whole.
func OrWhole(point *pb.Point) *pb.Point {
	if point.GetPoint() == nil {
		return Whole
	}
	return point
}

// Read returns the state at a point. Only the current state, which an empty point selects, can be unfinished.
func (s *Session) Read(ctx context.Context, point *pb.Point) (*Kept, error) {
	kept, rebuilt, err := s.read(ctx, point)
	if rebuilt {
		s.pool.Retire(kept.State, nil)
	}
	return kept, err
}

// read is Read for a caller that may make a rebuilt state the current one. It goes round again only if a commit has
// come between two of its lines.
func (s *Session) read(ctx context.Context, point *pb.Point) (kept *Kept, rebuilt bool, err error) {
	for {
		view, err := s.View(ctx)
		if err != nil {
			return nil, false, err
		}
		if found := view.inMemory(point); found != nil {
			if found.State.TryRetain() {
				return found, false, nil
			}
			continue
		}
		found, err := s.archive.Rebuild(ctx, point)
		if found != nil || err != nil {
			return found, found != nil, err
		}
	}
}

// Applied reports whether a request id has been applied, whatever its content was.
func (s *Session) Applied(ctx context.Context, id *pb.RequestId) (bool, error) {
	view, err := s.View(ctx)
	if err != nil {
		return false, err
	}
	receipt, err := view.Ledger.Receipt(id)
	return receipt != nil, err
}

// Steps lists the summaries of the steps that led to the current state.
func (s *Session) Steps(ctx context.Context, request *pb.ListStepsRequest) ([]*pb.StepSummary, error) {
	view, err := s.View(ctx)
	if err != nil {
		return nil, err
	}
	return s.archive.Steps(ctx, &view.Version, request)
}

// Curves sums up the steps that led to the current state.
func (s *Session) Curves(ctx context.Context, request *pb.GetCurveRequest) (*pb.GetCurveResponse, error) {
	view, err := s.View(ctx)
	if err != nil {
		return nil, err
	}
	return s.archive.Curves(ctx, &view.Version, request)
}

// PastOf returns the Seed.Past of a fork from a kept state. It works also once the session has been closed.
func (s *Session) PastOf(kept *Kept) func(store.Objects) (journal.Journal, error) {
	return func(fork store.Objects) (journal.Journal, error) { return s.archive.CopyJournal(kept, fork) }
}

// Inspect shows what one step did to a slice of one tensor.
func (s *Session) Inspect(ctx context.Context, request *pb.InspectStepRequest) (*pb.InspectStepResponse, error) {
	if _, err := s.View(ctx); err != nil {
		return nil, err
	}
	return s.archive.Inspect(ctx, request)
}
