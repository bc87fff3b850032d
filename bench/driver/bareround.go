//go:build linux

package main

import (
	"runtime"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
)

// contribute takes a whole gradient from shared memory, and when the round has been stored, puts the parameters there.
func (c *bareCaller) contribute(worker int) error {
	err := c.eachChunk(func(from, to int, shared []float32) ([]float32, error) {
		kernel.CopyPastCache(tensor.Bytes(c.contributions[worker][from:to]), tensor.Bytes(shared))
		xxh3.Hash(tensor.Bytes(shared))
		return nil, nil
	})
	if err == nil {
		err = c.awaitRound()
	}
	if err != nil {
		return err
	}
	return c.eachChunk(func(from, to int, shared []float32) ([]float32, error) {
		kernel.Copy(tensor.Bytes(shared), tensor.Bytes(c.state.Parameters[from:to]))
		return nil, nil
	})
}

func (s *bareSession) awaitRound() error {
	s.mu.Lock()
	closed := s.closed
	if s.arrived++; s.arrived < s.Workers {
		s.mu.Unlock()
		<-closed
		return nil
	}
	defer close(closed)
	defer s.mu.Unlock()
	s.arrived, s.closed = 0, make(chan struct{})
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for from, length := 0, s.log.piece/4; from < len(s.state.Parameters); from += length {
		group.Go(func() error { return s.applyMean(from, min(from+length, len(s.state.Parameters))) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return s.commit()
}

func (s *bareSession) applyMean(from, end int) error {
	const block = 8 << 10
	sums, mean := make([]float64, block), make([]float32, block)
	for ; from < end; from += block {
		to := min(from+block, end)
		clear(sums)
		for worker := 0; worker < s.Workers; worker += 4 {
			var sources [4][]float32
			var weights [4]float64 // Zero for those past the last worker.
			for i := range min(4, s.Workers-worker) {
				weights[i] = float64(worker + i + 1)
			}
			for i := range sources {
				sources[i] = s.contributions[(worker+i)%s.Workers][from:to]
			}
			kernel.AddFourWeighted(sums[:to-from], &sources, &weights)
		}
		kernel.Divide(mean[:to-from], sums, float64(s.Workers*(s.Workers+1)/2))
		if _, err := optimizer.Apply(s.update, cut(s.spare, from, to), cut(s.state, from, to), mean[:to-from]); err != nil {
			return err
		}
		s.log.write(4*from, tensor.Bytes(mean[:to-from]))
	}
	return nil
}
