//go:build cluster && linux

package cluster

import (
	"net/http"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
)

// withstand runs a fault against the counter's owner, which has a run too, and is some clients' only address.
func withstand(t *testing.T, fault func(f *fleet, w *workload, owner, other *node), flags ...string) {
	f := startFleet(t, flags...)
	w := startWorkload(t, f.connect, 5)
	for range servertest.Scale(1, 10) {
		owner, other := f.owner(w.counter.Handle)
		fault(f, w, owner, other)
		awaitNodes(t, other, 3)
		w.awaitSteps()
	}
	w.finish()
}

// With a lease this long, only the refused connection lets the steps go on in time.
func TestTheOwnerIsKilled(t *testing.T) {
	withstand(t, func(_ *fleet, w *workload, owner, _ *node) {
		owner.Kill()
		w.awaitSteps()
		owner.Start()
	}, "--lease", "10m")
}

func TestTheOwnerIsKilledAndComesStraightBack(t *testing.T) {
	withstand(t, func(_ *fleet, _ *workload, owner, _ *node) { owner.Crash() }, "--lease", "10m")
}

func TestTheOwnerIsPausedPastItsLease(t *testing.T) {
	withstand(t, func(_ *fleet, w *workload, owner, _ *node) {
		// Its commits are held too, and reach the store only once their places have been pruned.
		var held atomic.Int32
		released := make(chan struct{})
		owner.store.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
			if clustertest.IsCommit(r) {
				held.Add(1)
				<-released
			}
			store.ServeHTTP(w, r)
		})
		require.Eventually(t, func() bool { return held.Load() >= 2 }, recovery, time.Millisecond)
		resume := owner.Pause()
		defer resume()
		defer close(released)
		w.awaitSteps()
		w.awaitSteps()
	})
}

func TestTheOwnerIsCutFromEtcd(t *testing.T) {
	withstand(t, func(f *fleet, w *workload, owner, other *node) {
		owner.etcd.Refuse(true)
		owner.etcd.Drop(servertest.Requests)
		awaitNodes(t, other, 2)
		w.awaitSteps()
		require.Eventually(t, func() bool {
			now, _ := f.owner(w.counter.Handle)
			return now != owner
		}, recovery, 100*time.Millisecond)
		w.awaitSteps()
		owner.etcd.Refuse(false)
		owner.etcd.Cut()
	}, "--lease", "3s")
}

func TestTheStoreIsDownForAWhile(t *testing.T) {
	withstand(t, func(f *fleet, w *workload, _, _ *node) {
		f.s3.Signal(syscall.SIGSTOP)
		time.Sleep(time.Second)
		f.s3.Signal(syscall.SIGCONT)
		w.awaitSteps()
		f.s3.Kill()
		time.Sleep(3 * time.Second)
		f.s3.Start()
	})
}

func TestRepliesToCommitsAreLost(t *testing.T) {
	withstand(t, func(f *fleet, w *workload, _, _ *node) {
		for _, n := range f.nodes {
			var commits atomic.Int32
			var deafUntil atomic.Int64
			n.store.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if time.Now().UnixNano() < deafUntil.Load() {
					clustertest.LoseRequest(w, r, store)
				}
				if clustertest.IsCommit(r) {
					count := commits.Add(1)
					if count == 20 { // This one cannot be read back either.
						deafUntil.Store(time.Now().Add(2 * time.Second).UnixNano())
					}
					if count%5 == 0 {
						clustertest.LoseReply(w, r, store)
					}
				}
				store.ServeHTTP(w, r)
			})
		}
		w.awaitSteps()
		w.awaitSteps()
	})
}

// With a lease this long, only a handover lets the steps go on in time.
func TestAStoppingNodeHandsOver(t *testing.T) {
	withstand(t, func(_ *fleet, w *workload, owner, _ *node) {
		owner.Stop()
		w.awaitSteps()
		owner.Start()
	}, "--lease", "10m")
}

// Without etcd, each of two servers believes that it owns every session, all the time.
func TestRivalServersStayLinearizable(t *testing.T) {
	store, location := clustertest.StartS3(t, "127.0.0.1", t.TempDir()), clustertest.NewLocation()
	rivals := []*servertest.Process{clustertest.NewServer(t, store.Address, location), clustertest.NewServer(t, store.Address, location)}
	for _, p := range rivals {
		p.Start()
	}
	w := startWorkload(t, func(i int) *client.Client { return servertest.Connect(t, rivals[i%2].Address) }, 0)
	for range servertest.Scale(4, 100) {
		w.awaitSteps()
	}
	w.finish()
}
