//go:build linux

package main

import (
	"context"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
)

// lane is one caller.
type lane struct {
	// step sends gradient 0 or 1, and returns once the new parameters can be read.
	step       func(ctx context.Context, turn int) error
	parameters func() client.Tensors
}

// outcome is the Outcome of timing.py.
type outcome struct {
	Seconds    []float64
	Elapsed    float64
	Parameters []byte
}

// race runs the lanes at once. The timed steps begin when all have warmed up.
func race(ctx context.Context, j *job, lanes ...lane) (*outcome, error) {
	runtime.GC()
	if _, err := timeSteps(ctx, j, lanes, 0, j.Warmup); err != nil {
		return nil, err
	}
	result, err := timeSteps(ctx, j, lanes, j.Warmup, j.Steps)
	if err != nil {
		return nil, err
	}
	for _, l := range lanes {
		result.Parameters, err = j.fold(l.parameters(), result.Parameters)
		if err != nil {
			return nil, err
		}
	}
	return result, nil
}

func timeSteps(ctx context.Context, j *job, lanes []lane, first, count int) (*outcome, error) {
	group, ctx := errgroup.WithContext(ctx)
	seconds := make([][]float64, len(lanes))
	start := time.Now()
	for i, l := range lanes {
		seconds[i] = make([]float64, count)
		group.Go(func() error {
			for k := range count {
				began := time.Now()
				if err := l.step(ctx, j.turn(i, first+k)); err != nil {
					return err
				}
				seconds[i][k] = time.Since(began).Seconds()
			}
			return nil
		})
	}
	err := group.Wait()
	return &outcome{Elapsed: time.Since(start).Seconds(), Seconds: slices.Concat(seconds...)}, err
}
