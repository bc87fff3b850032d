package history

import (
	"context"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// stretch is a snapshot on the current lineage, and how far the records after it lead.
type stretch struct {
	seq, lastSeq   uint64
	step, lastStep uint64
}

// stretches returns what can be rebuilt of the steps that led to the current state, oldest first. Neighbours
// may share a step, whose last word is the later one's. It needs mu.
func (r *Run) stretches() []stretch {
	snapshots := r.log.Snapshots()
	var found []stretch
	ceiling := r.state.Step
	for _, span := range slices.Backward(closed(r.ledger.GetLineage(), r.seq, r.loggedStep)) {
		endSeq, endStep := span.GetLastSeq(), span.GetLastStep()
		for _, snapshot := range slices.Backward(snapshots) {
			if !within(span, snapshot.Seq) {
				continue
			}
			s := stretch{seq: snapshot.Seq, lastSeq: snapshot.Seq, step: snapshot.Step, lastStep: snapshot.Step}
			switch {
			case snapshot.Through >= endSeq:
				s.lastSeq, s.lastStep = endSeq, endStep
			case snapshot.Through+1 == endSeq && endStep > s.step: // A record that was in doubt did not last.
				s.lastSeq, s.lastStep = snapshot.Through, endStep-1
			}
			if s.lastStep = min(s.lastStep, ceiling); s.step <= ceiling {
				found = append(found, s)
			}
			endSeq, endStep = snapshot.Seq, snapshot.Step
		}
		ceiling = min(ceiling, span.GetFirstStep())
	}
	slices.Reverse(found)
	return found
}

// keptSteps needs mu.
func (r *Run) keptSteps() []*pb.StepRange {
	var ranges []*pb.StepRange
	for _, s := range append(r.stretches(), stretch{step: r.state.Step, lastStep: r.state.Step}) {
		if n := len(ranges); n > 0 && s.step <= ranges[n-1].GetLast()+1 {
			ranges[n-1].Last = max(ranges[n-1].GetLast(), s.lastStep)
		} else {
			ranges = append(ranges, &pb.StepRange{First: s.step, Last: s.lastStep})
		}
	}
	return ranges
}

// notKept needs mu.
func (r *Run) notKept(step uint64) error {
	distance := func(to uint64) uint64 { return max(to, step) - min(to, step) }
	nearest := r.state.Step
	for _, kept := range r.keptSteps() {
		if candidate := min(max(step, kept.GetFirst()), kept.GetLast()); distance(candidate) < distance(nearest) {
			nearest = candidate
		}
	}
	why := "is no longer kept"
	if step > r.state.Step {
		why = "has not been reached"
	} else if !r.logsSteps() {
		why = "is not kept, since the session stores only its checkpoints"
	}
	return fault.New(pb.Reason_REASON_STEP_NOT_KEPT, "step %d of session %q %s; the nearest kept step is %d", step, r.name, why, nearest).With("nearest", nearest)
}

// View is a kept state. Its state must be released.
type View struct {
	State    *state.State
	Position *pb.Position
	Origin   *storagev1.Origin
	Settings *pb.Settings
	// lineage leads to the state, and is closed.
	lineage []*storagev1.Span
}

// target is where a point lies. If current is set, nothing needs rebuilding.
type target struct {
	current           *View
	snapshot, through uint64
	watch             *watcher
}

// locate finds a point, retaining the state if it is the current one.
func (r *Run) locate(point *pb.Point) (target, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unusable != nil {
		return target{}, r.unusable
	}
	switch at := point.GetPoint().(type) {
	case *pb.Point_Checkpoint:
		pin, err := r.findCheckpoint(at.Checkpoint)
		if err != nil || pin.GetSeq() != r.stateSeq || r.ledger.GetUnsaved() || r.needsBase {
			return target{through: pin.GetSeq()}, err
		}
	case *pb.Point_Step:
		if at.Step == r.state.Step {
			break
		}
		for _, s := range slices.Backward(r.stretches()) {
			if s.step <= at.Step && at.Step <= s.lastStep {
				return target{snapshot: s.seq, through: s.lastSeq, watch: &watcher{stop: stopAfter(at.Step)}}, nil
			}
		}
		return target{}, r.notKept(at.Step)
	}
	return target{current: &View{
		State: r.state.Retain(), Position: r.position(), Origin: r.ledger.GetOrigin(), Settings: r.ledger.GetSettings(),
		lineage: closed(r.ledger.GetLineage(), r.seq, r.loggedStep),
	}}, nil
}

func stopAfter(step uint64) func(*replica, *state.Edit) bool {
	return func(before *replica, edit *state.Edit) bool { return before.state.Step == step && !edit.GetAmend() }
}

// View returns the state at a point, for reading while steps go on.
func (r *Run) View(ctx context.Context, point *pb.Point) (*View, error) {
	if err := r.ready(ctx); err != nil {
		return nil, err
	}
	view, rebuilt, err := r.view(ctx, point)
	if rebuilt {
		r.pool.Retire(view.State, nil)
	}
	return view, err
}

func (r *Run) view(ctx context.Context, point *pb.Point) (view *View, rebuilt bool, err error) {
	if at, err := r.locate(point); err != nil || at.current != nil {
		return at.current, false, err
	}
	err = r.reading(ctx, func() error {
		at, err := r.locate(point) // Pruning may have come between.
		if view = at.current; err != nil || view != nil {
			return err
		}
		var found *replica
		if at.snapshot == 0 {
			found, err = r.rebuild(ctx, at.through, nil)
		} else {
			found, err = r.replayFrom(ctx, at.snapshot, at.through, at.watch)
		}
		if err != nil {
			return err
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		view, rebuilt = &View{
			State: found.state, Position: &pb.Position{Step: found.state.Step, Timeline: found.ledger.GetTimeline()},
			Origin: found.ledger.GetOrigin(), Settings: r.ledger.GetSettings(),
			lineage: closed(found.ledger.GetLineage(), found.seq, found.state.Step),
		}, true
		return nil
	})
	return view, rebuilt, err
}
