package e2e

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// setup is all that may differ between two runs of one workload.
type setup struct {
	threads, chunkBytes int
	flags               []string
	// restartEvery is the mean number of operations between restarts, or 0 for none.
	restartEvery int
}

// workload makes random changes of every kind. Its choices depend on its seed alone.
type workload struct {
	t       *testing.T
	random  *rand.Rand
	client  *client.Client
	session *client.Session
	chunks  client.SessionOption
	names   int
	// firstStep is where the session began, and so the furthest that it can rewind.
	firstStep uint64
}

func (w *workload) name() string {
	w.names++
	return fmt.Sprint("n", w.names)
}

func (w *workload) tensor(dtype client.DType, count int) client.Tensor {
	if dtype == client.Float32 {
		return client.NewTensor(servertest.Normal[float32](w.random, count))
	}
	return client.NewTensor(servertest.Normal[float64](w.random, count))
}

// values returns random values for about one in every n of the session's tensors.
func (w *workload) values(n int) client.Tensors {
	parameters, values := w.session.Parameters(), client.Tensors{}
	names := slices.Sorted(maps.Keys(parameters))
	for i, name := range names {
		if w.random.IntN(n) == 0 || len(values) == 0 && i == len(names)-1 {
			values[name] = w.tensor(parameters[name].DType, parameters[name].Shape[0])
		}
	}
	return values
}

func (w *workload) operate() (err error) {
	ctx, s := w.t.Context(), w.session
	switch w.random.IntN(16) {
	case 0:
		_, err = s.Step(ctx, w.values(2), client.WithLR(0.01+w.random.Float64()/10))
	case 1:
		_, err = s.Step(ctx, w.values(2), client.WithRestart())
	case 2:
		_, err = s.Step(ctx, w.values(2), client.WithNewTensors(client.Tensors{w.name(): w.tensor(client.Float32, 1+w.random.IntN(600))}))
	case 3:
		_, err = s.Amend(ctx, client.WithParameters(w.values(4)))
	case 4:
		_, err = s.Checkpoint(ctx, w.name())
	case 5:
		if s.StepCount() > w.firstStep {
			err = s.Rewind(ctx, client.AtStep(s.StepCount()-1))
		}
	case 6:
		name := w.name()
		_, err = s.Fork(ctx, name, client.ForkOptions{})
		require.NoError(w.t, err)
		w.moveTo(name)
	case 7:
		var file bytes.Buffer
		name := w.name()
		_, err = s.Export(ctx, &file, client.ExportOptions{})
		require.NoError(w.t, err)
		_, err = w.client.Import(ctx, name, bytes.NewReader(file.Bytes()), client.ImportOptions{})
		require.NoError(w.t, err)
		w.moveTo(name)
	default:
		_, err = s.Step(ctx, w.values(1))
	}
	return err
}

func (w *workload) moveTo(name string) {
	require.NoError(w.t, w.session.Delete(w.t.Context()))
	w.session.Close()
	w.session = open(w.t, w.client, name, w.chunks)
	w.firstStep = w.session.StepCount()
}

func (s setup) digest(t *testing.T, seed uint64, rule optimizer.Rule) string {
	p := servertest.NewProcess(t, s.flags...)
	p.Env = []string{fmt.Sprint("GOMAXPROCS=", s.threads)}
	p.Start()
	defer p.Kill()
	w := &workload{t: t, random: rand.New(rand.NewPCG(seed, 0)), client: servertest.Connect(t, p.Address), chunks: client.WithChunkBytes(s.chunkBytes)}
	hyperparameters, _ := servertest.Hyperparameters(rule)
	statistics := w.tensor(client.Float32, 9)
	statistics.Buffer = true
	w.session = create(t, w.client, w.name(), &client.State{Rule: rule, Groups: []*client.Hyperparameters{hyperparameters}, Parameters: client.Tensors{
		"large": w.tensor(client.Float32, 150_001), "double": w.tensor(client.Float64, 1027), "one": w.tensor(client.Float32, 1), "buffer": statistics,
	}}, w.chunks)
	restarts := rand.New(rand.NewPCG(seed, uint64(s.restartEvery)))
	for range servertest.Scale(40, 300) {
		require.NoError(t, w.operate())
		if s.restartEvery > 0 && restarts.IntN(s.restartEvery) == 0 {
			if restarts.IntN(3) == 0 {
				p.Stop()
			}
			p.Crash()
		}
	}
	assert.Equal(t, open(t, w.client, w.session.Name()).Probe(), w.session.Probe())
	return digest(t, w.client, w.session.Name())
}

func TestOneWorkloadGivesOneDigest(t *testing.T) {
	seed := servertest.Seed(t)
	rules := []optimizer.Rule{optimizer.Nesterov, optimizer.AdamW}
	if servertest.Long() {
		rules = optimizer.Rules()
	}
	for _, rule := range rules {
		t.Run(string(rule), func(t *testing.T) {
			want := setup{threads: 2}.digest(t, seed, rule)
			for _, s := range []setup{
				{threads: 1, chunkBytes: 1024, restartEvery: 10},
				{threads: 7, chunkBytes: 1 << 20, flags: []string{"--snapshot-records", "1"}, restartEvery: 5},
				{threads: 3, chunkBytes: 33_333, flags: []string{"--snapshot-bytes", "2MiB"}, restartEvery: 3},
			} {
				assert.Equal(t, want, s.digest(t, seed, rule), "%+v", s)
			}
		})
	}
}
