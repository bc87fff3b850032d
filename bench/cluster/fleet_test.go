//go:build cluster && linux

package cluster

import (
	"flag"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

var (
	linkRate = flag.String("link", "200mbit", "the rate of each node's link; on one machine the processors must not be the limit")
	window   = flag.Duration("window", 10*time.Second, "how long to count steps")
)

// model is Nesterov SGD on one float32 tensor.
type model struct {
	name string
	size int
}

var small, medium, large = model{"1k", 1000}, model{"1M", 1_000_000}, model{"25M", 25_000_000}

func (m model) tensors() client.Tensors {
	values := make([]float32, m.size)
	for i := range values {
		values[i] = float32(i%1000) / 1000
	}
	return client.Tensors{"w": client.NewTensor(values)}
}

func (m model) create(b *testing.B, c *client.Client, name string, options ...client.SessionOption) *client.Session {
	return servertest.Create(b, c, name, &client.State{
		Rule: optimizer.SGD, Groups: []*client.Hyperparameters{{Lr: new(0.01), Momentum: new(0.9), Nesterov: new(true)}}, Parameters: m.tensors(),
	}, options...)
}

func step(b *testing.B, s *client.Session, gradient client.Tensors) time.Duration {
	began := time.Now()
	_, err := s.Step(b.Context(), gradient)
	require.NoError(b, err)
	return time.Since(began)
}

// startFleet starts nodes with default settings, each behind a link of its own if there is a rate.
func startFleet(b *testing.B, count int, rate string) []*servertest.Process {
	return startNodes(b, clustertest.StartEtcd(b, hub), count, rate)
}

func startNodes(b *testing.B, etcd *clustertest.Daemon, count int, rate string) (nodes []*servertest.Process) {
	store, location := clustertest.StartS3(b, hub, b.TempDir()), clustertest.NewLocation()
	for range count {
		p := clustertest.NewServer(b, store.Address, location, "--etcd", etcd.Address)
		if rate != "" {
			p.Address, p.Launcher = addHost(b, rate)
			p.Address, p.Flags = p.Address+":7420", append(p.Flags, "--insecure")
		}
		p.Start()
		nodes = append(nodes, p)
	}
	return nodes
}

// BenchmarkScaling steps 24 sessions of 250,000 parameters at once. A node's link carries all of its traffic,
// with the clients and with the store.
func BenchmarkScaling(b *testing.B) {
	var one float64
	for _, count := range []int{1, 3} {
		b.Run(fmt.Sprint("nodes=", count), func(b *testing.B) {
			rate := stepsPerSecond(b, startFleet(b, count, *linkRate)[0].Address, model{size: 250_000}, 24)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(rate, "steps/s")
			if count == 1 {
				one = rate
			} else if one > 0 {
				b.ReportMetric(rate/one, "times-one-node")
			}
		})
	}
}

// stepsPerSecond counts from the first step's start to the last one's end, so no step counts that was not paid for.
func stepsPerSecond(b *testing.B, address string, m model, count int) float64 {
	var sessions []*client.Session
	for i := range count {
		sessions = append(sessions, m.create(b, servertest.Connect(b, address), fmt.Sprint("run-", i)))
	}
	var clients errgroup.Group
	var steps atomic.Int64
	gradient, began := m.tensors(), time.Now()
	for _, s := range sessions {
		clients.Go(func() (err error) {
			for ; err == nil && time.Since(began) < *window; steps.Add(1) {
				_, err = s.Step(b.Context(), gradient)
			}
			return err
		})
	}
	require.NoError(b, clients.Wait())
	return float64(steps.Load()) / time.Since(began).Seconds()
}

// BenchmarkStep is one durable step on loopback, with the directory and the object store on the same disk.
func BenchmarkStep(b *testing.B) {
	for _, m := range []model{small, medium, large} {
		for _, store := range []string{"local", "s3"} {
			b.Run(m.name+"/"+store, func(b *testing.B) {
				p := servertest.NewProcess(b)
				if store == "s3" {
					p = startFleet(b, 1, "")[0]
				} else {
					p.Start()
				}
				s, gradient := m.create(b, servertest.Connect(b, p.Address), "run"), m.tensors()
				step(b, s, gradient)
				var times []time.Duration
				for b.Loop() {
					times = append(times, step(b, s, gradient))
				}
				slices.Sort(times)
				b.ReportMetric(times[len(times)*99/100].Seconds()*1000, "p99-ms")
			})
		}
	}
}

// BenchmarkFailover is the time from an owner's end to the next acknowledged step, with the longest log that
// default settings leave to replay. A paused node is as silent as a machine that has lost its power.
func BenchmarkFailover(b *testing.B) {
	ends := []struct {
		name string
		end  func(*servertest.Process)
	}{
		{"killed", (*servertest.Process).Kill},
		{"silent", func(p *servertest.Process) { p.Pause() }},
		{"stopped", (*servertest.Process).Stop},
	}
	for _, run := range []struct {
		model
		steps int
	}{{small, 510}, {medium, 66}, {large, 7}} {
		for _, end := range ends {
			b.Run(run.name+"/"+end.name, func(b *testing.B) {
				for b.Loop() {
					b.StopTimer()
					nodes := startFleet(b, 3, "")
					s, gradient := run.create(b, servertest.Connect(b, nodes[0].Address), "run"), run.tensors()
					for range run.steps {
						step(b, s, gradient)
					}
					info, err := s.Info(b.Context())
					require.NoError(b, err)
					owner := nodes[slices.IndexFunc(nodes, func(p *servertest.Process) bool { return p.Address == info.GetNode() })]
					b.StartTimer()
					end.end(owner)
					step(b, s, gradient)
				}
			})
		}
	}
}

// BenchmarkRound is a round of 1,000 workers, each with a connection of its own.
func BenchmarkRound(b *testing.B) {
	const workers = 1000
	for _, m := range []model{small, {"100k", 100_000}} {
		b.Run(m.name, func(b *testing.B) {
			address := startFleet(b, 1, "")[0].Address
			m.create(b, servertest.Connect(b, address), "run", client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: workers}}))
			var sessions []*client.Session
			began := time.Now()
			for i := range workers {
				sessions = append(sessions, servertest.Open(b, servertest.Connect(b, address), "run", client.AsWorker(fmt.Sprint("worker-", i))))
			}
			joined, gradient := time.Since(began), m.tensors()
			for b.Loop() {
				var round errgroup.Group
				for _, s := range sessions {
					round.Go(func() error {
						_, err := s.Step(b.Context(), gradient)
						return err
					})
				}
				require.NoError(b, round.Wait())
			}
			b.ReportMetric(joined.Seconds(), "s-to-join")
		})
	}
}

// BenchmarkOutage reports the longest step while etcd is away for 15 s, and in the 8 s after its return.
func BenchmarkOutage(b *testing.B) {
	for name, outage := range map[string]struct{ begin, end func(*clustertest.Daemon) }{
		"killed": {(*clustertest.Daemon).Kill, (*clustertest.Daemon).Start},
		"frozen": {
			func(etcd *clustertest.Daemon) { etcd.Signal(syscall.SIGSTOP) },
			func(etcd *clustertest.Daemon) { etcd.Signal(syscall.SIGCONT) },
		},
	} {
		b.Run(name, func(b *testing.B) {
			etcd := clustertest.StartEtcd(b, hub)
			nodes := startNodes(b, etcd, 3, "")
			s, gradient := medium.create(b, servertest.Connect(b, nodes[0].Address), "run"), medium.tensors()
			var longest time.Duration
			stepFor := func(duration time.Duration) {
				for end := time.Now().Add(duration); time.Now().Before(end); {
					longest = max(longest, step(b, s, gradient))
				}
			}
			for b.Loop() {
				outage.begin(etcd)
				stepFor(15 * time.Second)
				outage.end(etcd)
				stepFor(8 * time.Second)
			}
			b.ReportMetric(longest.Seconds(), "s/longest-step")
		})
	}
}
