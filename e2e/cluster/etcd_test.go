//go:build cluster && linux

package cluster

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	etcd "go.etcd.io/etcd/client/v3"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// awaitApart waits until a node has lost touch with etcd, or has it again.
func awaitApart(t *testing.T, n *node, apart bool) {
	api := bare(t, n.Process)
	require.Eventually(t, func() bool {
		answer, err := api.LocateSession(t.Context(), &pb.LocateSessionRequest{AcceptOutdated: true})
		return err == nil && answer.GetOutdated() == apart
	}, servertest.Patience, 20*time.Millisecond)
}

func TestSessionsGoOnWhileEtcdIsAway(t *testing.T) {
	for name, outage := range map[string]struct{ begin, end func(*fleet) }{
		"killed, which keeps the leases": {func(f *fleet) { f.etcd.Kill() }, func(f *fleet) { f.etcd.Start() }},
		"frozen, which ends them": {
			func(f *fleet) { f.etcd.Signal(syscall.SIGSTOP) }, func(f *fleet) { f.etcd.Signal(syscall.SIGCONT) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			withstand(t, func(f *fleet, w *workload, owner, other *node) {
				outage.begin(f)
				for _, n := range f.nodes {
					awaitApart(t, n, true)
				}
				for leasesEnd := time.Now().Add(2 * time.Second); time.Now().Before(leasesEnd); {
					w.awaitSteps()
				}
				newcomer := servertest.Connect(t, other.Address, client.WithRetryTimeout(time.Second))
				servertest.Open(t, newcomer, "counter")
				_, err := newcomer.Create(t.Context(), "new", servertest.Counter())
				assert.ErrorContains(t, err, "lost touch with etcd")

				outage.end(f)
				for _, n := range f.nodes {
					awaitApart(t, n, false)
				}
				assert.Equal(t, owner.Address, located(t, other, "counter"))
			}, "--lease", "4s")
		})
	}
}

func located(t *testing.T, n *node, session string) string {
	answer, err := bare(t, n.Process).LocateSession(t.Context(), &pb.LocateSessionRequest{Session: session})
	require.NoError(t, err)
	return answer.GetNode()
}

func TestANodeWithoutEtcdLosesNoUnloggedStepToATakeover(t *testing.T) {
	f := startFleet(t, "--lease", "3s")
	twin := servertest.NewTwin(t, optimizer.Nesterov, modelSize)
	name := servertest.Create(t, f.connect(0), "run", twin.Start, unlogged).Name()
	owner, other := f.owner(f.connect(0).Handle(name))
	stranded := servertest.Open(t, servertest.Connect(t, owner.Address), name)
	servertest.Train(t, stranded, 3)

	owner.etcd.Refuse(true)
	owner.etcd.Cut()
	awaitApart(t, owner, true)
	servertest.Train(t, stranded, 3)
	awaitNodes(t, other, 2)
	twin.RequireSame(servertest.Open(t, servertest.Connect(t, other.Address), name), 6)
	servertest.Train(t, stranded, 3)
	twin.RequireSame(stranded, 9)
}

func TestANodeKeepsItsSessionsThroughACompaction(t *testing.T) {
	f := newFleet(t)
	first := f.add("--lease", "10m")
	first.Start()
	s := servertest.Create(t, f.connect(0), "run", servertest.NewTwin(t, optimizer.SGD, 10).Start, unlogged)
	servertest.Train(t, s, 3)

	first.etcd.Refuse(true)
	first.etcd.Cut()
	f.add("--lease", "10m").Start()
	direct, err := etcd.New(etcd.Config{Endpoints: []string{f.etcd.Address}})
	require.NoError(t, err)
	defer direct.Close()
	var revision int64
	for i := range 3 {
		put, err := direct.Put(t.Context(), "unrelated", fmt.Sprint(i))
		require.NoError(t, err)
		revision = put.Header.Revision
	}
	_, err = direct.Compact(t.Context(), revision)
	require.NoError(t, err)
	first.etcd.Refuse(false)

	awaitNodes(t, first, 2)
	servertest.Train(t, s, 1)
	_, err = s.Digest(t.Context(), client.AtStep(3))
	assert.ErrorIs(t, err, client.ErrStepNotKept, "dropping the session would have saved it")
	assert.Equal(t, located(t, f.nodes[1], "run"), first.Address)
}
