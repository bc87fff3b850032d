//go:build linux

package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
)

// crowdWidth is how many sessions visitSessions has open at a time.
const crowdWidth = 16

func (j *job) connect(ctx context.Context) (*client.Client, error) {
	return client.Connect(ctx, j.Address, client.WithRetryTimeout(0))
}

func (j *job) options() []client.SessionOption {
	options := []client.SessionOption{client.WithChunkBytes(j.ChunkBytes)}
	if j.Wire != "" {
		half := map[string]client.DType{"bfloat16": client.BFloat16, "float16": client.Float16}[j.Wire]
		options = append(options, client.SendAs(half), client.ReceiveAs(half))
	}
	return options
}

func (j *job) create(
	ctx context.Context, c *client.Client, index int, initial client.Tensors,
) (*client.Session, error) {
	var settings client.Settings
	if !j.Durable {
		settings.Durability = client.DurableCheckpoints
	}
	if j.Workers > 0 {
		settings.Rounds = &client.Rounds{Workers: uint32(j.Workers)}
	}
	state := &client.State{Rule: j.Rule, Groups: []*client.Hyperparameters{j.Hyperparameters}, Parameters: initial}
	return c.Create(ctx, fmt.Sprint("s", index), state, append(j.options(), client.WithSettings(settings))...)
}

// stepSessions gives each session or worker a connection of its own, as if it were another process.
func stepSessions(ctx context.Context, j *job) (*outcome, error) {
	initial, gradients := j.initial(), j.gradients()
	lanes := make([]lane, max(j.Sessions, j.Workers))
	for i := range lanes {
		c, err := j.connect(ctx)
		if err != nil {
			return nil, err
		}
		defer c.Close()
		var s *client.Session
		if i < j.Sessions {
			s, err = j.create(ctx, c, i, initial)
			if err != nil {
				return nil, err
			}
			defer s.Close()
		}
		var options []client.StepOption
		if j.Workers > 0 {
			s, err = c.Open(ctx, "s0", append(j.options(), client.AsWorker(fmt.Sprintf("w%04d", i)))...)
			if err != nil {
				return nil, err
			}
			defer s.Close()
			options = append(options, client.WithWeight(float64(i+1)))
		}
		lanes[i] = lane{parameters: s.Parameters, step: func(ctx context.Context, turn int) error {
			_, err := s.Step(ctx, gradients[turn], options...)
			return err
		}}
	}
	return race(ctx, j, lanes...)
}

// visitSessions creates, steps and closes each session. Its times are those of whole visits.
func visitSessions(ctx context.Context, j *job) (*outcome, error) {
	c, err := j.connect(ctx)
	if err != nil {
		return nil, err
	}
	defer c.Close()
	initial, gradients := j.initial(), j.gradients()
	var (
		mu     sync.Mutex
		result outcome
	)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(crowdWidth)
	start := time.Now()
	for i := range j.Sessions {
		group.Go(func() error {
			began := time.Now()
			s, err := j.create(ctx, c, i, initial)
			if err != nil {
				return err
			}
			defer s.Close()
			for k := range j.Warmup + j.Steps {
				if _, err := s.Step(ctx, gradients[j.turn(i, k)]); err != nil {
					return err
				}
			}
			mu.Lock()
			defer mu.Unlock()
			result.Seconds = append(result.Seconds, time.Since(began).Seconds())
			result.Parameters, err = j.fold(s.Parameters(), result.Parameters)
			return err
		})
	}
	err = group.Wait()
	result.Elapsed = time.Since(start).Seconds()
	return &result, err
}
