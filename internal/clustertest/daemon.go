//go:build cluster && linux

package clustertest

import (
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
)

// Daemon is a server process that ends with the test. Its address and data stay the same through restarts.
type Daemon struct {
	Address string

	t               testing.TB
	program, health string
	args, env       []string
	cmd             *exec.Cmd
}

func (d *Daemon) launch() *Daemon {
	path, err := exec.LookPath(filepath.Join(servertest.Root(), ".cluster", "bin", d.program))
	if err != nil {
		path, err = exec.LookPath(d.program)
	}
	require.NoError(d.t, err, "run tools/install-cluster.sh")
	d.program = path
	d.t.Cleanup(d.Kill)
	d.Start()
	return d
}

// Start returns once the server is ready.
func (d *Daemon) Start() {
	dir := d.t.TempDir()
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(d.t, err)
	defer log.Close()
	d.cmd = exec.Command(d.program, d.args...)
	d.cmd.Env, d.cmd.Stdout, d.cmd.Stderr = append([]string{"HOME=" + dir}, d.env...), log, log
	d.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(d.t, d.cmd.Start())
	prober := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: time.Second}
	deadline := time.Now().Add(servertest.Patience)
	for ; time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		answer, err := prober.Get(d.health)
		if err == nil && answer.Body.Close() == nil && answer.StatusCode == http.StatusOK {
			return
		}
	}
	output, _ := os.ReadFile(log.Name()) // There is only less to show without it.
	d.t.Fatalf("%s did not start:\n%s", d.program, output)
}

// Kill is kill -9. It does nothing if the server is not running.
func (d *Daemon) Kill() {
	if d.cmd != nil {
		d.Signal(syscall.SIGKILL)
		_ = d.cmd.Wait() // The error says that it was killed.
		d.cmd = nil
	}
}

// Signal sends a signal, such as SIGSTOP.
func (d *Daemon) Signal(signal os.Signal) { require.NoError(d.t, d.cmd.Process.Signal(signal)) }

// StartEtcd starts a single etcd member on an address of this machine.
func StartEtcd(t testing.TB, host string) *Daemon { return startEtcd(t, host, "") }

// StartSecureEtcd starts a member that also serves mutual TLS, at the URL that it returns.
func StartSecureEtcd(t testing.TB, authority, own servertest.Certificate) (*Daemon, string) {
	url := "https://" + servertest.FreeAddress(t, "127.0.0.1")
	return startEtcd(t, "127.0.0.1", ","+url, "--cert-file", own.Cert, "--key-file", own.Key, "--client-cert-auth",
		"--trusted-ca-file", authority.Cert), url
}

func startEtcd(t testing.TB, host, moreURLs string, flags ...string) *Daemon {
	address, peer := servertest.FreeAddress(t, host), "http://"+servertest.FreeAddress(t, "127.0.0.1")
	flags = append(flags,
		"--data-dir", t.TempDir(), "--listen-client-urls", "http://"+address+moreURLs,
		"--advertise-client-urls", "http://"+address,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer,
	)
	health := "http://" + address + "/health"
	return (&Daemon{Address: address, t: t, program: "etcd", health: health, args: flags}).launch()
}

// NewServer prepares "optstate serve" on a location in the store at an address.
func NewServer(t testing.TB, store, location string, flags ...string) *servertest.Process {
	p := servertest.NewProcess(t, flags...)
	p.Data, p.Env = location, Env(store)
	return p
}
