package bench_test

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// BenchmarkStepsBesideBackups takes durable steps of 1M parameters back to back, by turns alone and while one
// `optstate backup` after another copies them to the same disk.
func BenchmarkStepsBesideBackups(b *testing.B) {
	const turn = 4 * time.Second
	process, place := servertest.StartProcess(b), b.TempDir()
	gradients := client.Tensors{"w": client.NewTensor(servertest.Normal[float32](rand.New(rand.NewPCG(1, 2)), 1_000_000))}
	start := &client.State{Rule: optimizer.HeavyBall, Parameters: gradients, Groups: []*client.Hyperparameters{{Lr: new(lr)}}}
	settings := client.Settings{Retention: &client.Retention{Bytes: new(uint64(256 << 20))}}
	s := servertest.Create(b, servertest.Connect(b, process.Address), "run", start, client.WithSettings(settings))
	stepWhile := func(goOn func() bool) (times []time.Duration) {
		for goOn() {
			began := time.Now()
			_, err := s.Step(b.Context(), gradients)
			require.NoError(b, err)
			times = append(times, time.Since(began))
		}
		return times
	}
	forATurn := func() func() bool {
		end := time.Now().Add(turn)
		return func() bool { return time.Now().Before(end) }
	}
	stepWhile(forATurn())
	var alone, beside []time.Duration
	backups := 0
	for b.Loop() {
		alone = append(alone, stepWhile(forATurn())...)
		var done atomic.Bool
		failure := make(chan error, 1)
		go func() {
			defer done.Store(true)
			var err error
			for goOn := forATurn(); goOn() && err == nil; backups++ {
				err = servertest.Command(b, "backup", place, "--server", process.Address).Run()
			}
			failure <- err
		}()
		beside = append(beside, stepWhile(func() bool { return !done.Load() })...)
		require.NoError(b, <-failure)
	}
	for name, times := range map[string][]time.Duration{"alone": alone, "beside": beside} {
		slices.Sort(times)
		b.ReportMetric(float64(times[len(times)/2])/1e6, name+"-p50-ms")
		b.ReportMetric(float64(times[len(times)*99/100])/1e6, name+"-p99-ms")
	}
	b.ReportMetric(float64(backups), "backups")
}
