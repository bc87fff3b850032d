package client_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestCheckpointsRewindAndFork(t *testing.T) {
	ctx, c := t.Context(), connect(t)
	twin := servertest.NewTwin(t, optimizer.Nesterov, 10)
	s := create(t, c, "run", twin.Start)
	servertest.Train(t, s, 2)
	must(s.Checkpoint(ctx, "best"))
	servertest.Train(t, s, 1)
	_, err := s.Checkpoint(ctx, "best")
	require.ErrorIs(t, err, client.ErrCheckpointExists)
	assert.Equal(t, uint64(3), must(s.ReplaceCheckpoint(ctx, "best")).GetStep())
	servertest.Train(t, s, 2)
	atFive := digest(t, s.Handle, client.Current())

	twin.AdvanceTo(1)
	servertest.RequireBits(t, twin.Velocity, must(s.State(ctx, client.AtStep(1))).Velocity["w"], "velocity at step 1")
	_, err = s.State(ctx, client.AtStep(9))
	require.ErrorIs(t, err, client.ErrStepNotKept)
	e, _ := errors.AsType[*client.Error](err)
	assert.Equal(t, uint64(5), e.Nearest)

	must(s.Fork(ctx, "slow", client.ForkOptions{
		At: client.AtStep(4), Changes: &client.Changes{Hyperparameters: &client.Hyperparameters{Lr: new(0.001)}},
	}))
	require.NoError(t, s.Rewind(ctx, client.AtCheckpoint("best")))
	twin.RequireSame(s, 3)
	checkpoints := must(s.Checkpoints(ctx))
	require.Len(t, checkpoints, 2)
	assert.Equal(t, atFive, digest(t, s.Handle, client.AtCheckpoint(checkpoints[1].GetName())))
	require.NoError(t, s.DeleteCheckpoint(ctx, "best"))
	require.ErrorIs(t, s.Rewind(ctx, client.AtCheckpoint("best")), client.ErrCheckpointNotFound)
	assert.Empty(t, must(s.Verify(ctx)).GetProblems())

	require.NoError(t, s.Delete(ctx))
	fork := open(t, c, "slow")
	twin.AdvanceTo(4)
	twin.Hyperparameters.LR = 0.001
	servertest.Train(t, fork, 2)
	twin.RequireSame(fork, 6)
}

func TestCheckpointsWhileStepping(t *testing.T) {
	twin := servertest.NewTwin(t, optimizer.AdamW, 2000)
	s := create(t, connect(t), "run", twin.Start)
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			_, err := s.Checkpoint(t.Context(), fmt.Sprint("c", i))
			assert.NoError(t, err)
		})
	}
	servertest.Train(t, s, 30)
	group.Wait()
	for _, checkpoint := range must(s.Checkpoints(t.Context())) {
		twin.AdvanceTo(checkpoint.GetStep())
		state := must(s.State(t.Context(), client.AtCheckpoint(checkpoint.GetName())))
		servertest.RequireBits(t, twin.Parameters, state.Parameters["w"], checkpoint.GetName())
	}
	twin.RequireSame(s, 30)
}

func TestVelocityConventionsNeverMixUnasked(t *testing.T) {
	c := connect(t)
	for rule, want := range map[optimizer.Rule]float64{optimizer.Momentum: -0.119, optimizer.HeavyBall: -0.2} {
		s := create(t, c, string(rule), &client.State{
			Rule: rule, Groups: []*client.Hyperparameters{{Lr: new(0.1), Momentum: new(0.9)}}, Parameters: w(0),
		})
		step(t, s, w(1))
		step(t, s, w(1), client.WithLR(0.01))
		assert.InDelta(t, want, s.Parameters()["w"].Float64s()[0], 1e-15)
	}
	fork := client.ForkOptions{At: client.AtStep(1), Changes: &client.Changes{Rule: "heavy-ball"}}
	_, err := c.Handle("momentum").Fork(t.Context(), "converted", fork)
	require.ErrorIs(t, err, client.ErrInvalid)
	fork.Changes.ConvertVelocity = true
	must(c.Handle("momentum").Fork(t.Context(), "converted", fork))
	assert.Equal(t, []float64{-0.1}, open(t, c, "converted", client.WithVelocity()).Velocity()["w"].Float64s())
}

func TestStepsAndInspect(t *testing.T) {
	s := create(t, connect(t), "run", halves(optimizer.HeavyBall, w(4)))
	const steps = 1003 // More than a page.
	for i := range steps {
		step(t, s, s.Probe(), client.WithMetric("i", float64(i+1)))
	}
	next := uint64(2)
	for summary, err := range s.Steps(t.Context(), 1) {
		require.NoError(t, err)
		require.Equal(t, next, summary.GetPosition().GetStep())
		require.Equal(t, float64(next), summary.GetMetrics()["i"])
		next++
	}
	assert.Equal(t, uint64(steps+1), next)

	second := must(s.Inspect(t.Context(), 2, "", 0, 0))
	assert.Equal(t, [][]float64{{-2}, {2}, {-1}, {-2}, {-2}, {0}}, [][]float64{
		second.GetPreviousVelocity(), second.GetGradient(), second.GetCarry(),
		second.GetVelocity(), second.GetDisplacement(), second.GetParameters(),
	})
}

func TestExportAndImportThroughCutConnections(t *testing.T) {
	ctx, link := t.Context(), connectLossy(t)
	twin := servertest.NewTwin(t, optimizer.Adam, 200_000)
	s := create(t, link.direct, "run", twin.Start)
	servertest.Train(t, s, 2)
	var whole, pieced bytes.Buffer
	must(s.Export(ctx, &whole, client.ExportOptions{}))

	link.CutAfter(servertest.Replies, whole.Len()/2)
	var last int64
	exported := must(link.lossy.Handle("run").Export(ctx, &pieced, client.ExportOptions{Progress: func(done, total int64) {
		if last == 0 { // The run goes on, and the export must stay at its step.
			servertest.Train(t, s, 1)
		}
		assert.Greater(t, done, last)
		assert.Equal(t, int64(whole.Len()), total)
		last = done
	}}))
	require.True(t, bytes.Equal(whole.Bytes(), pieced.Bytes()))
	assert.Equal(t, int64(whole.Len()), last)
	assert.Equal(t, digest(t, s.Handle, client.AtStep(2)), exported.Digest)

	link.CutAfter(servertest.Requests, whole.Len()/2)
	must(link.lossy.Import(ctx, "copy", bytes.NewReader(whole.Bytes()), client.ImportOptions{}))
	imported := open(t, link.direct, "copy")
	servertest.Train(t, imported, 2)
	twin.RequireSame(imported, 4)

	link.CutAfter(servertest.Requests, whole.Len()/2)
	_, err := link.lossy.Import(ctx, "piped", &whole, client.ImportOptions{})
	require.ErrorIs(t, err, client.ErrUnavailable)
	assert.ErrorContains(t, err, "cannot be read again")
	assert.Equal(t, 3, link.Cuts())
}

func TestFailuresOfTheCallersFileComeBack(t *testing.T) {
	c := connect(t)
	s := create(t, c, "run", halves(optimizer.SGD, w(1)))
	reader, writer := io.Pipe()
	require.NoError(t, reader.Close())
	_, err := s.Export(t.Context(), writer, client.ExportOptions{})
	require.ErrorIs(t, err, io.ErrClosedPipe)
	_, err = c.Import(t.Context(), "copy", reader, client.ImportOptions{})
	require.ErrorIs(t, err, io.ErrClosedPipe)
	require.NotErrorIs(t, err, client.ErrOutcomeUnknown)
}

func TestImportOfPlainWeights(t *testing.T) {
	c := connect(t)
	header := `{"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]},"bn.mean":{"dtype":"F32","shape":[1],"data_offsets":[4,8]}}`
	file := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
	file = append(file, 0x80, 0x3f, 0x00, 0xc0, 0, 0, 0x40, 0x40) // 1 and −2, then 3
	options := client.ImportOptions{Changes: &client.Changes{Rule: "sgd"}, Buffers: []string{"bn.*"}}
	_, err := c.Import(t.Context(), "run", bytes.NewReader(file), options)
	require.ErrorIs(t, err, client.ErrInvalid)

	options.Changes.ZeroVelocity = true
	must(c.Import(t.Context(), "run", bytes.NewReader(file), options))
	assert.Equal(t, client.Tensors{"w": client.NewTensor([]float32{1, -2}), "bn.mean": client.NewBuffer([]float32{3})},
		open(t, c, "run").Parameters())
}
