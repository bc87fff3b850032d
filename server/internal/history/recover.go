package history

import (
	"context"
	"fmt"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
)

// Recover puts the session back in service at its last good step, which the caller must name. It returns
// where the damaged files now are.
func (r *Run) Recover(ctx context.Context, step uint64) (string, error) {
	for _, g := range []gate{r.admin, r.turn} {
		if err := g.enter(ctx); err != nil {
			return "", err
		}
		defer g.leave()
	}
	r.Wait()
	// Pruning waits for this, or it could remove damaged files before they are set aside.
	if err := r.replaying.enter(ctx); err != nil {
		return "", err
	}
	defer r.replaying.leave()
	a, err := r.audit(ctx)
	if err != nil || len(a.damage) == 0 {
		return "", err
	}
	switch good, _ := r.lastGood(a); {
	case good == nil:
		return "", fault.New(pb.Reason_REASON_DAMAGED, "no state of session %q can be rebuilt: %v; import an export, or restore a backup", r.name, a.damage[0])
	case *good != step:
		return "", fault.Invalid("the last good step of session %q is %d, not %d", r.name, *good, step)
	}
	good, err := r.rescueCheckpoints(ctx, a)
	if err != nil {
		return "", err
	}
	if err := r.restore(ctx, a, good); err != nil {
		return "", err
	}
	r.files.Lock()
	defer r.files.Unlock()
	return r.log.SetAside(a.damage, good)
}

// rescueCheckpoints gives each checkpoint that can be rebuilt a snapshot, since its records may be set aside.
// It returns the last good entry.
func (r *Run) rescueCheckpoints(ctx context.Context, a *audit) (uint64, error) {
	for _, pinned := range a.pins {
		s, ok := a.reaching(pinned.GetSeq())
		if !ok || r.hasSnapshot(pinned.GetSeq()) {
			continue
		}
		found, err := r.replayFrom(ctx, s.seq, pinned.GetSeq(), nil)
		if err != nil {
			return 0, err
		}
		err = r.writeSnapshot(found.seq, found.state.Retain(), found.ledger)
		found.state.Release()
		if err != nil {
			return 0, err
		}
	}
	if r.state != nil {
		return r.log.Last(), nil
	}
	return a.sound[len(a.sound)-1].lastSeq, nil
}

// restore commits the last good state as a base, without the checkpoints that are lost.
func (r *Run) restore(ctx context.Context, a *audit, good uint64) error {
	forget := func(note *Note) *Note {
		note.Unsaved = new(false)
		for _, pinned := range a.pins {
			if _, ok := a.reaching(pinned.GetSeq()); !ok {
				note.DeleteCheckpoints = append(note.DeleteCheckpoints, pinned.GetCheckpoint().GetName())
			}
		}
		return note
	}
	if r.state != nil {
		if err := r.heal(); err != nil {
			return err
		}
		return r.commitBase(r.prepareBase(r.state, forget(r.note())))
	}
	found, err := r.replayFrom(ctx, a.sound[len(a.sound)-1].seq, good, nil)
	if err != nil {
		return err
	}
	note := noteAt(found.state.Step, found.ledger.GetTimeline())
	if good != a.last || found.ledger.GetUnsaved() {
		note = newTimeline(found.state, fmt.Sprintf("recovery from damage lost what came after step %d", found.state.Step))
	}
	enter(found.ledger, forget(note))
	if err := r.settle(found); err != nil {
		found.state.Release()
		return err
	}
	r.adopt(found)
	return nil
}
