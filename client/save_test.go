package client_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
)

func TestSaveAndResume(t *testing.T) {
	c := connect(t)
	first := &client.State{Rule: client.NoRule, Parameters: w(1, 2)}
	s := create(t, c, "run", first, client.Resume())
	frozen := make([]float32, 1_500_000)
	frozen[1_499_999] = 7
	state := client.Tensors{"frozen": client.NewTensor(frozen, 1500, 1000), "count": client.NewTensor([]int64{1})}
	for i := range 1100 { // More than one message lists.
		state[fmt.Sprint("small", i)] = client.NewTensor([]int16{int16(i)})
	}
	_, err := s.Save(t.Context(), state, client.SaveOptions{Extra: []byte("epoch 1"), Checkpoint: "first"})
	require.NoError(t, err)

	state["count"] = client.NewTensor([]int64{40})
	saved, err := s.Save(t.Context(), state, client.SaveOptions{Step: new(uint64(40)), Metrics: map[string]float64{"loss": 0.5}})
	require.NoError(t, err)
	assert.EqualValues(t, 4096, saved.GetWrittenBytes())
	requireInSync(t, c, s)

	resumed := create(t, c, "run", first, client.Resume())
	assert.EqualValues(t, 40, resumed.StepCount())
	assert.Equal(t, "epoch 1", string(resumed.Extra()))
	assert.Equal(t, []int64{40}, client.Elements[int64](resumed.Parameters()["count"]))
	_, err = resumed.Save(t.Context(), nil, client.SaveOptions{})
	require.NoError(t, err)
	_, err = s.Save(t.Context(), state, client.SaveOptions{})
	require.ErrorIs(t, err, client.ErrStale)

	corner, err := s.Load(t.Context(), client.AtCheckpoint("first"), func(name string, _ client.Tensor) (client.Block, bool) {
		return client.Block{Offsets: []int{1498, 998}, Sizes: []int{2, 2}}, name == "frozen"
	})
	require.NoError(t, err)
	assert.EqualValues(t, 1, corner.Step)
	assert.Equal(t, client.Tensors{"frozen": client.NewBuffer([]float32{0, 0, 0, 7}, 2, 2)}, corner.Parameters)
}

func TestASaveWhoseReplyIsLostIsAppliedOnce(t *testing.T) {
	for _, giveUp := range []bool{false, true} {
		link := connectLossy(t)
		s := create(t, link.lossy, "run", &client.State{Rule: client.NoRule})
		var saved *client.Saved
		save := func(ctx context.Context) (err error) {
			saved, err = s.Save(ctx, nil, client.SaveOptions{Extra: []byte("x")})
			return err
		}
		err := link.loseReply(t, giveUp, link.reached(t, "run", 1), save)
		if giveUp {
			require.ErrorIs(t, err, client.ErrOutcomeUnknown)
			err = save(t.Context())
		}
		require.NoError(t, err)
		assert.True(t, saved.GetRepeated())
		requireInSync(t, link.direct, s)
	}
}
