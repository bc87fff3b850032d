package cluster

import (
	"sync"
	"sync/atomic"
	"time"
)

// maxReclaimTime is ample time for every node to find that etcd is back, and to claim its sessions again.
const maxReclaimTime = 3 * time.Second

// contact knows whether a node can count on its lease. While it cannot, the node is apart.
type contact struct {
	config Config
	view   *view
	// remembered is set while the node is apart. It is the fleet from before any lease could have run out.
	remembered atomic.Pointer[view]
	onApart    atomic.Pointer[func()]

	mu     sync.Mutex
	expiry *time.Timer
	// regained is the first renewal since the node last lost touch.
	regained time.Time
}

// renewed notes that etcd has extended the lease, which was asked of it at a time.
func (c *contact) renewed(asked time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopLocked()
	// A quarter of the lease is left in which to store what is only in memory.
	c.expiry = time.AfterFunc(c.config.Lease*3/4-time.Since(asked), c.lost)
	if c.regained.IsZero() {
		c.regained = asked
	}
	// After an outage every lease may have ended. Who is gone shows only once the others have had time to return.
	allHaveReclaimed := asked.Sub(c.regained) >= min(c.config.Lease/2, maxReclaimTime)
	if allHaveReclaimed && c.remembered.Swap(nil) != nil {
		c.config.Logger.Info("in touch with etcd again")
	}
}

func (c *contact) lost() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.regained = time.Time{}
	if !c.remembered.CompareAndSwap(nil, c.view.clone()) {
		return
	}
	c.config.Logger.Warn("lost touch with etcd; this node keeps its sessions, and loads no others until it is back")
	if notify := c.onApart.Load(); notify != nil {
		go (*notify)()
	}
}

func (c *contact) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopLocked()
}

func (c *contact) stopLocked() {
	if c.expiry != nil {
		c.expiry.Stop()
	}
}

// fleet returns the best that is known of the fleet.
func (c *contact) fleet() *view {
	if remembered := c.remembered.Load(); remembered != nil {
		return remembered
	}
	return c.view
}
