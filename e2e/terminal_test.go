package e2e

import (
	"bufio"
	"io"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestDeleteAsksOnATerminal(t *testing.T) {
	p, c, _ := startRun(t)
	for _, try := range []struct {
		typed      string
		code, left int
	}{{"\n", 1, 1}, {"no\n", 1, 1}, {"\x03", 130, 1}, {"Y\n", 0, 0}} {
		cmd := servertest.Command(t, "delete", "run", "--server", p.Address)
		terminal, err := pty.Start(cmd)
		require.NoError(t, err)
		question, err := bufio.NewReader(terminal).ReadString(']')
		require.NoError(t, err)
		assert.Contains(t, question, "delete run (at step 4)")
		_, err = terminal.WriteString(try.typed)
		require.NoError(t, err)
		_ = cmd.Wait() // The exit code says it all.
		require.NoError(t, terminal.Close())
		assert.Equal(t, try.code, cmd.ProcessState.ExitCode(), "%q", try.typed)
		assert.Len(t, c.json(words("sessions"), "sessions"), try.left)
	}
}

func TestSlowTransferShowsProgress(t *testing.T) {
	p := servertest.StartProcess(t)
	create(t, servertest.Connect(t, p.Address), "run", servertest.NewTwin(t, optimizer.SGD, 1<<20).Start)
	terminal, device, err := pty.Open()
	require.NoError(t, err)
	defer terminal.Close()
	cmd := servertest.Command(t, "export", "run", "-", "--server", p.Address)
	cmd.Stderr = device
	file, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	require.NoError(t, device.Close())
	drawn := make(chan []byte)
	go func() {
		screen, _ := io.ReadAll(terminal) // Linux ends a terminal's output with an error.
		drawn <- screen
	}()

	_, err = io.CopyN(io.Discard, file, 1)
	require.NoError(t, err)
	time.Sleep(300 * time.Millisecond)
	_, err = io.Copy(io.Discard, file)
	require.NoError(t, err)
	require.NoError(t, cmd.Wait())
	assert.Regexp(t, `exporting +\d+%`, string(<-drawn))
}
