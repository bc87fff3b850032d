//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"runtime"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
)

// passes is the work on memory that no same-host step can avoid, in one process and with no messages: the
// gradient is copied to where a server may read it and hashed, so that a repeat can be told from other bytes; the
// update goes to spare state; and the result is copied to the caller's spare array.
type passes struct {
	update        optimizer.Update
	state, spare  optimizer.Slots[float32]
	shown, answer []float32
	// model, if there is one, is compared with what was shown, and then given the answer.
	model []float32
}

// stepPasses divides the passes evenly among the cores, so that nothing crosses between their caches.
func stepPasses(ctx context.Context, j *job, intoModel bool) (*outcome, error) {
	initial, sent := j.initial()[only].Float32s(), j.gradientsOnHugePages()
	p := &passes{state: freshSlots(initial), spare: freshSlots(initial), shown: onHugePages(initial), answer: onHugePages(initial)}
	if intoModel {
		p.model = onHugePages(initial)
	}
	buffers := make([][passElements]float32, runtime.GOMAXPROCS(0))
	onAllCores := func(work func(buffer []float32, from, to int) error) error {
		var group errgroup.Group
		share := (len(initial)/len(buffers) + 64) &^ 63
		for core := range buffers {
			group.Go(func() error {
				return work(buffers[core][:], min(core*share, len(initial)), min((core+1)*share, len(initial)))
			})
		}
		return group.Wait()
	}
	var progress optimizer.Progress
	return race(ctx, j, lane{
		step: func(_ context.Context, turn int) error {
			p.update = j.Rule.Plan(j.hyperparameters(), progress).ForModelSize(4 * int64(len(initial)))
			err := onAllCores(func(buffer []float32, from, to int) error { return p.run(sent[turn], buffer, from, to) })
			progress, p.state, p.spare, p.shown, p.answer = p.update.Next(), p.spare, p.state, p.answer, p.shown
			if err != nil || !intoModel {
				return err
			}
			return onAllCores(func(_ []float32, from, to int) error {
				kernel.CopyPastCache(tensor.Bytes(p.model[from:to]), tensor.Bytes(p.shown[from:to]))
				return nil
			})
		},
		parameters: func() client.Tensors { return client.Tensors{only: client.NewTensor(p.shown)} },
	})
}

func (p *passes) run(gradient, buffer []float32, from, end int) error {
	if p.model != nil && !bytes.Equal(tensor.Bytes(p.model[from:end]), tensor.Bytes(p.shown[from:end])) {
		return errors.New("the model is not what was written to it")
	}
	for ; from < end; from += passElements {
		to := min(from+passElements, end)
		shared := buffer[:copy(buffer, gradient[from:to])]
		xxh3.Hash(tensor.Bytes(shared))
		if _, err := optimizer.Exchange(p.update, cut(p.spare, from, to), cut(p.state, from, to), shared, shared); err != nil {
			return err
		}
		kernel.CopyPastCache(tensor.Bytes(p.answer[from:to]), tensor.Bytes(shared))
	}
	return nil
}
