package cluster

import (
	"context"
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/singleflight"
)

const (
	// probeTimeout is for a refusal, which comes at once. A node that is silent waits out its lease.
	probeTimeout = 250 * time.Millisecond
	// probeInterval keeps many clients that ask for an owner from becoming as many connections to it.
	probeInterval = 100 * time.Millisecond
)

// probes finds the nodes whose processes have died.
type probes struct {
	running singleflight.Group
	// spared holds, by address, when a node was last not found dead.
	spared sync.Map
}

// evictIfDead ends the lease of a node that refuses connections, which frees its sessions, and reports whether it has.
func (n *Node) evictIfDead(node member) bool {
	last, known := n.probes.spared.Load(node.address)
	if node.address == n.config.Address || known && time.Since(last.(time.Time)) < probeInterval {
		return false
	}
	evicted, _, _ := n.probes.running.Do(node.address, func() (any, error) {
		if refusesConnections(node.address) && n.evict(node) {
			return true, nil
		}
		n.probes.spared.Store(node.address, time.Now())
		return false, nil
	})
	return evicted.(bool)
}

// refusesConnections reports whether every address of a host says that nothing listens on the port.
func refusesConnections(address string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	host, port, _ := net.SplitHostPort(address)
	ips, _ := net.DefaultResolver.LookupHost(ctx, host)
	for _, ip := range ips {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(ip, port))
		if err == nil {
			conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return false
		}
	}
	return len(ips) > 0
}

// evict ends a node's lease, or with a lease of zero that of whoever has the address. It spares a node that is
// stopping, which has closed its port but is still saving its sessions.
func (n *Node) evict(node member) bool {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	found, err := n.etcd.Get(ctx, n.nodeKey(node.address))
	if err != nil || len(found.Kvs) == 0 {
		return false
	}
	lease := etcd.LeaseID(found.Kvs[0].Lease)
	if string(found.Kvs[0].Value) != serving || node.lease != etcd.NoLease && node.lease != lease {
		return false
	}
	if _, err := n.etcd.Revoke(ctx, lease); err != nil {
		return false
	}
	n.view.forgetLease(lease)
	n.config.Logger.Warn("a node's process has died, so its sessions are free", "node", node.address)
	return true
}
