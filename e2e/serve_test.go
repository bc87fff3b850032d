package e2e

import (
	"bufio"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestSignalStopsAServerWithAnIdleStream(t *testing.T) {
	p := servertest.StartProcess(t)
	twin := servertest.NewTwin(t, optimizer.Momentum, 7)
	s := create(t, servertest.Connect(t, p.Address), "run", twin.Start)
	for _, signal := range []os.Signal{syscall.SIGTERM, os.Interrupt} {
		servertest.Train(t, s, 1)
		require.NoError(t, p.Signal(signal))
		p.Start()
	}
	servertest.Train(t, s, 1)
	twin.RequireSame(s, 3)
}

func TestAHangupSavesWhatIsUnsaved(t *testing.T) {
	if signal.Ignored(syscall.SIGHUP) {
		t.Skip("a server that is started under nohup ignores it too")
	}
	p := servertest.StartProcess(t)
	servertest.Train(t, create(t, servertest.Connect(t, p.Address), "run", servertest.NewTwin(t, optimizer.SGD, 3).Start,
		client.WithSettings(client.Settings{Durability: client.DurableCheckpoints})), 1)
	require.NoError(t, p.Signal(syscall.SIGHUP))
	assert.Equal(t, 1.0, offline(t, p.Data).json(words("show run"), "position", "step"))
}

func TestQuotasAreSetAndShownByTheCommand(t *testing.T) {
	dir := t.TempDir()
	tokens, tokenFile := filepath.Join(dir, "tokens"), filepath.Join(dir, "team.token")
	create := servertest.Command(t, append(words("token create team --role admin --prefix a. --max-bytes 2GiB --max-sessions 1 --tokens"), tokens)...)
	redirected, err := os.Create(tokenFile)
	require.NoError(t, err)
	defer redirected.Close()
	create.Stdout = redirected
	require.NoError(t, create.Run())
	info, err := redirected.Stat()
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())
	assert.Contains(t, cli{t: t}.table("token", "list", "--tokens", tokens), "team admin a.* 2.0 GiB 1\n")
	cli{t: t}.ok(append(words("token create site-2 --role contributor --worker site --tokens"), tokens)...)
	assert.Contains(t, cli{t: t}.table("token", "list", "--tokens", tokens), "site-2 contributor as site *")

	p := servertest.StartProcess(t, "--tokens", tokens)
	heavyBall(t, servertest.Connect(t, p.Address, client.WithTokenFile(tokenFile)), "a.run", 1)
	team := cli{t: t, flags: []string{"--server", p.Address, "--token-file", tokenFile}}
	team.fails(1, "their quota is 1", "fork", "a.run", "a.copy")
	assert.Regexp(t, `\nQUOTA STORED MAX BYTES SESSIONS MAX SESSIONS\na\.\* [1-9].*iB 2.0 GiB 1 1\n$`, team.table("sessions"))
	assert.EqualValues(t, 2<<30, team.json(words("sessions"), "quotas", 0, "max_bytes"))
}

func TestServeOnAUnixSocket(t *testing.T) {
	directory, err := os.MkdirTemp("", "") //nolint:usetesting // A test's own directory can be too long for a socket.
	require.NoError(t, err)
	defer os.RemoveAll(directory)
	p, address := servertest.NewProcess(t), "unix:"+filepath.Join(directory, "socket")
	p.Address = address
	p.Start()
	assert.Equal(t, address, p.Address)
	heavyBall(t, servertest.Connect(t, address), "run", 1)
	p.Crash() // This leaves the socket's file behind.
	assert.Contains(t, through(t, p).table("sessions"), "run heavy-ball 1")
}

func TestServerStopsWithItsParent(t *testing.T) {
	data := t.TempDir()
	serve := servertest.Command(t, "serve", "--listen", "127.0.0.1:0", "--data", data)
	parent := exec.Command("sh", append([]string{"-c", `"$@" --parent $$ & read line`, "sh"}, serve.Args...)...)
	stdin, err := parent.StdinPipe()
	require.NoError(t, err)
	defer stdin.Close()
	stdout, err := parent.StdoutPipe()
	require.NoError(t, err)
	_, err = parent.StderrPipe() // Once the parent is gone, the log has no reader.
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)

	// Under this durability only a graceful stop saves the step.
	c := servertest.Connect(t, strings.TrimPrefix(strings.TrimSpace(line), "listening on "))
	servertest.Train(t, create(t, c, "run", servertest.NewTwin(t, optimizer.SGD, 3).Start,
		client.WithSettings(client.Settings{Durability: client.DurableCheckpoints})), 1)
	require.NoError(t, parent.Process.Kill())
	require.Error(t, parent.Wait())
	require.Eventually(t, func() bool {
		_, _, code := offline(t, data).run("sessions")
		return code == 0
	}, servertest.Patience, 20*time.Millisecond)
	assert.Equal(t, 1.0, offline(t, data).json(words("show run"), "position", "step"))
}

func TestServeRefusesWhatIsTaken(t *testing.T) {
	p := servertest.StartProcess(t)
	offline(t, p.Data).fails(1, p.Data, "serve", "--listen", "127.0.0.1:0")
	offline(t, p.Data).fails(1, p.Data, "verify")
	offline(t, t.TempDir()).fails(1, p.Address, "serve", "--listen", p.Address)
	offline(t, t.TempDir()).fails(2, "512MiB", "serve", "--listen", "127.0.0.1:0", "--memory-budget", "1,5GiB")
}

func TestLibrariesLinkNothingOfTheServer(t *testing.T) {
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "./client", "./optimizer")
	list.Dir = servertest.Root()
	dependencies, err := list.Output()
	require.NoError(t, err)
	for _, heavy := range []string{"optstate/server", "cobra", "go-grpc-middleware", "flock", "testify"} {
		assert.NotContains(t, string(dependencies), heavy)
	}
}
