package state

import (
	"errors"

	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

// beginUpdate makes a tensor ready for the first piece of its gradient.
func (a *Attempt) beginUpdate(index int) error {
	t := &a.next.Tensors[index]
	if a.edit.GetAmend() {
		return fault.Invalid("tensor %q: only a step takes a gradient", t.Name)
	}
	if t.Updates >= maxCount {
		return fault.Limit("tensor %q has had 2^53 updates, which is the limit; upload the state with a lower count",
			t.Name)
	}
	if err := a.completeBefore(index, gradientPlace); err != nil {
		return err
	}
	if !t.Holds(Parameters) && t.Count > 0 {
		return fault.Invalid("tensor %q is new: send its parameters before its gradient", t.Name)
	}
	if a.next.Has(t, Probe) && a.Begun(index, Parameters) && t.Holds(Velocity) {
		return fault.Invalid("tensor %q: under rule %s, new parameters move the probe; send them as an amendment, "+
			"and take the gradient at the probe that comes back", t.Name, a.next.Rule)
	}
	if a.sources == nil {
		a.sources = make([]Tensor, len(a.next.Tensors))
		for i := range a.next.Tensors {
			a.modelBytes += a.next.Tensors[i].Bytes()
		}
		a.cores = updateCores(a.modelBytes, a.stored)
	}
	a.sources[index] = *t
	plan := a.plan(index)
	t.Updates, t.ProbeMomentum = plan.Next().Updates, plan.Next().ProbeMomentum
	written := plan.Writes()
	if a.restarts(index) { // The rule may leave the velocity alone.
		written |= optimizer.SlotVelocity.Set()
	}
	for slot := range written.All() {
		if err := a.own(index, slot); err != nil {
			return err
		}
	}
	if t.isQuantizedBy(a.edit) {
		return a.own(index, heldPlace)
	}
	t.dropHeld()
	return nil
}

func (a *Attempt) plan(index int) optimizer.Update {
	source := &a.sources[index]
	const crowding = 4 // Transfers, and a client on this machine, leave the state about a quarter of the cache.
	plan := a.next.Rule.Plan(a.next.Groups[source.Group], source.progress())
	return plan.ForModelSize(crowding * a.modelBytes).OnCores(a.cores)
}

// update runs the rule on one piece of a gradient.
func (a *Attempt) update(p Piece) error {
	t := &a.next.Tensors[p.Tensor]
	applyRule := apply[float64]
	if t.DType == tensor.Float32 {
		applyRule = apply[float32]
	}
	held, err := a.heldBefore(p)
	if err != nil {
		return err
	}
	norms, err := applyRule(a.plan(p.Tensor), t, &a.sources[p.Tensor], p)
	if bad, ok := errors.AsType[*optimizer.NotFiniteError](err); ok {
		bad.Index += int(p.Offset)
		remedy := "lower the learning rate or scale the gradient"
		if bad.What == "gradient" {
			remedy = "skip this batch or compute the gradient again"
		}
		return fault.NotFinite(t.Name, int64(bad.Index), "%v; nothing was changed, so %s", bad, remedy)
	}
	a.norms.Gradient += norms.Gradient
	a.norms.Velocity += norms.Velocity
	a.norms.Displacement += norms.Displacement
	if a.restarts(p.Tensor) {
		clear(t.under(optimizer.SlotVelocity, p))
	}
	if err != nil || len(held) == 0 {
		return err
	}
	return a.moveHeld(held, p)
}

func apply[T optimizer.Float](plan optimizer.Update, t, source *Tensor, p Piece) (optimizer.SquaredNorms, error) {
	var dst, src optimizer.Slots[T]
	for slot := range plan.Writes().All() {
		*dst.At(slot) = tensor.View[T](t.under(slot, p))
		if source.blocks[slot] != nil {
			*src.At(slot) = tensor.View[T](source.under(slot, p))
		} else {
			*src.At(slot) = *dst.At(slot)
			clear(*src.At(slot))
		}
	}
	if p.Exchange != nil {
		return optimizer.Exchange(plan, dst, src, tensor.View[T](p.Data), tensor.View[T](p.Exchange))
	}
	return optimizer.Apply(plan, dst, src, tensor.View[T](p.Data))
}

// under returns the memory of a slot that a piece covers.
func (t *Tensor) under(slot optimizer.Slot, p Piece) []byte {
	return t.blocks[slot].data[p.Offset*t.ElementSize():][:len(p.Data)]
}

func (a *Attempt) restarts(index int) bool {
	return a.edit.GetRestart() && a.next.Tensors[index].Holds(Velocity)
}
