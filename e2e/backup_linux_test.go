package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// freeze returns once every thread of a process has stopped, and so has finished its writes.
func freeze(t *testing.T, pid int) {
	require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	require.Eventually(t, func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		for _, thread := range threads {
			if status, _ := os.ReadFile(thread); !strings.Contains(string(status), "State:\tT") {
				return false
			}
		}
		return true
	}, servertest.Patience, time.Millisecond)
}

func TestBackupsOfARunningServerRestore(t *testing.T) {
	const size = 50_000
	data := t.TempDir()
	s := startSite(t, "--data", data, "--snapshot-records", "5")
	session := create(t, servertest.Connect(t, s.address), "run", servertest.NewTwin(t, optimizer.Adam, size).Start,
		client.WithSettings(client.Settings{Retention: &client.Retention{Bytes: new(uint64(1))}}))
	servertest.Train(t, session, 3)
	_, err := session.Checkpoint(t.Context(), "early")
	require.NoError(t, err)

	ctx, stop := context.WithCancel(t.Context())
	var training sync.WaitGroup
	defer training.Wait()
	defer stop()
	var acknowledged atomic.Uint64
	acknowledged.Store(3)
	training.Go(func() {
		for ctx.Err() == nil {
			if _, err := session.Step(t.Context(), servertest.NextGradient(session)); !assert.NoError(t, err) {
				return
			}
			acknowledged.Add(1)
		}
	})

	type backup struct {
		data string
		// step had been acknowledged when the backup began.
		step uint64
	}
	var backups []backup
	for range servertest.Scale(3, 30) {
		time.Sleep(50 * time.Millisecond)
		copied := backup{t.TempDir(), acknowledged.Load()}
		freeze(t, s.pid)
		err := os.CopyFS(copied.data, os.DirFS(data))
		require.NoError(t, syscall.Kill(s.pid, syscall.SIGCONT))
		require.NoError(t, err)
		backups = append(backups, copied)
	}
	exportedAfter, file := acknowledged.Load(), filepath.Join(t.TempDir(), "run.safetensors")
	cli{t: t, flags: []string{"--server", s.address}}.ok("export", "run", file)
	stop()
	training.Wait()

	continues := func(c *client.Client, atLeast uint64) {
		restored := open(t, c, "run")
		require.GreaterOrEqual(t, restored.StepCount(), atLeast)
		servertest.Train(t, restored, 2)
		servertest.NewTwin(t, optimizer.Adam, size).RequireSame(restored, restored.StepCount())
	}
	for _, copied := range backups {
		offline(t, copied.data).ok("verify", "run")
		assert.Contains(t, offline(t, copied.data).table("checkpoint", "list", "run"), "early 3")
		continues(servertest.Connect(t, startSite(t, "--data", copied.data).address), copied.step)
	}
	empty := servertest.StartProcess(t)
	through(t, empty).ok("import", "run", file)
	continues(servertest.Connect(t, empty.Address), exportedAfter)
}
