package state_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/state"
)

const heldCount = 130

func finish(t *testing.T, attempt *state.Attempt, err error, pieces ...state.Piece) *state.State {
	t.Helper()
	require.NoError(t, err)
	for _, p := range pieces {
		require.NoError(t, attempt.Apply(p))
	}
	_, err = attempt.Finish()
	require.NoError(t, err)
	return attempt.Commit()
}

func zeroState(t *testing.T) *state.State {
	pool := &state.Pool{Admit: func(int64) error { return nil }}
	attempt, err := pool.Load(&pb.State{
		Rule: "sgd", Groups: []*pb.Hyperparameters{{Lr: new(1.0)}},
		Tensors: []*pb.Tensor{{Name: "w", Dtype: tensor.Float32, Shape: []uint64{heldCount}}},
	}, false)
	return finish(t, attempt, err, state.Piece{Slot: state.Parameters, Data: make([]byte, 4*heldCount)})
}

func TestHeldWeightsFollowByTheCodesThatWorkersGet(t *testing.T) {
	live, replayed := zeroState(t), zeroState(t)
	gradient, worker, held := make([]float32, heldCount), make([]float32, heldCount), make([]float32, heldCount)
	gradient[0], gradient[1], gradient[129] = -7, -0.375, 14
	edit, piece := &state.Edit{Wire: tensor.BlockInt4}, state.Piece{Slot: state.Gradient, Data: tensor.Bytes(gradient)}
	// The scale is 1, so the second element's steps of 0.375 reach workers only as they add up.
	for _, want := range []float32{0, 1, 1, 1, 2} {
		attempt, err := replayed.Replay(edit)
		replayed = finish(t, attempt, err, piece)
		sent := piece
		sent.Codes = make([]byte, tensor.BlockBytes(tensor.BlockInt4, heldCount))
		attempt, err = live.Begin(edit)
		live = finish(t, attempt, err, sent)

		kernel.AddDequantized(worker, worker, sent.Codes, 4)
		require.NoError(t, live.Tensors[0].Read(state.Held, tensor.Bytes(held), 0))
		require.Equal(t, held, worker)
		require.Equal(t, want, worker[1])
		same, err := live.Equal(replayed)
		require.NoError(t, err)
		require.True(t, same)
	}
	for _, slot := range []pb.Slot{state.Gradient, state.Parameters} {
		attempt, err := live.Begin(&state.Edit{})
		next := finish(t, attempt, err, state.Piece{Slot: slot, Data: piece.Data})
		require.False(t, next.Tensors[0].Holds(state.Held), slot)
	}
}

func TestBlockChunksMustBeWhole(t *testing.T) {
	intake := state.NewIntake(zeroState(t))
	decode := func(offset uint64, size int) (count int, err error) {
		chunk := &pb.Chunk{Tensor: "w", Offset: offset, Encoding: tensor.BlockInt8, Data: make([]byte, size)}
		err = intake.Decode(chunk, func(p state.Piece) error {
			count = len(p.Data) / 4
			return nil
		})
		return count, err
	}
	count, err := decode(128, 132)
	require.NoError(t, err)
	require.Equal(t, 2, count)
	for _, bad := range [][2]int{{64, 132}, {0, 133}, {0, 3 * 132}, {256, 132}} {
		_, err := decode(uint64(bad[0]), bad[1])
		require.ErrorContains(t, err, "block_int8", bad)
	}
}
