package client_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestCreateResumeAndOverride(t *testing.T) {
	c := connect(t)
	start := halves(optimizer.HeavyBall, w(4))
	first := create(t, c, "run", start, client.Resume())
	assert.False(t, first.Resumed())
	step(t, first, w(4), client.WithLR(0.25), client.WithExtra([]byte("batch 1")))

	_, err := c.Create(t.Context(), "run", start)
	require.ErrorIs(t, err, client.ErrExists)
	assert.ErrorContains(t, err, "resume")

	resumed := create(t, c, "run", start, client.Resume())
	assert.True(t, resumed.Resumed())
	assert.Equal(t, []float64{3}, resumed.Parameters()["w"].Float64s())
	assert.Equal(t, 0.25, resumed.Groups()[0].GetLr())
	assert.Equal(t, "batch 1", string(resumed.Extra()))

	other := halves(optimizer.HeavyBall, client.Tensors{"w": vector(0), "b": vector(7)})
	for _, different := range []*client.State{other, halves(optimizer.Momentum, w(4)), halves(optimizer.HeavyBall, w(4, 4))} {
		_, err = c.Create(t.Context(), "run", different, client.Resume())
		require.ErrorIs(t, err, client.ErrResumeMismatch)
	}
	overridden := create(t, c, "run", other, client.Override())
	assert.Equal(t, uint64(1), overridden.StepCount())
	assert.Equal(t, client.Tensors{"w": vector(3), "b": vector(7)}, overridden.Parameters())
}

func TestResumeOfALargeStateIsAnsweredEarly(t *testing.T) {
	c := connect(t)
	start := halves(optimizer.SGD, client.Tensors{"w": client.NewTensor(make([]float32, 5<<20))}) // More than the stream's window.
	create(t, c, "run", start, client.WithSettings(client.Settings{Durability: client.DurableCheckpoints}))
	assert.True(t, create(t, c, "run", start, client.Resume()).Resumed())
}

func TestBadCreation(t *testing.T) {
	c := connect(t)
	good := halves(optimizer.SGD, w(1))
	for _, bad := range []struct {
		name    string
		state   *client.State
		option  client.SessionOption
		message string
	}{
		{"../x", good, client.Resume(), "../x"},
		{"run", nil, client.Resume(), "nil"},
		{"run", halves("adamax", w(1)), client.Resume(), "adamax"},
		{"run", halves(optimizer.SGD, client.Tensors{"w": client.NewTensor([]float32{1, 2, 3}, 2, 2)}), client.Resume(), "shape [2 2]"},
		{"run", halves(optimizer.SGD, client.Tensors{"w": client.NewTensor([]float32{1}, -1)}), client.Resume(), "shape [-1]"},
		{"run", halves(optimizer.SGD, client.Tensors{"w": {}}), client.Resume(), "NewTensor"},
		{"run", &client.State{Rule: optimizer.SGD, Parameters: w(1), Velocity: client.Tensors{"v": vector(1)}}, client.Resume(), `"v"`},
		{"run", good, client.SendAs(client.Int8), "int8"},
		{"run", good, client.WithChunkBytes(10), "10 bytes"},
	} {
		_, err := c.Create(t.Context(), bad.name, bad.state, bad.option)
		require.ErrorIs(t, err, client.ErrInvalid)
		require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
		assert.ErrorContains(t, err, bad.message)
	}
	_, err := c.Open(t.Context(), "run")
	require.ErrorIs(t, err, client.ErrNotFound)
}

func TestDownloadedStateContinuesElsewhere(t *testing.T) {
	here, there := connect(t), connect(t)
	for _, rule := range optimizer.Rules() {
		twin := servertest.NewTwin(t, rule, 300)
		twin.Start.Parameters["seen"] = client.NewBuffer([]uint16{1, 2, 3, 4}, 2, 2)
		twin.Start.Parameters["scalar"] = client.Tensor{DType: client.Float64, Data: vector(5).Data}
		s := create(t, here, string(rule), twin.Start)
		servertest.Train(t, s, 3, client.WithExtra([]byte("rng")))
		state, err := s.State(t.Context(), client.Current())
		require.NoError(t, err)

		moved := create(t, there, string(rule), state, client.WithChunkBytes(1024))
		assert.Equal(t, digest(t, s.Handle, client.Current()), digest(t, moved.Handle, client.Current()))
		assert.Equal(t, "rng", string(moved.Extra()))
		servertest.Train(t, moved, 2)
		twin.RequireSame(moved, 5)
	}
}

func TestSuppliedVelocityIsUsedByTheFirstStep(t *testing.T) {
	c := connect(t)
	for _, rule := range optimizer.Rules() {
		if rule == optimizer.Adagrad { // It has none.
			continue
		}
		twin := servertest.NewTwin(t, rule, 3)
		velocity := []float32{1, -2, 3}
		require.NoError(t, twin.SetVelocity(velocity))
		twin.Start.Velocity = client.Tensors{"w": client.NewTensor(velocity)}
		s := create(t, c, string(rule), twin.Start)
		servertest.Train(t, s, 1)
		twin.RequireSame(s, 1)
	}
}

func TestHarnessRestoresItsOwnCheckpoint(t *testing.T) {
	twin := servertest.NewTwin(t, optimizer.SGD, 10)
	s := create(t, connect(t), "run", twin.Start)
	servertest.Train(t, s, 100)
	saved, err := s.State(t.Context(), client.Current())
	require.NoError(t, err)
	timeline := s.Timeline()
	require.NoError(t, s.Upload(t.Context(), saved))
	assert.Equal(t, timeline, s.Timeline(), "uploading the same state changes nothing")

	servertest.Train(t, s, 37)
	require.NoError(t, s.Upload(t.Context(), saved))
	assert.NotEqual(t, timeline, s.Timeline())
	servertest.Train(t, s, 2)
	twin.RequireSame(s, 102)
}

func TestSessionsAndDelete(t *testing.T) {
	c := connect(t)
	for i := range 3 {
		create(t, c, fmt.Sprint("run-", i), halves(optimizer.SGD, w(1)))
	}
	doomed := create(t, c, "other", halves(optimizer.SGD, w(1)))
	require.NoError(t, c.Handle("run-1").Delete(t.Context()))
	require.ErrorIs(t, c.Handle("run-1").Delete(t.Context()), client.ErrNotFound)
	sessions, err := c.Sessions(t.Context(), "run-")
	require.NoError(t, err)
	require.Len(t, sessions, 2)
	assert.Equal(t, "run-2", sessions[1].GetName())

	step(t, doomed, w(1))
	require.NoError(t, doomed.Delete(t.Context()))
	_, err = doomed.Step(t.Context(), w(1))
	require.ErrorIs(t, err, client.ErrNotFound)
	step(t, create(t, c, "other", halves(optimizer.SGD, w(1))), w(5))
	_, err = doomed.Step(t.Context(), w(1))
	require.ErrorIs(t, err, client.ErrTimelineChanged, "a new session of the same name is another run")
}

func TestElementsOfAnotherTypePanic(t *testing.T) {
	assert.PanicsWithValue(t, "client: the float32 elements of a float64 tensor were asked for", func() { vector(1).Float32s() })
	assert.Equal(t, []float64{1, 0}, client.NewTensor([]bool{true, false}).Values())
}
