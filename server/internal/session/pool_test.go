package session_test

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/session"
)

type spilled struct {
	*bytes.Reader
	io.Closer
}

func TestMemoryIsTwiceTheStateAndThreeTimesWithSlowReaders(t *testing.T) {
	const count, stateBytes = 1 << 20, 2 * 8 << 20
	pool := &session.Pool{
		Admit: func(int64) error { return nil },
		Spill: func(data []byte) (session.Spilled, error) {
			return spilled{bytes.NewReader(bytes.Clone(data)), io.NopCloser(nil)}, nil
		},
	}
	var current *session.State
	commit := func(attempt *session.Attempt, slot pb.Slot) {
		require.NoError(t, attempt.Apply(session.Piece{Slot: slot, Data: tensor.Bytes(slices.Repeat([]float64{1}, count))}))
		_, err := attempt.Finish()
		require.NoError(t, err)
		next := attempt.Commit()
		pool.Advance(current, next)
		current = next
	}
	step := func() {
		attempt, err := current.Begin(&session.Edit{})
		require.NoError(t, err)
		commit(attempt, session.Gradient)
	}
	attempt, err := pool.Load(&pb.State{Rule: "momentum", Groups: []*pb.Hyperparameters{{Lr: new(1.0)}}, Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{count}}}}, false)
	require.NoError(t, err)
	commit(attempt, session.Parameters)
	for range 4 {
		step()
	}
	require.EqualValues(t, 2*stateBytes, pool.Allocated())

	var readers []*session.State
	for range 6 {
		readers = append(readers, current.Retain())
		step()
		require.LessOrEqual(t, pool.Allocated(), int64(3*stateBytes))
	}
	for _, state := range readers {
		last := make([]float64, 1)
		require.NoError(t, state.Tensors[0].Read(session.Parameters, tensor.Bytes(last), count-1))
		require.Equal(t, 1-float64(state.Step), last[0])
		state.Release()
	}
	require.LessOrEqual(t, pool.Allocated(), int64(2*stateBytes))

	readers = nil
	for range 6 { // The replies to steps that were broken off are slow readers too.
		attempt, err := current.Begin(&session.Edit{})
		require.NoError(t, err)
		require.NoError(t, attempt.Apply(session.Piece{Slot: session.Gradient, Data: make([]byte, 8)}))
		readers = append(readers, attempt.Next().Retain())
		attempt.Abort()
		require.LessOrEqual(t, pool.Allocated(), int64(3*stateBytes))
	}
	for _, state := range readers {
		state.Release()
	}
	pool.Advance(current, nil)
	require.Zero(t, pool.Allocated())
}
