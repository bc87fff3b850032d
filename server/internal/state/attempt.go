package state

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

// Attempt is a change in progress. After an error it can only be aborted.
type Attempt struct {
	*Intake
	base, next *State
	edit       *Edit
	// stored says that the pieces come from our own storage. They were checked when they were first applied,
	// and the base is the caller's alone, so they are applied in place.
	stored bool
	// sources holds, for each tensor whose gradient has begun, what its update reads.
	sources    []Tensor
	modelBytes int64
	cores      int
	norms      optimizer.SquaredNorms
	// saving is set if the next state is a saved one.
	saving *saving
}

// Begin starts a step or an amendment. The caller retains the state until the attempt has ended.
func (s *State) Begin(edit *Edit) (*Attempt, error) { return s.begin(edit, false) }

// Replay is Begin for a stored record and a state that nobody else holds. The state is used up, whether the
// attempt commits or not.
func (s *State) Replay(edit *Edit) (*Attempt, error) {
	if edit.GetSave() != nil {
		return s.replaySave(edit)
	}
	return s.begin(edit, true)
}

// Load starts to build a state from its description. Chunks in the description are left to the caller.
func (p *Pool) Load(description *pb.State, stored bool) (*Attempt, error) {
	if description.GetRule() == string(NoRule) {
		return p.loadSaved(description)
	}
	rule, err := optimizer.ParseRule(description.GetRule())
	switch {
	case err != nil:
		return nil, fault.Invalid("%.400v", err)
	case len(description.GetTensors()) == 0:
		return nil, fault.Invalid("the state has no tensors")
	case description.GetStep() > maxCount:
		return nil, fault.Invalid("the state is at step %d, and the limit is 2^53", description.GetStep())
	}
	empty := &State{Rule: rule, Step: description.GetStep(), pool: p}
	a, err := empty.begin(&Edit{
		Amend: true, Groups: description.GetGroups(), AddTensors: description.GetTensors(),
		Extra: description.GetExtra(), WorkerExtra: description.GetWorkerExtra(),
	}, stored)
	if err == nil {
		a.unspecified = Parameters
	}
	return a, err
}

func (s *State) begin(edit *Edit, stored bool) (*Attempt, error) {
	if s.IsSaved() {
		return nil, refuseStep()
	}
	if s.Step >= maxCount && !edit.GetAmend() {
		return nil, fault.Limit("the session is at step 2^53, which is the limit; upload its state with a lower step")
	}
	next := s.successor()
	if err := next.edit(edit); err != nil {
		next.Release()
		return nil, err
	}
	return &Attempt{Intake: NewIntake(next), base: s, next: next, edit: edit, stored: stored}, nil
}

// Next returns the state that is being made. Retained, it keeps the results of Apply readable whatever
// becomes of the attempt.
func (a *Attempt) Next() *State { return a.next }

// AddWorkerExtra takes harness state that arrives after the description of a state that is being loaded.
func (a *Attempt) AddWorkerExtra(extra map[string][]byte) error {
	if a.saving != nil {
		return errNoWorkers
	}
	return a.next.edit(&Edit{WorkerExtra: extra})
}

// Apply takes the next piece of a slot. After a piece of a gradient, that range of the tensor in Next is final.
func (a *Attempt) Apply(p Piece) error {
	first, err := a.Accept(p)
	if err != nil {
		return err
	}
	if a.saving != nil {
		return a.applySaved(p, first)
	}
	if p.Slot != Gradient {
		return a.replace(p, first)
	}
	if first {
		if err := a.beginUpdate(p.Tensor); err != nil {
			return err
		}
	}
	return a.update(p)
}

func (a *Attempt) isNew(index int) bool {
	return index >= len(a.base.Tensors)-len(a.edit.GetRemoveTensors())
}

func (a *Attempt) replace(p Piece, first bool) error {
	t := &a.next.Tensors[p.Tensor]
	place, _ := placeOf(p.Slot)
	if first {
		switch slot := tensor.SlotName(p.Slot); {
		case a.Begun(p.Tensor, Gradient):
			return fault.Invalid("tensor %q: send its %s before its gradient", t.Name, slot)
		case p.Slot != Parameters && !a.isNew(p.Tensor):
			return fault.Invalid("tensor %q: a step cannot replace its %s; upload the state instead", t.Name, slot)
		case p.Slot == Held && t.DType != tensor.Float32:
			return fault.Invalid("tensor %q: only a float32 tensor has held weights", t.Name)
		case p.Slot != Held && !a.next.Rule.Slots().Has(place):
			return fault.Invalid("tensor %q: rule %s has no %s", t.Name, a.next.Rule, slot)
		}
		if err := a.own(p.Tensor, place); err != nil {
			return err
		}
		if !a.isNew(p.Tensor) {
			t.dropHeld()
		}
	}
	if !a.stored {
		if err := t.CheckValues(p); err != nil {
			return err
		}
	}
	copy(t.under(place, p), p.Data)
	return nil
}

// own gives the next state a block of a slot that this attempt may write.
func (a *Attempt) own(index int, slot optimizer.Slot) error {
	t := &a.next.Tensors[index]
	shared := t.blocks[slot]
	if shared != nil && (a.stored || a.isNew(index) || shared != a.base.counterpart(a.next, index).blocks[slot]) {
		return nil
	}
	spare, err := a.next.pool.acquire(t.Bytes())
	if err != nil {
		return err
	}
	t.blocks[slot] = spare
	if shared != nil {
		shared.release()
	}
	return nil
}

// Outcome is what a finished attempt did.
type Outcome struct {
	Norms optimizer.SquaredNorms
	// Replaced lists the tensors that changed with no gradient, and so are final only now.
	Replaced []int
	// Moved says that the point at which to take a gradient has changed for one of those that is not new, or that
	// a trained tensor was removed.
	Moved bool
}

// Finish completes the next state, and refuses it if anything is missing.
func (a *Attempt) Finish() (Outcome, error) {
	outcome := Outcome{Norms: a.norms}
	if err := a.Complete(); err != nil {
		return outcome, err
	}
	if a.saving != nil {
		return outcome, a.finishSaved()
	}
	for _, name := range a.edit.GetRemoveTensors() {
		outcome.Moved = outcome.Moved || !a.base.Tensors[a.base.index[name]].Buffer
	}
	for index := range a.next.Tensors {
		if a.Begun(index, Gradient) || !a.isNew(index) && !a.Begun(index, Parameters) && !a.restarts(index) {
			continue
		}
		if err := a.finishReplaced(index); err != nil {
			return outcome, err
		}
		t := &a.next.Tensors[index]
		outcome.Replaced = append(outcome.Replaced, index)
		if !a.isNew(index) && !t.Buffer && (a.Begun(index, Parameters) || a.next.Has(t, Probe)) {
			outcome.Moved = true
		}
	}
	if !a.edit.GetAmend() {
		a.next.Step++
	}
	if len(a.edit.GetAddTensors()) > 0 { // Slots that were supplied may be more than the rule would write.
		return outcome, a.next.admit(a.edit)
	}
	return outcome, nil
}

func (a *Attempt) finishReplaced(index int) error {
	t := &a.next.Tensors[index]
	if !t.Holds(Parameters) && t.Count > 0 {
		return fault.Invalid("tensor %q is declared, but its parameters were not sent", t.Name)
	}
	if a.isNew(index) {
		if err := a.own(index, optimizer.SlotParameters); err != nil { // An empty tensor needs no chunk.
			return err
		}
	} else {
		a.next.issueProbe(t)
	}
	if a.restarts(index) {
		if err := a.own(index, optimizer.SlotVelocity); err != nil {
			return err
		}
		clear(t.block(Velocity).data)
	}
	if a.stored {
		return nil
	}
	return a.next.checkProbe(t)
}

func (s *State) checkProbe(t *Tensor) error {
	if !s.Has(t, Probe) || !t.Holds(Velocity) {
		return nil
	}
	return t.Scan(Probe, func(data []byte, index int64) error {
		return t.CheckValues(Piece{Slot: Probe, Offset: index, Data: data})
	})
}

// Commit ends an attempt that has finished, and returns its state.
func (a *Attempt) Commit() *State {
	next := a.next
	a.next = nil
	a.saving.close()
	return next
}

// Abort ends the attempt, and does nothing if it has ended.
func (a *Attempt) Abort() {
	if next := a.Commit(); next != nil {
		next.pool.Retire(next, a.base) // A slow reader may hold it.
		next.Release()
	}
}
