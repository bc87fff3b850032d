package history

import (
	"context"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
)

const maxCheckpoints = 4096

// findCheckpoint needs mu.
func (r *Run) findCheckpoint(name string) (*storagev1.Checkpoint, error) {
	all := r.ledger.GetCheckpoints()
	if i := slices.IndexFunc(all, func(c *storagev1.Checkpoint) bool { return c.GetCheckpoint().GetName() == name }); i >= 0 {
		return all[i], nil
	}
	return nil, fault.New(pb.Reason_REASON_CHECKPOINT_NOT_FOUND, "session %q has no checkpoint %.130q; `optstate checkpoint list %s` shows those it has", r.name, name, r.name)
}

// pin adds to a note a checkpoint of the state at an entry.
func pin(note *Note, name string, step, seq uint64) *pb.Checkpoint {
	checkpoint := &pb.Checkpoint{Name: name, Step: step, CreateTime: note.GetSummary().GetTime()}
	note.AddCheckpoints = append(note.AddCheckpoints, &storagev1.Checkpoint{Checkpoint: checkpoint, Seq: seq})
	return checkpoint
}

// Checkpoint names the current state. Where steps are logged that takes one small record.
func (r *Run) Checkpoint(ctx context.Context, request *Request, name string, replace bool) (*pb.Checkpoint, error) {
	if err := fault.CheckName("checkpoint", name); err != nil {
		return nil, err
	}
	m, receipt, err := r.beginMutation(ctx, request, false)
	if m == nil {
		return &pb.Checkpoint{Name: name, Step: receipt.GetPosition().GetStep(), CreateTime: receipt.GetTime()}, err
	}
	defer m.end()
	r.mu.Lock()
	existing, _ := r.findCheckpoint(name)
	count, unsaved, seq := len(r.ledger.GetCheckpoints()), r.ledger.GetUnsaved(), r.stateSeq
	r.mu.Unlock()
	switch {
	case existing != nil && !replace:
		return nil, fault.New(pb.Reason_REASON_CHECKPOINT_EXISTS, "session %q already has a checkpoint %q, at step %d; ask to replace it, or choose another name",
			r.name, name, existing.GetCheckpoint().GetStep())
	case existing != nil:
		m.note.DeleteCheckpoints = []string{name}
	case count >= maxCheckpoints:
		return nil, fault.Limit("session %q has %d checkpoints, which is the limit; delete some", r.name, count)
	}
	if unsaved {
		return pin(m.note, name, r.state.Step, r.log.Last()+1), m.saveBesideSteps()
	}
	return pin(m.note, name, r.state.Step, seq), m.commit(false)
}

// saveBesideSteps commits the current state as a base while steps, which do not use the log, go on.
func (m *mutation) saveBesideSteps() error {
	r := m.run
	saved, b := r.state, r.prepareBase(r.state, m.note)
	r.turn.leave()
	err := r.commitBase(b)
	r.turn <- struct{}{}
	if err == nil && r.state == saved && r.Err() == nil {
		note := r.note()
		note.Unsaved = new(false)
		_ = r.appendNote(note, false) // Without it, a crash only starts a needless timeline.
	}
	return err
}

// DeleteCheckpoint lets a checkpoint's state be pruned.
func (r *Run) DeleteCheckpoint(ctx context.Context, request *Request, name string) error {
	m, _, err := r.beginMutation(ctx, request, false)
	if m == nil {
		return err
	}
	defer m.end()
	r.mu.Lock()
	_, err = r.findCheckpoint(name)
	r.mu.Unlock()
	if err != nil {
		return err
	}
	m.note.DeleteCheckpoints = []string{name}
	return m.commit(true)
}
