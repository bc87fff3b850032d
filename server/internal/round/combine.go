package round

import (
	"runtime"
	"sync"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/round/aggregate"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// batchBytes is how much of the aggregate one goroutine computes before it hands that over.
	batchBytes = 16 * aggregate.MaxElements
	// maxCombiners is about as many as the memory can feed.
	maxCombiners = 4
)

// batch is consecutive pieces of the aggregate. Their values are there once done has been received from.
type batch struct {
	pieces []state.Piece
	memory *[]byte
	room   []byte
	done   chan error
}

// combiner applies the aggregate piece by piece, as far as all contributions have come, while other cores compute
// the next pieces.
type combiner struct {
	*attempt
	step    *committer.Step
	result  *Result
	counted []*Contribution
	layout  *layout
	method  *aggregate.Method

	filling *batch
	pending []*batch
	running sync.WaitGroup
}

func (a *attempt) combine(step *committer.Step, result *Result) error {
	counted, weights, scales := a.counted()
	c := &combiner{attempt: a, step: step, result: result, counted: counted, layout: a.all[0].values.layout}
	if len(counted) == 0 {
		result.addUnchanged(c.layout)
		c.announce()
		return nil
	}
	c.method = aggregate.New(a.plan.Rounds, weights, scales)
	defer c.running.Wait() // The contributions must outlive their readers.
	if err := c.addTensors(); err != nil {
		return err
	}
	return c.drain()
}

// addTensors takes the tensors in the order in which the first worker sends them.
func (c *combiner) addTensors() error {
	leader, sent := c.counted[0].values, 0
	for i, t := range c.layout.tensors {
		index := i
		if !c.layout.takes(i) {
			continue
		}
		if t.Count > 0 { // An empty one need not be sent.
			err := c.waitUntil(leader, func() (ok bool) {
				index, ok = leader.begun(sent)
				return ok
			})
			if err != nil {
				return err
			}
			sent++
		}
		if err := c.addTensor(index); err != nil {
			return err
		}
	}
	return nil
}

func (c *combiner) addTensor(index int) error {
	t := c.layout.tensors[index].Spec
	for offset := int64(0); offset == 0 || offset < t.Count; offset += aggregate.MaxElements {
		end := min(offset+aggregate.MaxElements, t.Count)
		for _, contribution := range c.counted {
			v := contribution.values
			if err := c.waitUntil(v, func() bool { return v.has(index, end) }); err != nil {
				return err
			}
		}
		piece := state.Piece{Tensor: index, Slot: slotOf(t), Offset: offset}
		if err := c.addPiece(piece, (end-offset)*t.ElementSize()); err != nil {
			return err
		}
	}
	return nil
}

// waitUntil finishes all that can be done before it waits for more of a contribution.
func (c *combiner) waitUntil(v *values, isReady func() bool) error {
	for !isReady() {
		if err := c.drain(); err != nil {
			return err
		}
		if err := c.await(v.grown); err != nil {
			return err
		}
	}
	return nil
}

func (c *combiner) addPiece(p state.Piece, size int64) error {
	if c.filling != nil && size > int64(len(c.filling.room)) {
		c.launch()
	}
	if len(c.pending) > min(runtime.GOMAXPROCS(0), maxCombiners) {
		if err := c.applyOldest(); err != nil {
			return err
		}
	}
	if c.filling == nil {
		memory := bufpool.Get(batchBytes)
		c.filling = &batch{memory: memory, room: *memory, done: make(chan error, 1)}
	}
	b := c.filling
	p.Data, b.room = b.room[:size], b.room[aligned(size):]
	b.pieces = append(b.pieces, p)
	return nil
}

func (c *combiner) launch() {
	b := c.filling
	c.filling, c.pending = nil, append(c.pending, b)
	c.running.Go(func() { b.done <- c.compute(b) })
}

func (c *combiner) drain() error {
	if b := c.filling; b != nil && len(c.pending) == 0 { // Another goroutine would only be waited for.
		b.done <- c.compute(b)
		c.filling, c.pending = nil, append(c.pending, b)
	} else if b != nil {
		c.launch()
	}
	for len(c.pending) > 0 {
		if err := c.applyOldest(); err != nil {
			return err
		}
	}
	return nil
}

func (c *combiner) compute(b *batch) error {
	for _, p := range b.pieces {
		t := c.layout.tensors[p.Tensor].Spec
		start := c.layout.starts[p.Tensor] + p.Offset*t.ElementSize()
		err := c.method.Combine(t, p.Data, func(i int, spare []byte, offset int) ([]byte, error) {
			return c.counted[i].values.buffer.Peek(spare, start+int64(offset))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *combiner) applyOldest() error {
	b := c.pending[0]
	c.pending = c.pending[1:]
	defer bufpool.Put(b.memory)
	if err := <-b.done; err != nil {
		return err
	}
	for _, p := range b.pieces {
		if err := c.result.apply(p, c.step.Apply); err != nil {
			return err
		}
	}
	c.announce()
	return c.checkWanted()
}

func (c *combiner) announce() {
	for _, contribution := range c.all {
		contribution.poke()
	}
}
