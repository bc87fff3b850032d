package archive

import (
	"context"
	"errors"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/journal"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/store"
)

// Steps lists the summaries of steps that led to a version.
func (a *Archive) Steps(ctx context.Context, v *Version, request *pb.ListStepsRequest) ([]*pb.StepSummary, error) {
	steps, err := v.Ledger.Journal.List(ctx, a.Log().Objects(), request)
	return steps, a.explain(err)
}

// Curves sums up the steps that led to a version.
func (a *Archive) Curves(ctx context.Context, v *Version, request *pb.GetCurveRequest) (*pb.GetCurveResponse, error) {
	curves, err := v.Ledger.Journal.Curves(ctx, a.Log().Objects(), request)
	if err != nil {
		return nil, a.explain(err)
	}
	curves.Position = v.Position()
	return curves, nil
}

// CopyJournal stores a version's journal in another session.
func (a *Archive) CopyJournal(v *Version, to store.Objects) (journal.Journal, error) {
	copied, err := v.Ledger.Journal.CopyTo(a.Log().Objects(), to)
	return copied, a.explain(err)
}

// completeJournal gives a version from format 1, which had no journal, the steps that are still known. It reports
// whether it found any that a replay from the version's own snapshot does not give.
func (a *Archive) completeJournal(v *Version) (grew bool, err error) {
	if !v.Ledger.Journal.Partial {
		return false, nil
	}
	if latest := a.latest(); latest != nil && latest.followsFrom(v.Seq) {
		v.Ledger = v.Ledger.WithJournal(latest.Ledger.Journal.Through(v.State.Step))
		return true, nil
	}
	var complete journal.Journal
	stretches := a.stretches(v)
	for i, s := range stretches {
		err := a.readNotes(s, func(note *ledger.Note) bool {
			complete = complete.After(note)
			grew = grew || note.GetStepped() && i+1 < len(stretches)
			return true
		})
		if _, damaged := errors.AsType[*store.DamageError](err); err != nil && !damaged { // Verify reports damage.
			return false, err
		}
	}
	v.Ledger = v.Ledger.WithJournal(complete)
	return grew, nil
}

// auditJournal checks the blocks that a ledger names and no other has.
func (a *Archive) auditJournal(d *audit, l *ledger.Ledger) error {
	for _, block := range l.Journal.Blocks() {
		if _, checked := d.blocks[block.Name()]; checked || !block.IsStored() {
			continue
		}
		_, err := block.Read(a.Log().Objects())
		d.blocks[block.Name()] = err == nil
		if err := d.collect(err); err != nil {
			return err
		}
	}
	return nil
}

// emptyDamagedBlocks puts a block with no rows in the place of each that was set aside, since snapshots name them.
func (a *Archive) emptyDamagedBlocks(d *audit) error {
	for name, sound := range d.blocks {
		if sound {
			continue
		}
		if err := store.WriteObject(a.Log().Objects(), name, nil); err != nil {
			return err
		}
	}
	return nil
}
