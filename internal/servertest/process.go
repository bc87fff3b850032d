package servertest

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Root returns the directory of the module.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Race reports whether the test runs under the race detector.
func Race() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

var buildDirectory string

var build = sync.OnceValues(func() (binary string, err error) {
	// Listing the sources tells Go's test cache that results depend on them.
	source := filepath.Join(Root(), "cmd", "optstate")
	if _, err := os.ReadDir(source); err != nil {
		return "", err
	}
	buildDirectory, err = os.MkdirTemp("", "optstate-test-")
	if err != nil {
		return "", err
	}
	binary = filepath.Join(buildDirectory, "optstate")
	cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-race="+strconv.FormatBool(Race()), "-o",
		binary)
	cmd.Dir = source
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building optstate: %w\n%s", err, output)
	}
	return binary, nil
})

// Command prepares a run of the optstate binary, which is built once, with the race detector if the test has it.
func Command(t testing.TB, args ...string) *exec.Cmd {
	binary, err := build()
	require.NoError(t, err)
	cmd := exec.Command(binary, args...)
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	return cmd
}

// FreeAddress returns a port that nothing listens on, at an address of this machine.
func FreeAddress(t testing.TB, host string) string {
	listener, err := net.Listen("tcp", host+":0")
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// Process is "optstate serve" on a data directory of its own. Its methods are for one goroutine at a time.
type Process struct {
	// Address and Data stay the same through restarts.
	Address, Data string
	// Flags and Env apply from the next start.
	Flags, Env []string
	// Launcher, if set, is a command that the server's is appended to, and that must exec it.
	Launcher []string

	t   testing.TB
	cmd *exec.Cmd
	log bytes.Buffer
}

// NewProcess prepares a server, which is killed when the test ends.
func NewProcess(t testing.TB, flags ...string) *Process {
	p := &Process{Address: "127.0.0.1:0", Data: t.TempDir(), Flags: flags, t: t}
	t.Cleanup(func() {
		p.Kill()
		assert.NotContains(t, p.log.String(), "DATA RACE")
		if t.Failed() {
			t.Logf("the end of the server's log:\n%s", p.log.Bytes()[max(p.log.Len()-4096, 0):])
		}
	})
	return p
}

// StartProcess is NewProcess and Start.
func StartProcess(t testing.TB, flags ...string) *Process {
	p := NewProcess(t, flags...)
	p.Start()
	return p
}

// Start returns once the server is listening.
func (p *Process) Start() {
	args := []string{"serve", "--listen", p.Address, "--data", p.Data, "--parent", strconv.Itoa(os.Getpid())}
	cmd := Command(p.t, append(args, p.Flags...)...)
	if len(p.Launcher) > 0 {
		launcher := exec.Command(p.Launcher[0], slices.Concat(p.Launcher[1:], cmd.Args)...)
		cmd.Path, cmd.Args, cmd.Err = launcher.Path, launcher.Args, launcher.Err
	}
	cmd.Env, cmd.Stderr = append(cmd.Env, p.Env...), &p.log
	stdout, err := cmd.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, cmd.Start())
	p.cmd = cmd
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(p.t, err, "the server did not start")
	address, ok := strings.CutPrefix(strings.TrimSpace(line), "listening on ")
	require.True(p.t, ok, "the server printed %q", line)
	p.Address = address
}

// Kill is kill -9. It does nothing if the server is not running.
func (p *Process) Kill() {
	if p.cmd != nil {
		_ = p.Signal(syscall.SIGKILL) // The error says that it was killed.
	}
}

// Stop ends the server gracefully.
func (p *Process) Stop() { require.NoError(p.t, p.Signal(syscall.SIGTERM)) }

// Signal sends a signal, and returns how the server ended.
func (p *Process) Signal(signal os.Signal) error {
	cmd := p.cmd
	p.cmd = nil
	require.NoError(p.t, cmd.Process.Signal(signal))
	return cmd.Wait()
}

// Pause freezes the server, whose connections then stay open and silent, until resume.
func (p *Process) Pause() (resume func()) {
	process := p.cmd.Process
	require.NoError(p.t, process.Signal(syscall.SIGSTOP))
	return func() { require.NoError(p.t, process.Signal(syscall.SIGCONT)) }
}

// Crash is Kill and Start.
func (p *Process) Crash() {
	p.Kill()
	p.Start()
}

// PID returns the id of the running server.
func (p *Process) PID() int { return p.cmd.Process.Pid }
