package cluster

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	etcd "go.etcd.io/etcd/client/v3"
)

const (
	nodesDir, ownersDir = "nodes/", "owners/"
	serving, draining   = "serving", "draining"
)

type member struct {
	address  string
	lease    etcd.LeaseID
	draining bool
}

// claim is a session's key.
type claim struct {
	member
	revision int64
	seen     time.Time
}

func claimOf(key *mvccpb.KeyValue) claim {
	return claim{member{address: string(key.Value), lease: etcd.LeaseID(key.Lease)}, key.ModRevision, time.Now()}
}

// view is the fleet's keys, a moment late.
type view struct {
	prefix string

	mu       sync.Mutex
	revision int64
	nodes    map[string]member
	owners   map[string]claim
	// loads counts each lease's sessions, and those that this node is about to give it.
	loads map[etcd.LeaseID]int
}

func newView(prefix string) *view {
	return &view{prefix: prefix, nodes: map[string]member{}, owners: map[string]claim{}, loads: map[etcd.LeaseID]int{}}
}

// reset makes the view hold exactly the keys of a revision.
func (v *view) reset(revision int64, keys []*mvccpb.KeyValue) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.revision = revision
	clear(v.nodes)
	for session := range v.owners {
		v.forget(session)
	}
	for _, key := range keys {
		v.enter(key, true)
	}
}

// clone returns the nodes and owners as they are now.
func (v *view) clone() *view {
	v.mu.Lock()
	defer v.mu.Unlock()
	return &view{nodes: maps.Clone(v.nodes), owners: maps.Clone(v.owners)}
}

// forgetLease removes a lease's keys before the watch does.
func (v *view) forgetLease(lease etcd.LeaseID) {
	v.mu.Lock()
	defer v.mu.Unlock()
	maps.DeleteFunc(v.nodes, func(_ string, node member) bool { return node.lease == lease })
	for session, c := range v.owners {
		if c.lease == lease {
			v.forget(session)
		}
	}
}

func (v *view) next() int64 {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.revision + 1
}

func (v *view) apply(events []*etcd.Event) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, event := range events {
		v.enter(event.Kv, event.Type == etcd.EventTypePut)
		v.revision = event.Kv.ModRevision
	}
}

func (v *view) enter(key *mvccpb.KeyValue, exists bool) {
	path := strings.TrimPrefix(string(key.Key), v.prefix)
	if address, ok := strings.CutPrefix(path, nodesDir); ok {
		delete(v.nodes, address)
		if exists {
			v.nodes[address] = member{address, etcd.LeaseID(key.Lease), string(key.Value) == draining}
		}
	} else if session, ok := strings.CutPrefix(path, ownersDir); ok {
		v.forget(session)
		if exists {
			v.remember(session, claimOf(key))
		}
	}
}

func (v *view) forget(session string) {
	if old, ok := v.owners[session]; ok {
		delete(v.owners, session)
		v.addLoad(old.lease, -1)
	}
}

func (v *view) remember(session string, c claim) {
	v.owners[session] = c
	v.addLoad(c.lease, 1)
}

func (v *view) addLoad(lease etcd.LeaseID, sessions int) {
	v.loads[lease] += sessions
	if v.loads[lease] == 0 {
		delete(v.loads, lease)
	}
}

// foresee enters a claim that the watch has yet to bring.
func (v *view) foresee(session string, c claim) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if c.revision > v.revision {
		v.forget(session)
		v.remember(session, c)
	}
}

func (v *view) owner(session string) (claim, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	c, ok := v.owners[session]
	return c, ok
}

func (v *view) addresses() []string {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Sorted(maps.Keys(v.nodes))
}

// claimsBefore returns a lease's claims that were first seen before a time.
func (v *view) claimsBefore(lease etcd.LeaseID, before time.Time) map[string]claim {
	v.mu.Lock()
	defer v.mu.Unlock()
	found := map[string]claim{}
	for session, c := range v.owners {
		if c.lease == lease && c.seen.Before(before) {
			found[session] = c
		}
	}
	return found
}

// choose returns a node with the fewest sessions, and counts one more for it until done.
func (v *view) choose() (chosen member, done func(), ok bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	willing := slices.DeleteFunc(slices.Collect(maps.Values(v.nodes)), func(m member) bool { return m.draining })
	if len(willing) == 0 {
		return member{}, nil, false
	}
	rand.Shuffle(len(willing), func(i, j int) { willing[i], willing[j] = willing[j], willing[i] })
	chosen = slices.MinFunc(willing, func(a, b member) int { return v.loads[a.lease] - v.loads[b.lease] })
	v.addLoad(chosen.lease, 1)
	return chosen, func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.addLoad(chosen.lease, -1)
	}, true
}
