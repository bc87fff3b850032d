package archive

import (
	"context"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
)

// stretch is a snapshot, and how far the records after it lead.
type stretch struct {
	seq, lastSeq   uint64
	step, lastStep uint64
}

// stretches returns what can be rebuilt of the steps that led to a version, oldest first. Neighbours may share a
// step, whose last word is the later one's.
func (a *Archive) stretches(v *Version) []stretch {
	snapshots := a.Log().Snapshots()
	var found []stretch
	ceiling := v.State.Step
	for _, span := range slices.Backward(v.lineage()) {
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
			s.lastStep = min(s.lastStep, ceiling)
			if s.step <= ceiling {
				found = append(found, s)
			}
			endSeq, endStep = snapshot.Seq, snapshot.Step
		}
		ceiling = min(ceiling, span.GetFirstStep())
	}
	slices.Reverse(found)
	return found
}

// KeptSteps returns the steps that can be read, up to a version's last whole one.
func (a *Archive) KeptSteps(v *Version) []*pb.StepRange {
	if v.State.IsSaved() {
		return v.savedSteps()
	}
	whole := v.LastWhole().GetStep()
	var ranges []*pb.StepRange
	for _, s := range append(a.stretches(v), stretch{step: whole, lastStep: whole}) {
		first, last := min(s.step, whole), min(s.lastStep, whole)
		if n := len(ranges); n > 0 && first <= ranges[n-1].GetLast()+1 {
			ranges[n-1].Last = max(ranges[n-1].GetLast(), last)
		} else {
			ranges = append(ranges, &pb.StepRange{First: first, Last: last})
		}
	}
	return ranges
}

// FindCheckpoint returns the entry that a checkpoint names.
func (a *Archive) FindCheckpoint(l *ledger.Ledger, name string) (uint64, error) {
	pinned := l.Checkpoint(name)
	if pinned == nil {
		return 0, fault.New(pb.Reason_REASON_CHECKPOINT_NOT_FOUND,
			"session %q has no checkpoint %.130q; `optstate checkpoint list %s` shows those it has",
			a.name, name, a.name)
	}
	return pinned.GetSeq(), nil
}

// Rebuild returns the whole state at a point, which must be released. It returns nil if that state is in memory.
func (a *Archive) Rebuild(ctx context.Context, point *pb.Point) (*Version, error) {
	var rebuilt *Version
	err := a.withFiles(ctx, func() error {
		found, err := a.rebuildPoint(ctx, a.latest(), point)
		if found == nil {
			return err
		}
		if _, err := a.completeJournal(&found.Version); err != nil {
			found.State.Release()
			return err
		}
		rebuilt = &found.Version
		return nil
	})
	return rebuilt, err
}

func (a *Archive) rebuildPoint(ctx context.Context, latest *Version, point *pb.Point) (*replica, error) {
	whole := latest.LastWhole()
	switch at := point.GetPoint().(type) {
	case *pb.Point_Checkpoint:
		seq, err := a.FindCheckpoint(latest.Ledger, at.Checkpoint)
		if err != nil {
			return nil, err
		}
		return a.rebuild(ctx, seq)
	case *pb.Point_Step:
		if at.Step != whole.GetStep() {
			return a.rebuildStep(ctx, latest, at.Step)
		}
	}
	if !latest.Ledger.Unfinished() || whole.GetSeq() == 0 {
		return nil, nil
	}
	return a.rebuild(ctx, whole.GetSeq())
}

// rebuildStep returns the last whole state that has a step number. Which that is shows only at the step's end.
func (a *Archive) rebuildStep(ctx context.Context, latest *Version, step uint64) (*replica, error) {
	if latest.State.IsSaved() {
		return a.rebuildSave(ctx, latest, step)
	}
	stretches := a.stretches(latest)
	holder := -1
	for i, s := range stretches {
		if s.step <= step && step <= min(s.lastStep, latest.LastWhole().GetStep()) {
			holder = i
		}
	}
	if holder < 0 {
		return nil, a.stepNotKept(latest, step)
	}
	found, err := a.replayFrom(ctx, stretches[holder].seq, stretches[holder].lastSeq, stopAfter(step))
	if err != nil || !found.Ledger.Unfinished() {
		return found, err
	}
	found.State.Release()
	before := found.Ledger.GetLastWhole()
	isKept := slices.ContainsFunc(stretches, func(s stretch) bool {
		return s.seq <= before.GetSeq() && before.GetSeq() <= s.lastSeq
	})
	if isKept && before.GetStep() == step {
		return a.rebuild(ctx, before.GetSeq())
	}
	nearest, err := a.nextWholeStep(latest, stretches[holder:], step)
	if err != nil {
		return nil, err
	}
	if isKept && distance(before.GetStep(), step) <= distance(nearest, step) {
		nearest = before.GetStep()
	}
	return nil, a.stepUnfinished(step, nearest)
}

// nextWholeStep returns the first step past a given one at which an iteration ends.
func (a *Archive) nextWholeStep(latest *Version, stretches []stretch, after uint64) (uint64, error) {
	next := latest.LastWhole().GetStep()
	for _, s := range stretches {
		if s.step >= next {
			break
		}
		err := a.readNotes(s, func(note *ledger.Note) bool {
			step := note.GetSummary().GetPosition().GetStep()
			if note.GetFinishes() && step > after {
				next = min(next, step)
			}
			return step < next
		})
		if err != nil {
			return 0, err
		}
	}
	return next, nil
}

func distance(a, b uint64) uint64 { return max(a, b) - min(a, b) }

func notKept(nearest uint64, format string, args ...any) error {
	return fault.New(pb.Reason_REASON_STEP_NOT_KEPT, format, args...).With("nearest", nearest)
}

func (a *Archive) stepUnfinished(step, nearest uint64) error {
	return notKept(nearest,
		"step %d of session %q is in the middle of an iteration; the nearest step that ends one is %d",
		step, a.name, nearest)
}

func (a *Archive) stepNotKept(latest *Version, step uint64) error {
	nearest := latest.LastWhole().GetStep()
	if nearest < step && step <= latest.State.Step {
		return a.stepUnfinished(step, nearest)
	}
	for _, kept := range a.KeptSteps(latest) {
		candidate := min(max(step, kept.GetFirst()), kept.GetLast())
		if distance(candidate, step) < distance(nearest, step) {
			nearest = candidate
		}
	}
	why := "is no longer kept"
	if step > latest.State.Step {
		why = "has not been reached"
	} else if !latest.Ledger.LogsSteps() {
		why = "is not kept, since the session stores only its checkpoints"
	}
	return notKept(nearest, "step %d of session %q %s; the nearest kept step is %d", step, a.name, why, nearest)
}
