package archive

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/optstate/optstate/server/store"
)

const (
	defaultRetentionBytes  = 1 << 30
	defaultRetentionStates = 10
	defaultKeptSnapshots   = 2
)

// Retention is a session's settings with their defaults filled in.
type Retention struct {
	// Bytes is the history to keep, and StateBytes the size of one state.
	Bytes, StateBytes int64
	// Snapshots are kept with the log after them, whatever their size.
	Snapshots int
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
		Snapshots: int(cmp.Or(set.GetSnapshots(), defaultKeptSnapshots)),
	}
	if set != nil && set.Bytes != nil {
		r.Bytes = int64(min(set.GetBytes(), 1<<62))
	}
	return r
}

// pruning is what to keep of a log: everything from the snapshot at floor on, and the pinned entries before it.
type pruning struct {
	floor uint64
	pins  []uint64
	// frees says that there is something else.
	frees bool
}

// planPruning takes a list of snapshots as its own.
func planPruning(snapshots []store.Snapshot, latest *Version, retention Retention) pruning {
	// A base that is being committed is not in the ledger yet, nor is the checkpoint that comes with it.
	snapshots = slices.DeleteFunc(snapshots, func(s store.Snapshot) bool { return s.Seq > latest.Seq })
	plan := pruning{pins: latest.Ledger.Pins()}
	var bytes int64
	for i, snapshot := range slices.Backward(snapshots) {
		_, pinned := slices.BinarySearch(plan.pins, snapshot.Seq)
		bytes += snapshot.LogBytes
		if !pinned {
			bytes += snapshot.Bytes
		}
		if len(snapshots)-i <= retention.Snapshots || bytes <= retention.Bytes {
			plan.floor = snapshot.Seq
		} else if !pinned || snapshot.LogBytes > 0 {
			plan.frees = true
		}
	}
	plan.pins = slices.DeleteFunc(plan.pins, func(seq uint64) bool { return seq >= plan.floor })
	return plan
}

// Prune removes the history that a retention does not cover. A pinned state in it first gets a snapshot of its own.
// Where the disk has no room for that, the entries that rebuild it stay, and the rest goes to make the room.
func (a *Archive) Prune(ctx context.Context, retention Retention) error {
	if err := a.collectParts(ctx); err != nil {
		return err
	}
	if !planPruning(a.Log().Snapshots(), a.latest(), retention).frees {
		return nil
	}
	return a.withFiles(ctx, func() error {
		for {
			// Whatever is pinned from here on is at the floor or later.
			plan := planPruning(a.Log().Snapshots(), a.latest(), retention)
			unwritten := a.snapshotEach(ctx, plan.pins)
			if unwritten != nil && !errors.Is(unwritten, store.ErrFull) {
				return unwritten
			}
			before := a.StoredBytes()
			if err := a.Log().Prune(plan.floor, plan.pins); err != nil {
				return err
			}
			if unwritten == nil || a.StoredBytes() >= before {
				return unwritten
			}
		}
	})
}

// snapshotEach gives each of some entries a snapshot, unless it has one.
func (a *Archive) snapshotEach(ctx context.Context, entries []uint64) error {
	snapshots := a.Log().Snapshots()
	for _, seq := range entries {
		if _, has := slices.BinarySearchFunc(snapshots, seq, bySeq); has {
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

func bySeq(snapshot store.Snapshot, seq uint64) int { return cmp.Compare(snapshot.Seq, seq) }

// LogBytes returns the size of the records in the log.
func (a *Archive) LogBytes() int64 {
	var bytes int64
	for _, snapshot := range a.Log().Snapshots() {
		bytes += snapshot.LogBytes
	}
	return bytes
}
