package client_test

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestEveryRuleMatchesTheLocalOptimizer(t *testing.T) {
	c := connect(t)
	for _, rule := range optimizer.Rules() {
		for _, size := range []int{5, 150_001} { // One message, and several in both directions at once.
			t.Run(fmt.Sprint(rule, "-", size), func(t *testing.T) {
				twin := servertest.NewTwin(t, rule, size)
				s := create(t, c, fmt.Sprint(rule, "-", size), twin.Start, client.WithVelocity())
				twin.RequireSame(s, 0)
				servertest.Train(t, s, 3)
				twin.RequireSame(s, 3)
				requireInSync(t, c, s, client.WithVelocity())
			})
		}
	}
}

func TestCopyFollowsEveryKindOfChange(t *testing.T) {
	c := connect(t)
	type options = []client.StepOption
	third := 1.0 / 3 // Half precision rounds it.
	changes := []struct {
		name      string
		amend     bool
		gradients client.Tensors
		options   options
	}{
		{"left out", false, w(1, third), nil},
		{"buffer", false, client.Tensors{"b": vector(third), "count": client.NewTensor([]int64{1<<60 + 1})}, nil},
		{"replace and step", false, w(1, 1), options{client.WithParameters(w(third, 9))}},
		{"replace beside a step", false, w(1, 1), options{client.WithParameters(client.Tensors{"b": vector(third)})}},
		{"replace alone", true, nil, options{client.WithParameters(w(7, third))}},
		{"harness state", true, nil, options{client.WithExtra([]byte("epoch 2"))}},
		{"no harness state", false, w(1, 1), options{client.WithExtra(nil)}},
		{"momentum", false, w(1, 1), options{client.WithHyperparameters(&client.Hyperparameters{Momentum: new(0.25)})}},
		{"restart", false, client.Tensors{"b": vector(1)}, options{client.WithRestart()}},
		{"add and step", false, client.Tensors{"a": client.NewTensor([]float32{1})}, options{
			client.WithGroup(1, &client.Hyperparameters{Lr: new(0.1), Momentum: new(0.2)}),
			client.WithNewTensors(client.Tensors{"a": client.NewTensor([]float32{2}).InGroup(1)}),
		}},
		{"add alone", true, nil, options{client.WithNewTensors(client.Tensors{"c": vector(third), "mask": client.NewBuffer([]bool{true})})}},
		{"add with velocity", true, nil, options{client.WithNewState(&client.State{
			Parameters: client.Tensors{"d": vector(1)}, Velocity: client.Tensors{"d": vector(third)},
		})}},
		{"restart alone", true, nil, options{client.WithRestart()}},
	}
	for _, rule := range []optimizer.Rule{optimizer.Nesterov, optimizer.SGD} {
		for name, view := range map[string][]client.SessionOption{
			"plain": nil, "velocity": {client.WithVelocity()}, "half": {client.WithVelocity(), client.ReceiveAs(client.BFloat16)},
		} {
			name = fmt.Sprint(rule, "-", name)
			s := create(t, c, name, halves(rule, client.Tensors{
				"w": vector(1, 2), "b": vector(3), "empty": client.NewTensor([]float32{}), "count": client.NewBuffer([]int64{0}),
			}), view...)
			for _, change := range changes {
				if rule == optimizer.Nesterov && change.name == "replace and step" { // The gradient needs the new probe.
					continue
				}
				t.Run(name+"/"+change.name, func(t *testing.T) {
					if change.amend {
						_, err := s.Amend(t.Context(), change.options...)
						require.NoError(t, err)
					} else {
						step(t, s, change.gradients, change.options...)
					}
					requireInSync(t, c, s, view...)
				})
			}
			assert.Equal(t, []int64{1<<60 + 1}, client.Elements[int64](s.Parameters()["count"]))
			assert.Equal(t, 0.1, s.Groups()[1].GetLr())
		}
	}
}

func TestCommitReportsTheStep(t *testing.T) {
	s := create(t, connect(t), "run", halves(optimizer.Momentum, w(0, 0)))
	summary := step(t, s, w(3, 4), client.WithLR(2), client.WithMetric("loss", 7)).GetSummary()
	assert.Equal(t, []float64{-6, -8}, s.Parameters()["w"].Float64s())
	assert.InDelta(t, 5, summary.GetGradientNorm(), 1e-4)
	assert.InDelta(t, 10, summary.GetDisplacementNorm(), 1e-4)
	assert.Equal(t, map[string]float64{"loss": 7}, summary.GetMetrics())
	assert.Equal(t, 2.0, s.Groups()[0].GetLr())
}

func TestHalfPrecisionRoundsOnlyTheWire(t *testing.T) {
	c := connect(t)
	// 1 + 2⁻⁹ is a float16 but rounds to 1 in bfloat16, and 1 + 2⁻¹² rounds to 1 in both.
	for half, rounded := range map[client.DType]float64{client.Float16: 1 + 0x1p-9, client.BFloat16: 1} {
		s := create(t, c, half.String(), halves(optimizer.HeavyBall, w(0, 1+0x1p-12)), client.SendAs(half), client.ReceiveAs(half))
		step(t, s, w(1+0x1p-9+0x1p-20, 0))
		assert.Equal(t, []float64{-rounded / 2, 1}, s.Parameters()["w"].Float64s())
		state, err := s.State(t.Context(), client.Current())
		require.NoError(t, err)
		assert.Equal(t, []float64{-rounded / 2, 1 + 0x1p-12}, state.Parameters["w"].Float64s())
	}
}

func TestRefusedStepChangesNothing(t *testing.T) {
	c := connect(t)
	const size = 200_000 // The start of the answer arrives before the end is refused.
	s := create(t, c, "run", halves(optimizer.Nesterov, client.Tensors{"w": client.NewTensor(make([]float64, size), 2, size/2)}))
	ones := func(last float64) client.Tensors {
		g := slices.Repeat([]float64{1}, size)
		g[size-1] = last
		return w(g...)
	}
	step(t, s, ones(1))
	before, sum := s.Parameters().Clone(), digest(t, s.Handle, client.Current())
	extra := client.WithNewTensors(client.Tensors{"new": vector(1)})
	for _, bad := range []struct {
		gradients client.Tensors
		option    client.StepOption
		cause     error
		message   string
	}{
		{ones(math.NaN()), extra, client.ErrNotFinite, `"w"`},
		{ones(math.MaxFloat64), client.WithLR(4), client.ErrNotFinite, `"w"`},
		{ones(1), client.WithLR(-1), client.ErrInvalid, "lr"},
		{w(1), extra, client.ErrInvalid, "200000 elements, but 1"},
		{client.Tensors{"w": client.NewTensor(make([]float64, size), size/2, 2)}, extra, client.ErrInvalid, "shape [2 100000]"},
		{client.Tensors{"w": client.NewTensor(make([]float32, size))}, extra, client.ErrInvalid, "float32"},
		{client.Tensors{"w": {}}, extra, client.ErrInvalid, `"w"`},
		{client.Tensors{"typo": vector(1)}, extra, client.ErrInvalid, `"typo"`},
		{ones(1), client.WithNewTensors(w(1)), client.ErrInvalid, "cannot be added"},
		{ones(1), client.WithMetric("\xff", 1), nil, "UTF-8"},
		{ones(1), client.WithExtra(make([]byte, 5<<20)), client.ErrLimit, "harness state"},
	} {
		_, err := s.Step(t.Context(), bad.gradients, bad.option)
		require.ErrorContains(t, err, bad.message)
		if bad.cause != nil {
			require.ErrorIs(t, err, bad.cause)
		}
		require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
		require.Len(t, s.Parameters(), 1)
		servertest.RequireBits(t, before["w"].Float64s(), s.Parameters()["w"], bad.message)
	}
	assert.Equal(t, sum, digest(t, s.Handle, client.Current()))
	step(t, s, ones(1), extra)
	requireInSync(t, c, s)
}

func TestStaleSessionFailsUntilRefreshed(t *testing.T) {
	c := connect(t)
	a := create(t, c, "run", halves(optimizer.HeavyBall, w(4)))
	b := open(t, c, "run")
	step(t, b, w(4))
	for range 2 { // A loop that blindly tries again must not get the old gradient applied.
		_, err := a.Step(t.Context(), w(4))
		require.ErrorIs(t, err, client.ErrStale)
		var e *client.Error
		require.ErrorAs(t, err, &e)
		assert.Equal(t, uint64(1), e.Step)
	}
	require.NoError(t, a.Refresh(t.Context()))
	step(t, a, w(2))
	assert.Equal(t, []float64{0}, a.Parameters()["w"].Float64s())

	require.NoError(t, a.Rewind(t.Context(), client.AtStep(1)))
	_, err := b.Step(t.Context(), w(2))
	require.ErrorIs(t, err, client.ErrTimelineChanged)
}

func TestGradientAtAProbeThatAnotherWriterMovedIsRefused(t *testing.T) {
	c := connect(t)
	for name, change := range map[string]client.StepOption{"restart": client.WithRestart(), "parameters": client.WithParameters(w(9))} {
		s := create(t, c, name, halves(optimizer.Nesterov, w(4)))
		step(t, s, s.Probe())
		must(open(t, c, name).Amend(t.Context(), change))
		_, err := s.Step(t.Context(), s.Probe())
		assert.ErrorIs(t, err, client.ErrTimelineChanged, name)
	}
}

func TestSteadyStepKeepsItsMemory(t *testing.T) {
	if servertest.Race() {
		t.Skip("the race detector makes pools drop buffers")
	}
	const size = 1 << 20
	// The server is a process, so that only the client's allocations count.
	c := servertest.Connect(t, servertest.StartProcess(t).Address)
	s := create(t, c, "run", servertest.NewTwin(t, optimizer.Nesterov, size).Start,
		client.WithSettings(client.Settings{Durability: client.DurableCheckpoints}))
	gradient := servertest.NextGradient(s)
	least := uint64(math.MaxUint64) // Pools grow at first, and a collection empties them.
	for range 12 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		step(t, s, gradient)
		runtime.ReadMemStats(&after)
		least = min(least, after.TotalAlloc-before.TotalAlloc)
	}
	assert.Less(t, least, uint64(size/8), "bytes allocated in a step of %d bytes", 4*size)
}

func TestAnEditInPlaceIsNeverDropped(t *testing.T) {
	weights := func(values ...float32) client.Tensors { return client.Tensors{"w": client.NewTensor(values)} }
	s := create(t, connect(t), "run", &client.State{Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(1.0)}}, Parameters: weights(1, 2)})
	for _, want := range [][]float32{{9, 1}, {9, 0}} {
		client.Elements[float32](s.Parameters()["w"])[0] = 10
		_, err := s.Step(t.Context(), weights(1, 1))
		require.ErrorIs(t, err, client.ErrInvalid)
		require.ErrorContains(t, err, `"w" was changed in place`)
		_, err = s.Step(t.Context(), weights(1, 1), client.WithParameters(s.Parameters()))
		require.NoError(t, err)
		require.Equal(t, want, client.Elements[float32](s.Parameters()["w"]))
	}
}

func TestAnEditOfALargeModelStopsItsStepOnTheWay(t *testing.T) {
	const size = 4<<20 + 3
	for _, process := range []*servertest.Process{servertest.StartProcess(t), startOnSocket(t)} {
		c, twin := servertest.Connect(t, process.Address), servertest.NewTwin(t, optimizer.SGD, size)
		s := servertest.Create(t, c, "run", twin.Start)
		for i, at := range []int{0, size / 2, size - 1} {
			gradient := servertest.NextGradient(s)
			for _, parameter := range s.Parameters() {
				values := parameter.Float32s()
				kept := values[at]
				values[at]++
				_, err := s.Step(t.Context(), gradient)
				require.ErrorContains(t, err, "was changed in place")
				values[at] = kept
			}
			require.False(t, step(t, s, gradient).GetRepeated())
			twin.RequireSame(s, uint64(i+1))
		}
		s.Close()
	}
}
