package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func zeros(sizes map[string]int) *client.State {
	state := &client.State{
		Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}}, Parameters: client.Tensors{},
	}
	for name, size := range sizes {
		state.Parameters[name] = client.NewTensor(make([]float32, size))
	}
	return state
}

// pull returns a gradient for a worker's fragment that depends on the weights that it holds, so that one wrong bit
// there changes the run.
func pull(s *client.Session, worker int) client.Tensors {
	gradients := client.Tensors{}
	for _, name := range s.Fragment() {
		held := s.Parameters()[name].Float32s()
		gradient := make([]float32, len(held))
		for i := range gradient {
			gradient[i] = held[i] - float32((i*(worker+3)+int(s.StepCount()))%101)/50
		}
		gradients[name] = client.NewTensor(gradient)
	}
	return gradients
}

// stream trains a session with quantized, pipelined fragments while disturb is called at every few steps, and returns
// its digest. A worker is replaced now and then by a process that has only its residual.
func stream(t *testing.T, c *client.Client, steps uint64, addresses []string, disturb func()) string {
	rounds := &client.Rounds{Workers: 3, Wire: client.WireInt4, Fragments: 2, Outlier: 100, Clip: 200}
	run := create(t, c, "fed", zeros(map[string]int{"a": 100_000, "b": 70_001, "c": 5}), client.WithSettings(client.Settings{Rounds: rounds}))
	var reached atomic.Uint64
	group, ctx := errgroup.WithContext(t.Context())
	for worker, address := range addresses {
		options := []client.SessionOption{client.AsWorker(fmt.Sprint("w", worker))}
		if disturb != nil {
			options = append(options, client.WithChunkBytes(4096<<worker))
		}
		link := servertest.Connect(t, address)
		s := open(t, link, "fed", options...)
		group.Go(func() (err error) {
			for s.StepCount() < steps && err == nil {
				_, err = s.Step(ctx, pull(s, worker))
				reached.Store(s.StepCount())
				if err == nil && disturb != nil && s.StepCount()%7 == uint64(worker) {
					s, err = replace(ctx, link, s, options)
				}
			}
			return err
		})
	}
	for next := uint64(1); disturb != nil && next < steps && ctx.Err() == nil; next = reached.Load() + 2 {
		require.Eventually(t, func() bool { return reached.Load() >= next || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		disturb()
	}
	require.NoError(t, group.Wait())
	report, err := run.Verify(t.Context())
	require.NoError(t, err)
	require.Empty(t, report.GetProblems())
	return digest(t, c, "fed")
}

func replace(ctx context.Context, c *client.Client, old *client.Session, options []client.SessionOption) (*client.Session, error) {
	old.Close()
	s, err := c.Open(ctx, "fed", options...)
	if err != nil {
		return nil, err
	}
	for name, residual := range s.Residual() {
		copy(residual.Data, old.Residual()[name].Data)
	}
	return s, nil
}

func TestStreamingRoundsKeepTheirBitsThroughKillsAndCuts(t *testing.T) {
	random, steps := rand.New(rand.NewPCG(servertest.Seed(t), 0)), uint64(servertest.Scale(30, 1000))
	calm := servertest.StartProcess(t)
	want := stream(t, servertest.Connect(t, calm.Address), steps, []string{calm.Address, calm.Address, calm.Address}, nil)

	p := servertest.StartProcess(t, "--snapshot-records", "9")
	proxy := servertest.NewProxy(t, p.Address)
	got := stream(t, servertest.Connect(t, p.Address), steps, []string{p.Address, p.Address, proxy.Address}, func() {
		switch random.IntN(3) {
		case 0:
			proxy.CutAfter(servertest.Requests, random.IntN(60_000))
		case 1:
			proxy.CutAfter(servertest.Replies, random.IntN(60_000))
		default:
			time.Sleep(time.Duration(random.Int64N(int64(10 * time.Millisecond))))
			p.Crash()
		}
	})
	assert.Equal(t, want, got)
}

func TestTheCommandsShowAndSteerARound(t *testing.T) {
	p := servertest.StartProcess(t)
	c, cli := servertest.Connect(t, p.Address), through(t, p)
	create(t, c, "fed", zeros(map[string]int{"w": 1}), client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 2}}))
	waits := make(chan *client.Round, 100)
	a := open(t, c, "fed", client.AsWorker("a"), client.OnWait(func(round *client.Round) { waits <- round }))
	open(t, c, "fed", client.AsWorker("b"))
	gradient := client.Tensors{"w": client.NewTensor([]float32{3})}
	var stepping errgroup.Group
	stepping.Go(func() error {
		_, err := a.Step(t.Context(), gradient, client.WithInnerSteps(40), client.WithMetric("loss", 2))
		return err
	})
	<-waits

	assert.Contains(t, cli.table("workers", "fed"), `"b" has been working for`)
	assert.Contains(t, cli.table(words("rounds fed --deadline 1m")...), "warning: the deadline has no effect")
	assert.Contains(t, cli.table("evict", "fed", "b"), "go on with fewer: `optstate rounds fed --quorum 1`")
	assert.Contains(t, cli.table("show", "fed"), "waiting for: b (left)")
	assert.Contains(t, cli.table(words("rounds fed --quorum 1 --aggregate Trimmed --clip 2 --deadline 90")...),
		"workers: 2 (quorum 1, deadline 1m30s, staleness up to 0)\naggregate: trimmed, trim 0.2, clip 2\n")
	require.NoError(t, stepping.Wait())
	_, err := a.Step(t.Context(), client.Tensors{})
	require.ErrorIs(t, err, client.ErrInvalid)

	record := cli.table("workers", "fed", "a")
	assert.Contains(t, record, "0 counted 1 40 3 0s loss=2 its norm was clipped to 2\n")
	assert.Contains(t, record, `1 refused 1 0 - - - worker "a": the contribution lacks tensor "w"`)
	assert.Equal(t, "left", cli.json(words("workers fed"), "workers", 1, "state"))
	assert.Equal(t, "trimmed", cli.json(words("rounds fed --clip none"), "rounds", "aggregate"))
	cli.fails(2, "the quorum is 3", words("rounds fed --quorum 3")...)
	cli.fails(3, `no worker "z"`, words("workers fed z")...)
	cli.fails(3, `no worker "z"`, words("evict fed z")...)
	assert.Contains(t, cli.table(words("rounds fed --worker-timeout 5")...), "worker timeout: 5s")
	assert.NotContains(t, cli.table(words("rounds fed --worker-timeout 0")...), "worker timeout", "0 is none")
	assert.Contains(t, cli.table(words("retention fed --keep-every 5")...), "keep every: 5")
	assert.NotContains(t, cli.table(words("retention fed --keep-every none")...), "keep every")

	file := filepath.Join(t.TempDir(), "fed.safetensors")
	cli.ok("export", "fed", file)
	cli.ok("import", "copy", file)
	assert.Equal(t, cli.json(words("rounds fed"), "rounds"), cli.json(words("rounds copy"), "rounds"))
}
