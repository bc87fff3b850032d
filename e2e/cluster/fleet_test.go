//go:build cluster && linux

package cluster

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
)

func TestMain(m *testing.M) { servertest.Main(m) }

// node is a server whose ways to the store and to etcd can each be broken.
type node struct {
	*servertest.Process
	store *clustertest.Gateway
	etcd  *servertest.Proxy
}

type fleet struct {
	t        *testing.T
	s3       *clustertest.S3
	etcd     *clustertest.Daemon
	location string
	nodes    []*node
}

func newFleet(t *testing.T) *fleet {
	return &fleet{t: t, s3: clustertest.StartS3(t, "127.0.0.1", t.TempDir()), etcd: clustertest.StartEtcd(t, "127.0.0.1"), location: clustertest.NewLocation()}
}

// startFleet starts three nodes.
func startFleet(t *testing.T, flags ...string) *fleet {
	f := newFleet(t)
	for range 3 {
		f.add(flags...).Start()
	}
	return f
}

func (f *fleet) add(flags ...string) *node {
	n := &node{store: f.s3.NewGateway(f.t), etcd: servertest.NewProxy(f.t, f.etcd.Address)}
	n.Process = clustertest.NewServer(f.t, n.store.Address, f.location, append([]string{"--etcd", n.etcd.Address}, flags...)...)
	f.nodes = append(f.nodes, n)
	return n
}

// connect returns a client that is given only one node's address.
func (f *fleet) connect(index int) *client.Client {
	return servertest.Connect(f.t, f.nodes[index%len(f.nodes)].Address)
}

// owner returns a session's node, and another.
func (f *fleet) owner(h *client.Handle) (owner, other *node) {
	info, err := h.Info(f.t.Context())
	require.NoError(f.t, err)
	for _, n := range f.nodes {
		if n.Address == info.GetNode() {
			owner = n
		} else {
			other = n
		}
	}
	require.NotNil(f.t, owner, "%s is at %q", h.Name(), info.GetNode())
	return owner, other
}

// bare returns generated code's client, which follows no session.
func bare(t *testing.T, p *servertest.Process) pb.OptimizerServiceClient {
	conn, err := grpc.NewClient(p.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return pb.NewOptimizerServiceClient(conn)
}

// awaitNodes waits until a node sees so many in the fleet.
func awaitNodes(t *testing.T, n *node, count int) {
	api := bare(t, n.Process)
	require.Eventually(t, func() bool {
		answer, _ := api.LocateSession(t.Context(), &pb.LocateSessionRequest{})
		return len(answer.GetNodes()) == count
	}, servertest.Patience, 20*time.Millisecond)
}

// optstate runs the command, and returns all that it printed.
func optstate(t *testing.T, stdin io.Reader, env []string, args ...string) (string, error) {
	var output bytes.Buffer
	cmd := servertest.Command(t, args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = append(cmd.Env, env...), stdin, &output, &output
	err := cmd.Run()
	return output.String(), err
}

func mustRun(t *testing.T, args ...string) string {
	output, err := optstate(t, nil, nil, args...)
	require.NoError(t, err, output)
	return output
}
