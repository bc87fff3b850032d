package server_test

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server"
)

func TestBusySessionsTakeTurnsInMemory(t *testing.T) {
	const sessions, size, steps = 6, 20_000, 150 // Two fit.
	h := start(t, server.Config{MemoryBudget: 1600 << 10})
	gradient := &pb.Chunk{Tensor: "w", Data: tensor.Bytes(slices.Repeat([]float64{-1}, size))}
	for i := range sessions {
		settings := &pb.Settings{Durability: pb.Durability(1 + i%2)}
		h.createWith(fmt.Sprint(i), vector("momentum", 1, 0, make([]float64, size)...), settings)
	}
	var clients sync.WaitGroup
	var slowest atomic.Int64 // All go on until the last has had its steps, so one that starved would never end.
	taken := make([]uint64, sessions)
	slowest.Store(sessions)
	for i := range sessions {
		clients.Go(func() {
			for ; slowest.Load() > 0; taken[i]++ {
				header := &pb.StepHeader{Session: fmt.Sprint(i), Step: taken[i]}
				_, err := h.exchange(&pb.StepRequest{Header: header, Chunks: []*pb.Chunk{gradient}})
				if !assert.NoError(t, err, "nobody is turned away") {
					slowest.Store(0)
				} else if taken[i]+1 == steps {
					slowest.Add(-1)
				}
			}
		})
	}
	clients.Wait()
	swaps, total := h.metric("optstate_unloaded_sessions_total"), 0.0
	for i, count := range taken {
		assert.EqualValues(t, count, h.w(fmt.Sprint(i), nil)[size-1])
		total += float64(count)
	}
	assert.Less(t, swaps, total/5, "a turn is many steps long")
}

func TestASessionBeyondALoweredLimitCanBeDeleted(t *testing.T) {
	for name, config := range map[string]server.Config{
		"bytes": {MaxSessionBytes: 100}, "budget": {MemoryBudget: 1 << 10, MaxSessionBytes: 1 << 20}, "tensors": {MaxTensors: 1},
	} {
		t.Run(name, func(t *testing.T) {
			h := start(t, server.Config{})
			state := vector("momentum", 1, 0, make([]float64, 1000)...)
			state.Tensors = append(state.Tensors, &pb.Tensor{Name: "b", Shape: []uint64{1}})
			state.Chunks = append(state.Chunks, values("b", 1))
			h.create("run", state)
			config.Data, config.Logger = h.config.Data, h.config.Logger
			h.config = config
			h.restart()

			c := servertest.Connect(t, h.conn.Target())
			require.ErrorIs(t, second(c.Handle("run").Info(h.ctx)), client.ErrLimit)
			require.NoError(t, c.Handle("run").Delete(h.ctx))
			require.ErrorIs(t, second(c.Handle("run").Info(h.ctx)), client.ErrNotFound)
		})
	}
}
