package committer

import (
	"context"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
)

const maxCheckpoints = 4096

// Checkpoint names the last whole state. Where steps are logged that takes one small record.
func (s *Session) Checkpoint(
	ctx context.Context, request *ledger.Request, name string, replace bool,
) (*pb.Checkpoint, error) {
	if err := fault.CheckName("checkpoint", name); err != nil {
		return nil, err
	}
	var made *pb.Checkpoint
	receipt, err := s.change(ctx, request, func(c *change) (err error) {
		made, err = c.checkpoint(name, replace)
		return err
	})
	if first := receipt.GetSummary(); first != nil {
		made = &pb.Checkpoint{Name: name, Step: first.GetPosition().GetStep(), CreateTime: first.GetTime()}
	}
	return made, err
}

func (c *change) checkpoint(name string, replace bool) (*pb.Checkpoint, error) {
	view, note, err := c.takeTurn()
	if err != nil {
		return nil, err
	}
	if err := c.claimCheckpoint(view, note, name, replace); err != nil {
		return nil, err
	}
	whole := view.LastWhole()
	note.Summary.Position.Step = whole.GetStep() // A repeat is answered from the receipt.
	if whole.GetSeq() == 0 {
		base := &ledger.Mark{Seq: c.archive.Log().Last() + 1, Step: whole.GetStep()}
		return ledger.AddCheckpoint(note, name, base), c.saveWholeWhileStepping(view, note)
	}
	made := ledger.AddCheckpoint(note, name, whole)
	c.splitLogAtCheckpoint(view)
	if err := c.appendNote(note, false); err != nil {
		return nil, err
	}
	if len(note.GetDeleteCheckpoints()) > 0 {
		c.pruneInBackground()
	}
	return made, nil
}

// claimCheckpoint makes a note free a name for a new checkpoint, or refuses that.
func (c *change) claimCheckpoint(view *View, note *ledger.Note, name string, replace bool) error {
	if err := fault.CheckName("checkpoint", name); err != nil {
		return err
	}
	isNamed := func(added *storagev1.Checkpoint) bool { return added.GetCheckpoint().GetName() == name }
	existing, count := view.Ledger.Checkpoint(name), len(view.Ledger.GetCheckpoints())+len(note.GetAddCheckpoints())
	switch {
	case slices.ContainsFunc(note.GetAddCheckpoints(), isNamed):
		return fault.Invalid("the checkpoint %q is asked for twice", name)
	case existing != nil && !replace:
		return fault.New(pb.Reason_REASON_CHECKPOINT_EXISTS,
			"session %q already has a checkpoint %q, at step %d; ask to replace it, or choose another name",
			c.name, name, existing.GetCheckpoint().GetStep())
	case existing != nil:
		note.DeleteCheckpoints = append(note.DeleteCheckpoints, name)
	case count >= maxCheckpoints:
		return fault.Limit("session %q has %d checkpoints, which is the limit; delete some", c.name, count)
	}
	return nil
}

// pendingBase is a checkpoint's base, which is written without the turn.
type pendingBase struct {
	note *ledger.Note
	done chan struct{}
	// base is nil if the writing failed.
	base *archive.Version
}

// saveWholeWhileStepping commits the last whole state as a base while steps, which do not use the log, go on.
func (c *change) saveWholeWhileStepping(view *View, note *ledger.Note) (err error) {
	whole, pending := view.wholeToSave(), &pendingBase{note: note, done: make(chan struct{})}
	whole.State.Retain()
	c.pending = pending
	c.releaseTurn()
	pending.base, err = c.writeBase(whole, note)
	whole.State.Release()
	close(pending.done)

	_ = c.awaitTurn(context.Background()) // It cannot fail.
	c.hasTurn = true
	c.awaitBase()
	if err == nil && c.view.Load().State == whole.State && c.Err() == nil && !c.inDoubt.Load() {
		// Without it, a crash only starts a needless timeline.
		_ = c.appendNote(&ledger.Note{Unsaved: new(false)}, false)
	}
	return err
}

// awaitBase lets the holder of the turn use the log. If a checkpoint's base is pending, it waits and publishes that.
func (s *Session) awaitBase() {
	pending := s.pending
	if pending == nil {
		return
	}
	<-pending.done
	s.pending = nil
	if pending.base != nil {
		s.publishSaved(pending.base, pending.note)
		s.pruneInBackground()
	}
}

// keepBest makes the note of the record after a view move the checkpoints of the metrics in which it sets a new best.
func keepBest(view *View, note *ledger.Note) {
	if note.GetLastWhole() != nil {
		return
	}
	if bests := view.Ledger.NewBests(note); len(bests) > 0 {
		ledger.MoveBests(note, bests, &ledger.Mark{Seq: view.Seq + 1, Step: note.GetSummary().GetPosition().GetStep()})
	}
}

// DeleteCheckpoint lets a checkpoint's state be pruned.
func (s *Session) DeleteCheckpoint(ctx context.Context, request *ledger.Request, name string) error {
	_, err := s.change(ctx, request, func(c *change) error {
		view, note, err := c.takeTurn()
		if err != nil {
			return err
		}
		if _, err := c.archive.FindCheckpoint(view.Ledger, name); err != nil {
			return err
		}
		note.DeleteCheckpoints = []string{name}
		if err := c.appendNote(note, true); err != nil {
			return err
		}
		c.pruneInBackground()
		return nil
	})
	return err
}
