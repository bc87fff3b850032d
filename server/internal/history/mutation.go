package history

import (
	"context"
	"errors"
	"fmt"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

const keptAutomatic = 3

// mutation is a change other than a step. It holds admin and the turn until end.
type mutation struct {
	run  *Run
	note *Note
}

// beginMutation returns no mutation after an error, or if the request is a repeat, whose summary it returns.
// With displace it ends the step in progress; otherwise it waits for it.
func (r *Run) beginMutation(ctx context.Context, request *Request, displace bool) (*mutation, *pb.StepSummary, error) {
	if err := r.ready(ctx); err != nil {
		return nil, nil, err
	}
	if err := r.admin.enter(ctx); err != nil {
		return nil, nil, err
	}
	r.mu.Lock()
	receipt, err := r.repeats(request)
	if displace && receipt == nil && err == nil {
		r.oust(nil, fault.New(pb.Reason_REASON_DISPLACED, "the session's state is being replaced, and this step was not applied; read the state again"))
	}
	r.mu.Unlock()
	if err == nil {
		err = r.takeTurn(ctx)
	}
	if err != nil {
		r.admin.leave()
		return nil, nil, err
	}
	m := &mutation{run: r, note: r.note()}
	if m.note.Requests = []*Request{request}; receipt != nil {
		m.end()
		return nil, receipt.GetSummary(), nil
	}
	return m, nil, nil
}

func (m *mutation) end() {
	m.run.turn.leave()
	m.run.admin.leave()
}

// commit records a change to the ledger alone. An urgent one may free space.
func (m *mutation) commit(urgent bool) error {
	r := m.run
	if err := r.appendNote(m.note, urgent); err != nil {
		return err
	}
	if urgent || len(m.note.GetDeleteCheckpoints()) > 0 {
		r.background.Go(r.prune)
	}
	return nil
}

// Annotate commits the change that write adds to a note. The ledger is only for reading, during the call.
func (r *Run) Annotate(ctx context.Context, request *Request, write func(*storagev1.Ledger, *Note) error) error {
	m, _, err := r.beginMutation(ctx, request, false)
	if m == nil {
		return err
	}
	defer m.end()
	if err := write(r.ledger, m.note); err != nil {
		return err
	}
	return m.commit(false)
}

// Consult shows read the ledger and the current state, which it must not keep without retaining.
func (r *Run) Consult(ctx context.Context, read func(*storagev1.Ledger, *state.State)) error {
	if err := r.ready(ctx); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unusable == nil {
		read(r.ledger, r.state)
	}
	return r.unusable
}

// replace starts a timeline at another state, and keeps the one that it leaves as an automatic checkpoint.
// The lineage is the run's own if nil.
func (m *mutation) replace(state *state.State, lineage []*storagev1.Span, kind, cause string) error {
	r := m.run
	if _, err := CheckSettings(r.ledger.GetSettings(), state.Rule); err != nil {
		return err
	}
	if r.ledger.GetUnsaved() {
		if err := r.save(); err != nil {
			return err
		}
	}
	note := newTimeline(state, cause)
	note.Requests, note.Origin = m.note.GetRequests(), m.note.GetOrigin()
	r.mu.Lock()
	name := fmt.Sprintf("before-%s-%d", kind, r.seq)
	for taken, _ := r.findCheckpoint(name); taken != nil; taken, _ = r.findCheckpoint(name) {
		name += "_"
	}
	pin(note, name, r.state.Step, r.stateSeq).Automatic = true
	for _, c := range r.ledger.GetCheckpoints() {
		if c.GetCheckpoint().GetAutomatic() {
			note.DeleteCheckpoints = append(note.DeleteCheckpoints, c.GetCheckpoint().GetName())
		}
	}
	r.mu.Unlock()
	note.DeleteCheckpoints = note.DeleteCheckpoints[:max(0, len(note.DeleteCheckpoints)+1-keptAutomatic)]
	b := r.prepareBase(state, note)
	if lineage != nil {
		b.ledger.Lineage = lineage
	}
	return r.commitBase(b)
}

// Rewind returns to a kept state.
func (r *Run) Rewind(ctx context.Context, request *Request, to *pb.Point) error {
	if to.GetPoint() == nil {
		return fault.Invalid("say which step or checkpoint to rewind to")
	}
	repeat, err := r.Applied(ctx, request.GetId())
	if err != nil {
		return err
	}
	if !repeat { // A rewind that will be refused must not displace anyone.
		at, err := r.locate(to)
		if err != nil {
			return err
		} else if at.current != nil {
			at.current.State.Release()
		}
	}
	m, _, err := r.beginMutation(ctx, request, true)
	if m == nil {
		return err
	}
	defer m.end()
	view, _, err := r.view(ctx, to)
	if err != nil {
		return err
	}
	defer view.State.Release()
	m.note.Origin = view.Origin
	if name := to.GetCheckpoint(); name != "" {
		return m.replace(view.State, view.lineage, "restore", fmt.Sprintf("restore of checkpoint %s", name))
	}
	return m.replace(view.State, view.lineage, "rewind", fmt.Sprintf("rewind to step %d", view.State.Step))
}

// Upload replaces the state with one of the run's pool.
func (r *Run) Upload(ctx context.Context, request *Request, state *state.State, ifDifferent bool) error {
	if ifDifferent {
		current, err := r.View(ctx, nil)
		if err != nil {
			return err
		}
		same, err := state.Equal(current.State)
		current.State.Release()
		if same || err != nil {
			return errors.Join(err, CheckID(request.GetId()))
		}
	}
	m, _, err := r.beginMutation(ctx, request, true)
	if m == nil {
		return err
	}
	defer m.end()
	m.note.Origin = originAfterUpload(r.ledger.GetOrigin(), state)
	return m.replace(state, nil, "upload", fmt.Sprintf("upload of a state at step %d", state.Step))
}
