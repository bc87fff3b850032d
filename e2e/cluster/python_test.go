//go:build cluster && linux

package cluster

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
)

// startPython returns a function that has testdata/train.py take some steps.
func startPython(t *testing.T, address string) (train func() (digest, node string)) {
	ctx, cancel := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, filepath.Join(servertest.Root(), ".venv", "bin", "python"), filepath.Join("testdata", "train.py"), address)
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		defer cancel()
		defer time.AfterFunc(recovery, cancel).Stop()
		assert.NoError(t, input.Close())
		assert.NoError(t, cmd.Wait())
	})
	lines, turn := bufio.NewReader(output), 0
	return func() (digest, node string) {
		defer time.AfterFunc(recovery, cancel).Stop()
		turn++
		fmt.Fprintf(input, "fork-%d\n", turn)
		line, err := lines.ReadString('\n')
		require.NoError(t, err)
		digest, node, _ = strings.Cut(strings.TrimSpace(line), " ")
		return digest, node
	}
}

// The Python client follows its session. So does a Go client, and both outlive the only node that they first knew.
func TestClientsOutliveTheirNodes(t *testing.T) {
	output, err := exec.Command(filepath.Join(servertest.Root(), "client", "python", "dev.sh"), "setup").CombinedOutput()
	require.NoError(t, err, "%s", output)
	f := newFleet(t)
	given := f.add("--lease", "3s")
	given.Start()
	inFleet, alone := startPython(t, "127.0.0.1:1,"+given.Address), startPython(t, servertest.StartProcess(t).Address)
	train := func() *node {
		began := time.Now()
		got, address := inFleet()
		t.Logf("at %s after %v", address, time.Since(began).Round(time.Millisecond))
		want, _ := alone()
		require.Equal(t, want, got)
		return f.nodes[slices.IndexFunc(f.nodes, func(n *node) bool { return n.Address == address })]
	}
	train()
	watcher := servertest.Connect(t, given.Address)
	for range 3 {
		f.add("--lease", "3s").Start()
	}
	awaitNodes(t, given, 4)
	time.Sleep(hearsay)

	given.Kill()
	train().Stop()
	train().Pause()
	last := train()
	found, _ := f.owner(watcher.Handle("run"))
	assert.Equal(t, last.Address, found.Address)
}
