package client_test

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// regions counts the shared memory that this process has mapped.
func regions(t *testing.T) int {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has the shared-memory path")
	}
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	return strings.Count(string(maps), "memfd:optstate")
}

func startOnSocket(t *testing.T) *servertest.Process {
	process := servertest.NewProcess(t)
	process.Address = "unix:" + filepath.Join(t.TempDir(), "s")
	process.Start()
	return process
}

func TestAUnixSocketClientSharesMemoryAndGetsTheSameBits(t *testing.T) {
	process := startOnSocket(t)
	c := servertest.Connect(t, process.Address)
	for name, options := range map[string][]client.SessionOption{
		"plain":        nil,
		"velocity":     {client.WithVelocity()},
		"small-chunks": {client.WithChunkBytes(1024)},
	} {
		// The larger takes more extents than there are, and the answers of nesterov more than its requests.
		for rule, size := range map[optimizer.Rule]int{optimizer.SGD: 2_000_003, optimizer.Nesterov: 1_000_001, optimizer.Adam: 20_000} {
			twin := servertest.NewTwin(t, rule, size)
			s := servertest.Create(t, c, name+"-"+string(rule), twin.Start, options...)
			servertest.Train(t, s, 2)
			require.Equal(t, 1, regions(t))
			if name == "plain" {
				process.Crash()
			}
			servertest.Train(t, s, 1)
			twin.RequireSame(s, 3)
			s.Close()
			require.Zero(t, regions(t))
		}
	}
}

func TestWorkersShareMemoryToo(t *testing.T) {
	c := servertest.Connect(t, startOnSocket(t).Address)
	twin := servertest.NewTwin(t, optimizer.SGD, 2_000_003)
	servertest.Create(t, c, "fed", twin.Start, client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 2}}))
	workers := []*client.Session{servertest.Open(t, c, "fed", client.AsWorker("a")), servertest.Open(t, c, "fed", client.AsWorker("b"))}
	var all sync.WaitGroup
	for _, s := range workers {
		all.Go(func() {
			for range 2 { // The mean of two equal gradients is that gradient.
				_, err := s.Step(t.Context(), servertest.NextGradient(s))
				assert.NoError(t, err)
			}
		})
	}
	all.Wait()
	require.Equal(t, 2, regions(t))
	for _, s := range workers {
		twin.RequireSame(s, 2)
		s.Close()
	}
}
