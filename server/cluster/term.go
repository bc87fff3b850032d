package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
)

// maxRenewInterval bounds how long a node takes to notice that etcd is back, or that its lease was revoked.
const maxRenewInterval = 500 * time.Millisecond

// term is a node's time under one lease. It lasts until etcd says that the lease has ended.
type term struct {
	*Node
	ctx    context.Context
	cancel context.CancelCauseFunc
	self   member
}

func (n *Node) beginTerm(living context.Context) (*term, error) {
	ctx, cancel := context.WithTimeout(living, requestTimeout)
	defer cancel()
	asked := time.Now()
	lease, err := n.etcd.Grant(ctx, int64(n.config.Lease/time.Second))
	if err != nil {
		return nil, err
	}
	t := &term{Node: n, self: member{address: n.config.Address, lease: lease.ID}}
	key, state := n.nodeKey(n.config.Address), serving
	if n.draining.Load() {
		state = draining
	}
	registered, err := n.etcd.Txn(ctx).If(etcd.Compare(etcd.CreateRevision(key), "=", 0)).
		Then(etcd.OpPut(key, state, etcd.WithLease(lease.ID)), etcd.OpGet(n.prefix, etcd.WithPrefix())).Commit()
	if err == nil && !registered.Succeeded {
		err = fmt.Errorf("another node has the address %s; give each its own", n.config.Address)
	}
	if err != nil {
		t.revoke()
		return nil, err
	}
	n.view.reset(registered.Header.Revision, registered.Responses[1].GetResponseRange().GetKvs())
	n.contact.renewed(asked)
	t.ctx, t.cancel = context.WithCancelCause(living)
	return t, nil
}

// run returns why the term is over.
func (t *term) run() error {
	var duties sync.WaitGroup
	for _, duty := range []func() error{t.renew, t.watch, t.reclaim, t.tidy} {
		duties.Go(func() { t.cancel(duty()) })
	}
	duties.Wait()
	return context.Cause(t.ctx)
}

// renew goes on through any silence, since an etcd that restarts keeps the leases that it had.
func (t *term) renew() error {
	return t.every(min(t.config.Lease/10, maxRenewInterval), func() error {
		asked := time.Now()
		ctx, cancel := context.WithTimeout(t.ctx, min(t.config.Lease/4, requestTimeout)) // Then try another member.
		defer cancel()
		_, err := t.etcd.KeepAliveOnce(ctx, t.self.lease)
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		}
		if err == nil {
			t.contact.renewed(asked)
		}
		return nil
	})
}

// every does something now and then after each interval, until it fails or the term ends.
func (t *term) every(interval time.Duration, do func() error) error {
	for {
		if err := do(); err != nil {
			return err
		}
		select {
		case <-t.ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
}

// watch keeps the view current. A member that has lost its leader ends the watch, and another may take it up.
func (t *term) watch() error {
	return t.every(rejoinPause/10, func() error {
		var err error
		ctx := etcd.WithRequireLeader(t.ctx)
		for changes := range t.etcd.Watch(ctx, t.prefix, etcd.WithPrefix(), etcd.WithRev(t.view.next())) {
			err = cmp.Or(err, changes.Err())
			t.view.apply(changes.Events)
		}
		if errors.Is(err, rpctypes.ErrCompacted) {
			t.reread()
		}
		return nil
	})
}

// reread replaces a view whose next changes etcd has forgotten. If it fails, the next watch ends the same way.
func (t *term) reread() {
	ctx, cancel := context.WithTimeout(t.ctx, requestTimeout)
	defer cancel()
	keys, err := t.etcd.Get(ctx, t.prefix, etcd.WithPrefix())
	if err == nil {
		t.view.reset(keys.Header.Revision, keys.Kvs)
	}
}

func (t *term) revoke() {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	_, _ = t.etcd.Revoke(ctx, t.self.lease) // It ends by itself too.
}
