package archive

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

const (
	defaultRetentionBytes  = 1 << 30
	defaultRetentionStates = 10
	defaultKeptSnapshots   = 2
	maxThinned             = 64
)

// Retention is a session's settings with their defaults filled in.
type Retention struct {
	// Bytes is the history to keep, and StateBytes the size of one state.
	Bytes, StateBytes int64
	// Snapshots are kept with the log after them, whatever their size.
	Snapshots int
	// Thinned is the most states to keep without their log, within Bytes.
	Thinned int
	// Every, unless 0, keeps the states at its multiples, beside Bytes.
	Every uint64
}

// Retention returns the retention that is in force for the log at a version.
func (v *Version) Retention() Retention {
	if v.State.IsSaved() {
		return v.budget().logRetention()
	}
	return v.budget()
}

func (v *Version) budget() Retention {
	set := v.Ledger.GetSettings().GetRetention()
	_, stateBytes := v.State.Size()
	r := Retention{
		Bytes: max(defaultRetentionBytes, defaultRetentionStates*stateBytes), StateBytes: stateBytes,
		Snapshots: int(cmp.Or(set.GetSnapshots(),
			defaultKeptSnapshots)), Thinned: maxThinned, Every: set.GetKeepEvery(),
	}
	if set != nil && set.Bytes != nil {
		r.Bytes = int64(min(set.GetBytes(), 1<<62))
	}
	return r
}

// Prune removes the history that a retention does not cover. A state in it that must stay first gets a snapshot of its
// own. Where the disk has no room for that, the entries that rebuild it stay, and the rest goes to make the room.
func (a *Archive) Prune(ctx context.Context, retention Retention) error {
	if latest := a.latest(); latest == nil || !latest.State.IsSaved() && !a.plan(latest, retention).frees() {
		return nil
	}
	return a.withFiles(ctx, func() error {
		if a.held {
			return nil
		}
		if err := a.collectParts(); err != nil || !a.plan(a.latest(), retention).frees() {
			return err
		}
		for {
			// Whatever is pinned from here on is at the floor or later.
			plan := a.plan(a.latest(), retention)
			unwritten := a.snapshotEach(ctx, plan.pinsBelowFloor())
			if unwritten == nil {
				unwritten = a.snapshotMultiples(ctx, plan)
			}
			if unwritten != nil && !errors.Is(unwritten, store.ErrFull) {
				return unwritten
			}
			before := a.StoredBytes()
			plan.survey(a)
			if err := a.Log().Prune(plan.floor, plan.keep(unwritten != nil)); err != nil {
				return err
			}
			if unwritten == nil || a.StoredBytes() >= before {
				return unwritten
			}
		}
	})
}

// snapshotMultiples gives a snapshot to each state below the floor that keep_every asks for.
func (a *Archive) snapshotMultiples(ctx context.Context, plan *plan) error {
	for i := range plan.stretches {
		for step := range plan.multiplesIn(i) {
			found, err := a.rebuildStep(ctx, plan.latest, step)
			switch {
			case fault.Has(err, pb.Reason_REASON_STEP_NOT_KEPT): // No iteration ends there.
			case err != nil:
				return err
			case a.hasSnapshot(found.StateSeq):
				found.State.Release()
			default:
				if err := a.WriteSnapshot(&found.Version, nil); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// snapshotEach gives each of some entries a snapshot, unless it has one.
func (a *Archive) snapshotEach(ctx context.Context, entries []uint64) error {
	snapshots := a.Log().Snapshots()
	for _, seq := range entries {
		if _, has := slices.BinarySearchFunc(snapshots, seq, store.Snapshot.CompareSeq); has {
			continue
		}
		found, err := a.rebuild(ctx, seq)
		if err != nil {
			return err
		}
		if err := a.WriteSnapshot(&found.Version, nil); err != nil {
			return err
		}
	}
	return nil
}

// LogBytes returns the size of the records in the log.
func (a *Archive) LogBytes() int64 {
	var bytes int64
	for _, snapshot := range a.Log().Snapshots() {
		bytes += snapshot.LogBytes
	}
	return bytes
}
