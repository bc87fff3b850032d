//go:build browser && cluster && linux

package web

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
)

func TestBrowserFollowsASessionOfAnotherNode(t *testing.T) {
	store, etcd := clustertest.StartS3(t, "127.0.0.1", t.TempDir()), clustertest.StartEtcd(t, "127.0.0.1")
	location := clustertest.NewLocation()
	var nodes [2]*servertest.Process
	var sites [2]*site
	for i := range nodes {
		nodes[i] = clustertest.NewServer(t, store.Address, location, "--etcd", etcd.Address)
		sites[i] = siteOf(t, nodes[i])
	}
	run := sites[0].create("run")
	sites[0].train(run, 3)
	info, err := run.Info(t.Context())
	require.NoError(t, err)
	owner, other := 0, 1
	if info.GetNode() == nodes[1].Address {
		owner, other = 1, 0
	}

	b := openTab(t, sites[other].url+"/#/runs/run")
	b.sees(".badges", fmt.Sprint("active on ", nodes[owner].Address))
	b.sees("#loss .readout", "3 at step 3")

	nodes[owner].Kill()
	sites[0].train(run, 1)
	b.sees(".badges", fmt.Sprint("active on ", nodes[other].Address))
	b.sees("#loss .readout", "4 at step 4")
}
