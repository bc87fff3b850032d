package history

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

// audit is what a pass over all of a session's files found.
type audit struct {
	damage []*store.DamageError
	// sound lists the runs of entries that can be rebuilt, oldest first.
	sound     []stretch
	last      uint64
	snapshots []store.Snapshot
	records   uint64
	// pins are the checkpoints, as of the newest state that can be rebuilt.
	pins []*storagev1.Checkpoint
}

// note keeps damage, and passes on any other error.
func (a *audit) note(err error) error {
	if damage, ok := errors.AsType[*store.DamageError](err); ok {
		if !slices.ContainsFunc(a.damage, func(d *store.DamageError) bool { return *d == *damage }) {
			a.damage = append(a.damage, damage)
		}
		return nil
	}
	return err
}

// reaching returns the run of entries that rebuilds an entry.
func (a *audit) reaching(seq uint64) (stretch, bool) {
	for _, s := range slices.Backward(a.sound) {
		if s.seq <= seq && seq <= s.lastSeq {
			return s, true
		}
	}
	return stretch{}, false
}

// audit reads every snapshot and replays every record. It needs replaying, and files or the turn.
func (r *Run) audit(ctx context.Context) (*audit, error) {
	if err := r.Err(); err != nil && !fault.Has(err, pb.Reason_REASON_DAMAGED) {
		return nil, err
	}
	r.mu.Lock()
	a := &audit{last: r.log.Last(), snapshots: r.log.Snapshots(), pins: r.ledger.GetCheckpoints()}
	loaded, tail := r.state != nil, r.log.Tail()
	r.mu.Unlock()
	if !loaded {
		_ = a.note(tail.Damage) // It is damage or nil.
	}
	var found *replica
	defer func() {
		if found != nil {
			found.state.Release()
		}
	}()
	for i, snapshot := range a.snapshots {
		var err error
		if found, err = r.auditSnapshot(a, found, snapshot); err != nil {
			return nil, err
		} else if found == nil {
			continue
		}
		through := max(a.last, snapshot.Seq)
		if i+1 < len(a.snapshots) {
			through = min(snapshot.Through, a.snapshots[i+1].Seq)
		}
		if found.seq == found.origin {
			a.sound = append(a.sound, stretch{seq: snapshot.Seq})
		}
		sound := &a.sound[len(a.sound)-1]
		err = r.replay(ctx, found, through, nil)
		sound.lastSeq, sound.lastStep = found.seq, found.state.Step
		if a.records += found.seq - snapshot.Seq; !loaded {
			a.pins = found.ledger.GetCheckpoints()
		}
		if err != nil {
			found.state.Release()
			if found = nil; a.note(err) != nil {
				return nil, err
			}
		}
	}
	for _, pinned := range a.pins {
		if _, ok := a.reaching(pinned.GetSeq()); !ok && pinned.GetSeq() <= a.last {
			cause := fmt.Sprintf("checkpoint %s cannot be rebuilt", pinned.GetCheckpoint().GetName())
			a.damage = append(a.damage, &store.DamageError{File: r.name, Offset: -1, Cause: cause})
		}
	}
	return a, nil
}

// auditSnapshot checks a snapshot, also against the replay that led to it. It returns the replica to go on
// with, which is the replayed one if only the snapshot is damaged, and nil if there is none.
func (r *Run) auditSnapshot(a *audit, replayed *replica, snapshot store.Snapshot) (*replica, error) {
	if replayed != nil && replayed.seq != snapshot.Seq {
		replayed.state.Release()
		replayed = nil
	}
	if replayed == nil {
		found, err := r.readSnapshot(snapshot.Seq)
		return found, a.note(err)
	}
	if err := r.log.ReadSnapshot(snapshot.Seq, func(io.Reader) error { return nil }); err != nil {
		return replayed, a.note(err)
	}
	// Digests are compared, and not the states, so that only one is in memory.
	want, err := replayed.state.Digest()
	replayed.state.Release()
	if err != nil {
		return nil, err
	}
	found, err := r.readSnapshot(snapshot.Seq)
	if err != nil {
		return nil, a.note(err)
	}
	got, err := found.state.Digest()
	if err == nil && got != want {
		err = &store.DamageError{File: r.name, Offset: -1, Cause: fmt.Sprintf("the log replays to another state than the snapshot of step %d", snapshot.Step)}
	}
	return found, a.note(err)
}

// Verify checks all of the session's files, and changes nothing.
func (r *Run) Verify(ctx context.Context) (*pb.VerifySessionResponse, error) {
	r.mu.Lock()
	loaded := r.state != nil
	r.mu.Unlock()
	if !loaded { // Loading may write, and takes no lock on the files.
		if err := r.turn.enter(ctx); err != nil {
			return nil, err
		}
		defer r.turn.leave()
	}
	var a *audit
	if err := r.reading(ctx, func() (err error) {
		a, err = r.audit(ctx)
		return err
	}); err != nil {
		return nil, err
	}
	report := &pb.VerifySessionResponse{Snapshots: uint32(len(a.snapshots)), Records: a.records}
	for _, damage := range a.damage {
		report.Problems = append(report.Problems, damage.Error())
	}
	for _, snapshot := range a.snapshots {
		report.StoredBytes += uint64(snapshot.Bytes + snapshot.LogBytes)
	}
	report.LastGoodStep, report.Current = r.lastGood(a)
	return report, nil
}

func (r *Run) lastGood(a *audit) (step *uint64, current bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state != nil { // Whatever the files hold, the state in memory can be written again.
		return new(r.state.Step), true
	}
	if len(a.sound) == 0 {
		return nil, false
	}
	newest := a.sound[len(a.sound)-1]
	return new(newest.lastStep), newest.lastSeq == a.last
}
