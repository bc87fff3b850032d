//go:build cluster && linux

package cluster

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
)

const (
	insideVariable = "OPTSTATE_BENCH_INSIDE"
	// hub is where the clients, etcd and the store are, on the bridge that the nodes' links lead to.
	hub = "198.18.0.1"
)

// TestMain runs the benchmarks again in a new network namespace.
func TestMain(m *testing.M) {
	flag.Parse()
	if os.Getenv(insideVariable) != "" || flag.Lookup("test.bench").Value.String() == "" {
		servertest.Main(m)
	}
	flags := []string{"--net"}
	if os.Getuid() != 0 {
		flags = append(flags, "--map-root-user")
	}
	setUp := "ip link set lo up && ip link add hub type bridge && ip address add " + hub + `/24 dev hub && ip link set hub up && exec "$@"`
	unshare, err := exec.LookPath("unshare")
	if err == nil {
		command := append(append([]string{unshare}, flags...), "sh", "-c", setUp, "sh")
		err = syscall.Exec(unshare, append(command, os.Args...), append(os.Environ(), insideVariable+"=1", "NO_PROXY=*"))
	}
	fmt.Fprintln(os.Stderr, "cannot make a network namespace:", err)
	os.Exit(1)
}

var hosts = 1

// addHost makes a namespace whose only link to the hub carries so many bits a second each way. It returns its
// address, and the command that runs another there.
func addHost(b *testing.B, rate string) (address string, launcher []string) {
	holder := exec.Command("sleep", "infinity")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	require.NoError(b, holder.Start())
	b.Cleanup(func() {
		require.NoError(b, holder.Process.Kill())
		_ = holder.Wait() // The error says that it was killed.
	})
	hosts++
	pid, link := strconv.Itoa(holder.Process.Pid), fmt.Sprint("host", hosts)
	address, inside := fmt.Sprint("198.18.0.", hosts), "nsenter --net --target "+pid+" "
	shaping := " root tbf rate " + rate + " burst 128kb latency 20ms"
	for _, command := range []string{
		"ip link add " + link + " type veth peer name eth0 netns " + pid,
		"ip link set " + link + " master hub up",
		"tc qdisc add dev " + link + shaping,
		inside + "ip address add " + address + "/24 dev eth0",
		inside + "ip link set eth0 up",
		inside + "tc qdisc add dev eth0" + shaping,
	} {
		words := strings.Fields(command)
		output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
		require.NoError(b, err, "%s: %s", command, output)
	}
	return address, strings.Fields(inside)
}
