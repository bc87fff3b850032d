package archive

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
)

// Salvage is what is left of a damaged session.
type Salvage struct {
	// Version is the newest that could be rebuilt, or nil if the loaded one is good.
	Version *Version
	// Current says that no entry after it is lost.
	Current bool
	// LostCheckpoints names those that cannot be rebuilt.
	LostCheckpoints []string
	// LostSaves holds the entries of the saves that cannot be read.
	LostSaves []uint64
}

// Repair looks for damage. If it finds any, it has restore commit the last good step, which the caller must name, as a
// base. Then it sets the damaged files aside, and returns where they are. No entry may be added beside it.
func (a *Archive) Repair(ctx context.Context, step uint64, restore func(Salvage) error) (place string, err error) {
	// Pruning waits meanwhile, or it could remove damaged files before they are set aside.
	err = a.withFiles(ctx, func() error {
		if a.held {
			return fault.Busy("session %q is being backed up", a.name)
		}
		d, err := a.audit(ctx)
		if err != nil || len(d.damage) == 0 {
			return err
		}
		goodStep, current := d.lastGood()
		if goodStep == nil {
			return fault.New(pb.Reason_REASON_DAMAGED,
				"no state of session %q can be rebuilt: %v; import an export, or restore a backup", a.name, d.damage[0])
		} else if *goodStep != step {
			return fault.Invalid("the last good step of session %q is %d, not %d", a.name, *goodStep, step)
		}
		if err := a.rescuePins(ctx, d); err != nil {
			return err
		}
		salvage := Salvage{Current: current, LostCheckpoints: d.lost, LostSaves: d.saves.lost}
		good := d.last
		if d.loaded == nil {
			good = d.sound[len(d.sound)-1].lastSeq
		}
		if d.saves.newestLost {
			salvage.Version, err = a.rebuildFallback(ctx, d)
		} else if d.loaded == nil {
			salvage.Version, err = a.newestVersion(ctx, d)
		}
		if err != nil {
			return err
		} else if salvage.Version != nil {
			defer salvage.Version.State.Release()
		}
		if err := restore(salvage); err != nil {
			return err
		}
		place, err = a.Log().SetAside(d.movable(), good)
		if err != nil {
			return err
		}
		return a.emptyDamagedBlocks(d)
	})
	return place, err
}

// rescuePins gives each pinned state that can be rebuilt a snapshot, since its records may be set aside.
func (a *Archive) rescuePins(ctx context.Context, d *audit) error {
	for _, seq := range d.ledger.Pins() {
		s, ok := d.reaching(seq)
		if !ok || a.hasSnapshot(seq) {
			continue
		}
		found, err := a.replayFrom(ctx, s.seq, seq, watcher{})
		if err != nil {
			return err
		}
		if err := a.WriteSnapshot(&found.Version, nil); err != nil {
			return err
		}
	}
	return nil
}
