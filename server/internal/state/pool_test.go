package state_test

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/offheap"
	"github.com/optstate/optstate/server/internal/state"
)

type spilled struct {
	*bytes.Reader
	io.Closer
}

// stepper is a session of one float64 tensor with a velocity, each step of which subtracts 1.
type stepper struct {
	*testing.T
	pool    *state.Pool
	current *state.State
	ones    []byte
}

func newStepper(t *testing.T, stateBytes uint64, cache *offheap.Cache) *stepper {
	s := &stepper{T: t, ones: tensor.Bytes(slices.Repeat([]float64{1}, int(stateBytes/16))), pool: &state.Pool{
		Admit: func(int64) error { return nil },
		Spill: func(data []byte) (state.Spilled, error) {
			return spilled{bytes.NewReader(bytes.Clone(data)), io.NopCloser(nil)}, nil
		},
		Cache: cache,
	}}
	tensors := []*pb.Tensor{{Name: "w", Shape: []uint64{stateBytes / 16}}}
	attempt, err := s.pool.Load(&pb.State{
		Rule: "momentum", Groups: []*pb.Hyperparameters{{Lr: new(1.0)}}, Tensors: tensors,
	}, false)
	require.NoError(t, err)
	s.commit(attempt, state.Parameters)
	for range 3 {
		s.step()
	}
	require.EqualValues(t, 2*stateBytes, s.pool.Allocated())
	t.Cleanup(func() {
		s.pool.Advance(s.current, nil)
		require.Zero(t, s.pool.Allocated())
	})
	return s
}

func (s *stepper) commit(attempt *state.Attempt, slot pb.Slot) {
	for at := 0; at < len(s.ones); at += state.PieceBytes {
		require.NoError(s, attempt.Apply(state.Piece{
			Slot: slot, Offset: int64(at / 8), Data: s.ones[at:][:state.PieceBytes],
		}))
	}
	_, err := attempt.Finish()
	require.NoError(s, err)
	next := attempt.Commit()
	s.pool.Advance(s.current, next)
	s.current = next
}

func (s *stepper) step() {
	attempt, err := s.current.Begin(&state.Edit{})
	require.NoError(s, err)
	s.commit(attempt, state.Gradient)
}

func TestStepsBesideASlowReaderWaitAndAllocateOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const stateBytes = state.CheapBytes + 1<<20
		s := newStepper(t, stateBytes, nil)
		reader := s.current.Retain()
		s.step()
		s.step()
		began := time.Now()
		for range 3 {
			require.EqualValues(t, 3*stateBytes, s.pool.Allocated())
			s.step()
		}
		require.Zero(t, time.Since(began))
		reader.Release()
		require.EqualValues(t, 2*stateBytes, s.pool.Allocated())
	})
}

func TestAStepOfALargeStateTakesTheMemoryOfAReaderThatIsAboutToFinish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const stateBytes = state.CheapBytes + 1<<20
		s, began := newStepper(t, stateBytes, nil), time.Now()
		time.AfterFunc(time.Millisecond, s.current.Retain().Release)
		s.step()
		s.step()
		require.Equal(t, time.Millisecond, time.Since(began))
	})
}

func TestTheThirdCopyOfACheapStateServesTheNextReaderToo(t *testing.T) {
	const stateBytes = 1 << 20
	cache := &offheap.Cache{Limit: state.CheapBytes}
	t.Cleanup(cache.Trim)
	s := newStepper(t, stateBytes, cache)
	for range 3 {
		reader := s.current.Retain()
		s.step()
		s.step()
		require.Zero(t, cache.Bytes())
		reader.Release()
		require.EqualValues(t, stateBytes, cache.Bytes())
	}
}

func TestMemoryIsTwiceTheStateAndThreeTimesWithSlowReaders(t *testing.T) {
	const count, stateBytes = 1 << 20, 2 * 8 << 20
	s := newStepper(t, stateBytes, nil)
	pool := s.pool
	var readers []*state.State
	for range 6 {
		readers = append(readers, s.current.Retain())
		s.step()
		require.LessOrEqual(t, pool.Allocated(), int64(3*stateBytes))
	}
	for _, held := range readers {
		last := make([]float64, 1)
		require.NoError(t, held.Tensors[0].Read(state.Parameters, tensor.Bytes(last), count-1))
		require.Equal(t, 1-float64(held.Step), last[0])
		held.Release()
	}
	require.LessOrEqual(t, pool.Allocated(), int64(2*stateBytes))

	readers = nil
	for range 6 { // The replies to steps that were broken off are slow readers too.
		attempt, err := s.current.Begin(&state.Edit{})
		require.NoError(t, err)
		require.NoError(t, attempt.Apply(state.Piece{Slot: state.Gradient, Data: make([]byte, 8)}))
		readers = append(readers, attempt.Next().Retain())
		attempt.Abort()
		require.LessOrEqual(t, pool.Allocated(), int64(3*stateBytes))
	}
	for _, held := range readers {
		held.Release()
	}
}
