package e2e

import (
	"bufio"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server/access"
)

const owner, friend, stranger = 61001, 61002, 61003

// machine has a folder, and a copy of the binary, that every user can reach.
type machine struct {
	t           *testing.T
	dir, binary string
}

func sharedMachine(t *testing.T) machine {
	if os.Geteuid() != 0 {
		t.Skip("only root can run processes as other users")
	}
	dir, err := os.MkdirTemp("", "") //nolint:usetesting // A test's own directory is private.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o777))
	m := machine{t, dir, filepath.Join(dir, "optstate")}
	require.NoError(t, os.Link(servertest.Command(t).Path, m.binary))
	return m
}

func (m machine) as(user uint32, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: user, Gid: user}}
	cmd.Dir, cmd.Env = m.dir, []string{}
	return cmd
}

// start runs a command of the owner's until the test ends, and returns the last words of its first lines.
func (m machine) start(lines int, args ...string) (addresses []string) {
	cmd := m.as(owner, m.binary, args...)
	stdout, err := cmd.StdoutPipe()
	require.NoError(m.t, err)
	require.NoError(m.t, cmd.Start())
	m.t.Cleanup(func() {
		require.NoError(m.t, cmd.Process.Signal(syscall.SIGTERM))
		require.NoError(m.t, cmd.Wait())
	})
	for scanner := bufio.NewScanner(stdout); len(addresses) < lines; {
		require.True(m.t, scanner.Scan())
		addresses = append(addresses, words(scanner.Text())[2])
	}
	return addresses
}

func (m machine) list(user uint32, address string, flags ...string) (string, int) {
	cmd := m.as(user, m.binary, append([]string{"sessions", "--server", address}, flags...)...)
	output, _ := cmd.CombinedOutput()
	return string(output), cmd.ProcessState.ExitCode()
}

func (m machine) get(user uint32, url string) string {
	status, err := m.as(user, "curl", "-gso", "/dev/null", "-w", "%{http_code}", url).Output()
	require.NoError(m.t, err)
	return string(status)
}

func TestAServerWithoutTokensServesOnlyItsOwnUsers(t *testing.T) {
	for _, listen := range []string{"127.0.0.1:0", "127.0.0.9:0", "[::1]:0", "unix:socket"} {
		t.Run(listen, func(t *testing.T) {
			m, pageAt := sharedMachine(t), strings.Replace(listen, "unix:socket", "127.0.0.1:0", 1)
			probe, err := net.Listen("tcp", pageAt)
			if err != nil {
				t.Skip(err)
			}
			require.NoError(t, probe.Close())
			at := m.start(2, "serve", "--listen", listen, "--http", pageAt, "--allow-user", "61002")
			for _, user := range []uint32{0, owner, friend} {
				output, code := m.list(user, at[0])
				assert.Zero(t, code, output)
				assert.Equal(t, "200", m.get(user, at[1]+"/api/sessions"))
			}
			output, code := m.list(stranger, at[0])
			assert.Equal(t, 8, code)
			assert.Contains(t, output, "--allow-user 61003")
			for path, status := range map[string]string{
				"/": "403", "/api/sessions": "403", "/metrics": "403", "/healthz": "200", "/readyz": "200",
			} {
				assert.Equal(t, status, m.get(stranger, at[1]+path), path)
			}
		})
	}
}

func TestTokensOrInsecureAdmitEveryUser(t *testing.T) {
	m := sharedMachine(t)
	tokens := filepath.Join(m.dir, "tokens")
	token := servertest.Token(t, tokens, "reader", access.Read, "")
	require.NoError(t, os.Chown(tokens, owner, owner))
	output, code := m.list(stranger, m.start(1, "serve", "--listen", "127.0.0.1:0", "--data", "a", "--insecure")[0])
	assert.Zero(t, code, output)
	output, code = m.list(stranger, m.start(1, "serve", "--listen", "127.0.0.1:0", "--data", "b", "--tokens", tokens)[0], "--token", token)
	assert.Zero(t, code, output)
	offline(t, t.TempDir()).fails(2, `no user "nobody-here"`, "serve", "--allow-user", "nobody-here")
}

func TestThePageOfAFolderIsItsUsersAlone(t *testing.T) {
	m := sharedMachine(t)
	t.Cleanup(func() { _ = os.RemoveAll("/tmp/optstate-61001") })
	require.NoError(t, m.as(owner, "mkdir", "-p", "runs/v1").Run())
	url := m.start(1, "page", "--data", "runs", "--http", "127.0.0.1:0")[0]
	assert.Equal(t, "403", m.get(stranger, url+"/api/sessions"))
	assert.Equal(t, "200", m.get(owner, url+"/api/sessions"))
	offline(t, filepath.Join(m.dir, "runs")).fails(2, "ssh -L", "page", "--http", "0.0.0.0:0")
}

// The kernel reports a socket that has been closed as root's.
func TestAConnectionWhoseOwnerHasGoneIsRefused(t *testing.T) {
	users, err := access.LookUpUsers(nil)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	theirs, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	ours, err := listener.Accept()
	require.NoError(t, err)
	defer ours.Close()
	require.NoError(t, users.Check(ours))

	require.NoError(t, theirs.Close())
	_, err = ours.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	require.ErrorContains(t, users.Check(ours), "cannot tell whose")
}

func TestACrashIsNotMistakenForAWrongConfiguration(t *testing.T) {
	p := servertest.NewProcess(t)
	p.Launcher = []string{"sh", "-c", `ulimit -c 0; exec "$@"`, "sh"}
	p.Start()
	var ended *exec.ExitError
	require.ErrorAs(t, p.Signal(syscall.SIGSEGV), &ended) // The runtime ends on this as it does on a panic.
	assert.Equal(t, syscall.SIGABRT, ended.Sys().(syscall.WaitStatus).Signal())

	unit, err := os.ReadFile(filepath.Join(servertest.Root(), "deploy", "optstate.service"))
	require.NoError(t, err)
	assert.Regexp(t, `(?m)^RestartPreventExitStatus=2$`, string(unit))
	assert.Regexp(t, `(?m)^RestrictAddressFamilies=.*AF_NETLINK`, string(unit))
}
