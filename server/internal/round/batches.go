package round

import (
	"iter"
	"runtime"
	"sync"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// batchElements is how much of the mean one goroutine computes before it hands that over.
	batchElements = 4 * meanElements
	// maxAveragers is about as many as the memory can feed.
	maxAveragers = 4
)

// batch is consecutive pieces of the mean. Their values are there once done has been received from.
type batch struct {
	pieces []state.Piece
	memory *[]byte
	done   chan error
}

// batches cuts the tensors into pieces of at most meanElements, and makes room for them.
func batches(tensors []state.Tensor) iter.Seq[*batch] {
	const batchBytes = 4 * batchElements
	return func(yield func(*batch) bool) {
		var b *batch
		var room []byte
		for index, t := range tensors {
			for offset := int64(0); offset == 0 || offset < t.Count; offset += meanElements {
				size := int(min(meanElements, t.Count-offset) * t.ElementSize())
				if b == nil || size > len(room) {
					if b != nil && !yield(b) {
						return
					}
					b = &batch{memory: bufpool.Get(batchBytes), done: make(chan error, 1)}
					room = *b.memory
				}
				b.pieces = append(b.pieces, state.Piece{Tensor: index, Slot: slotOf(t.Spec), Offset: offset, Data: room[:size]})
				room = room[(size+7)&^7:]
			}
		}
		if b != nil {
			yield(b)
		}
	}
}

// eachMean hands the pieces of the contributions' mean to apply, in order, while other cores compute the next.
func eachMean(tensors []state.Tensor, all []*Contribution, weights []float64, apply func(state.Piece) error) error {
	averagers := min(runtime.GOMAXPROCS(0), maxAveragers)
	var pending []*batch
	var running sync.WaitGroup
	defer running.Wait() // The contributions must outlive their readers.
	applyOldest := func() error {
		b := pending[0]
		pending = pending[1:]
		defer bufpool.Put(b.memory)
		err := <-b.done
		for i := 0; i < len(b.pieces) && err == nil; i++ {
			err = apply(b.pieces[i])
		}
		return err
	}
	for b := range batches(tensors) {
		running.Go(func() { b.done <- b.compute(tensors, all, weights) })
		if pending = append(pending, b); len(pending) > averagers {
			if err := applyOldest(); err != nil {
				return err
			}
		}
	}
	for len(pending) > 0 {
		if err := applyOldest(); err != nil {
			return err
		}
	}
	return nil
}

func (b *batch) compute(tensors []state.Tensor, all []*Contribution, weights []float64) error {
	sums, spare := bufpool.Get(8*meanElements), bufpool.Get(together*8*meanElements)
	defer bufpool.Put(sums)
	defer bufpool.Put(spare)
	m := newMean(weights, *sums)
	for _, p := range b.pieces {
		t := tensors[p.Tensor].Spec
		if err := m.of(t, p.Data, func(i int) ([]byte, error) {
			return all[i].values.Peek((*spare)[i%together*len(p.Data):][:len(p.Data)], all[i].starts[p.Tensor]+p.Offset*t.ElementSize())
		}); err != nil {
			return err
		}
	}
	return nil
}
