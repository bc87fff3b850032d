package optimizer

import "github.com/optstate/optstate/internal/kernel"

// Progress is the part of a tensor's state that is not an array.
type Progress struct {
	// Updates counts the updates that the tensor has had.
	Updates uint64
	// HasVelocity and HasSecondMoment say that the slot was written by an update
	// or supplied by the caller. Without them SGD starts its velocity as the
	// gradient, and Adagrad its second moment as InitialAccumulator.
	HasVelocity, HasSecondMoment bool
	// ProbeMomentum is the β that made the current probe, under Nesterov only.
	// The next update uses it too, whatever the hyperparameters say by then. Whoever
	// issues a tensor's first probe must set it.
	ProbeMomentum float64
}

// Holding returns the progress of a tensor that has these slots so far.
func (p Progress) Holding(slots SlotSet) Progress {
	p.HasVelocity, p.HasSecondMoment = slots.Has(SlotVelocity), slots.Has(SlotSecondMoment)
	return p
}

// Update is one tensor's next update, with its scalars resolved.
type Update struct {
	rule   *definition
	h      Hyperparameters
	step   kernel.Step
	writes SlotSet
	cores  int
	next   Progress
}

// Plan resolves the next update of a tensor that has come as far as p. The
// hyperparameters must have passed [Rule.Validate]. Plan does not allocate, and
// gives the same bits on every platform.
func (r Rule) Plan(h Hyperparameters, p Progress) Update {
	d := r.definition()
	u := Update{rule: d, h: h, writes: d.slots | SlotParameters.Set(), next: p}
	if d.unused != nil {
		u.writes &^= d.unused(h)
	}
	if d.plan != nil {
		u.step = d.plan(h, p)
	}
	if d.probes {
		u.next.ProbeMomentum = h.Momentum
	}
	u.next.Updates++
	u.next.HasVelocity = p.HasVelocity || u.writes.Has(SlotVelocity)
	u.next.HasSecondMoment = p.HasSecondMoment || u.writes.Has(SlotSecondMoment)
	return u
}

// streamingBytes is the size of parameters from which a state and its spare copy
// outgrow a typical last-level cache.
const streamingBytes = 12 << 20

// ForModelSize tells the update how many bytes of parameters the whole step covers,
// which [Apply] cannot see from one chunk. It changes no result, but a large model
// is written to a spare copy faster, in chunks that start on a multiple of 64 bytes.
func (u Update) ForModelSize(bytes int64) Update {
	u.step.Streams = u.step.Streams || bytes >= streamingBytes
	return u
}

// OnCores has [Apply] share each chunk among so many cores, however short the chunks are. That pays when they come
// in quick succession, the model is too large for the cache, and the cores are idle. It changes no bit of the state.
func (u Update) OnCores(cores int) Update {
	u.cores = cores
	return u
}

// Writes returns the slots that the update reads and writes, the parameters among them.
func (u Update) Writes() SlotSet { return u.writes }

// Next returns the tensor's progress once the update has been applied to all of it.
func (u Update) Next() Progress { return u.next }
