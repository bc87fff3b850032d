package archive

import (
	"context"
	"errors"
	"io"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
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
	// loaded is the version in memory, if there is one.
	loaded *Version
	// ledger is that of the newest state that is in memory or can be rebuilt, if there is one.
	ledger *ledger.Ledger
	// lost names the checkpoints that cannot be rebuilt.
	lost  []string
	saves savesAudit
	// blocks says of each block of a journal whether it is sound.
	blocks map[string]bool
}

// collect keeps damage, and passes on any other error.
func (d *audit) collect(err error) error {
	damage, ok := errors.AsType[*store.DamageError](err)
	if !ok {
		return err
	}
	if !slices.ContainsFunc(d.damage, func(known *store.DamageError) bool { return *known == *damage }) {
		d.damage = append(d.damage, damage)
	}
	return nil
}

// reaching returns the run of entries that rebuilds an entry.
func (d *audit) reaching(seq uint64) (stretch, bool) {
	for _, s := range slices.Backward(d.sound) {
		if s.seq <= seq && seq <= s.lastSeq {
			return s, true
		}
	}
	return stretch{}, false
}

// lastGood returns the newest step that can be had, if any can, and whether it is the last that was committed.
func (d *audit) lastGood() (step *uint64, current bool) {
	if d.saves.newestLost && d.saves.fallback == nil {
		return nil, false
	} else if d.saves.newestLost {
		return new(d.saves.fallback.GetStep()), false
	}
	if d.loaded != nil { // Whatever the files hold, the state in memory can be written again.
		return new(d.loaded.State.Step), true
	}
	if len(d.sound) == 0 {
		return nil, false
	}
	newest := d.sound[len(d.sound)-1]
	return new(newest.lastStep), newest.lastSeq == d.last
}

// audit reads every snapshot and replays every record.
func (a *Archive) audit(ctx context.Context) (*audit, error) {
	d := &audit{loaded: a.latest(), last: a.Log().Last(), snapshots: a.Log().Snapshots(), blocks: map[string]bool{}}
	if d.loaded == nil {
		_ = d.collect(a.Log().Tail().Damage) // It is damage or nil.
	}
	if err := a.auditEntries(ctx, d); err != nil {
		return nil, err
	}
	if d.loaded != nil {
		d.ledger = d.loaded.Ledger
	}
	if d.ledger == nil {
		return d, nil
	}
	if err := a.auditJournal(d, d.ledger); err != nil {
		return nil, err
	}
	if err := a.auditSaves(ctx, d); err != nil {
		return nil, err
	}
	for _, pinned := range d.ledger.GetCheckpoints() {
		if _, ok := d.reaching(pinned.GetSeq()); !ok || slices.Contains(d.saves.lost, pinned.GetSeq()) {
			name := pinned.GetCheckpoint().GetName()
			d.lost = append(d.lost, name)
			d.damage = append(d.damage, a.inconsistent("checkpoint %s cannot be rebuilt", name))
		}
	}
	return d, nil
}

func (a *Archive) auditEntries(ctx context.Context, d *audit) (err error) {
	var found *replica
	discard := func() {
		if found != nil {
			found.State.Release()
			found = nil
		}
	}
	defer discard()
	for i, snapshot := range d.snapshots {
		if found != nil && found.Seq != snapshot.Seq {
			discard()
		}
		replayed := found
		found, err = a.auditSnapshot(d, replayed, snapshot)
		if err != nil {
			return err
		} else if found == nil {
			continue
		}
		if found != replayed {
			d.sound = append(d.sound, stretch{seq: snapshot.Seq})
		}
		if err := a.auditJournal(d, found.Ledger); err != nil {
			return err
		}
		through := max(d.last, snapshot.Seq)
		if i+1 < len(d.snapshots) {
			through = min(snapshot.Through, d.snapshots[i+1].Seq)
		}
		err = a.replay(ctx, found, through, watcher{})
		sound := &d.sound[len(d.sound)-1]
		sound.lastSeq, sound.lastStep = found.Seq, found.StoredStep
		d.records += found.Seq - snapshot.Seq
		d.ledger = found.Ledger
		if err != nil {
			discard()
		}
		if err := d.collect(err); err != nil {
			return err
		}
	}
	return nil
}

// auditSnapshot checks a snapshot, also against the replay that led to it, if one did. It returns the replica to go
// on with, which is the replayed one if only the snapshot is damaged, and nil if there is none.
func (a *Archive) auditSnapshot(d *audit, replayed *replica, snapshot store.Snapshot) (*replica, error) {
	if replayed == nil {
		found, err := a.readSnapshot(snapshot.Seq)
		return found, d.collect(err)
	}
	if err := a.Log().ReadSnapshot(snapshot.Seq, func(io.Reader) error { return nil }); err != nil {
		return replayed, d.collect(err)
	}
	// Digests are compared, and not the states, so that only one is in memory.
	want, err := identify(replayed.State)
	replayed.State.Release()
	if err != nil {
		return nil, err
	}
	found, err := a.readSnapshot(snapshot.Seq)
	if err != nil {
		return nil, d.collect(err)
	}
	got, err := identify(found.State)
	if err == nil && got != want {
		err = a.inconsistent("the log replays to another state than the snapshot of step %d", snapshot.Step)
	}
	return found, d.collect(err)
}

// identify returns a state's digest, or for a saved one the hash of its checksums, which takes no reading.
func identify(held *state.State) (string, error) {
	if held.IsSaved() {
		return held.Values.Content(), nil
	}
	return held.Digest()
}

// Verify checks all of the session's files, and changes nothing.
func (a *Archive) Verify(ctx context.Context) (*pb.VerifySessionResponse, error) {
	report := &pb.VerifySessionResponse{}
	err := a.withFiles(ctx, func() error {
		d, err := a.audit(ctx)
		if err != nil {
			return err
		}
		report.Snapshots, report.Records, report.StoredBytes = uint32(len(d.snapshots)), d.records, a.StoredBytes()
		if d.loaded == nil && d.ledger != nil {
			report.StoredBytes += uint64(usedBy(d.ledger.GetSaves()).bytes)
		}
		report.LastGoodStep, report.Current = d.lastGood()
		for _, damage := range d.damage {
			report.Problems = append(report.Problems, damage.Error())
		}
		return nil
	})
	return report, err
}
