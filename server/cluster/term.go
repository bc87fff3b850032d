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

// term is a node's time under one lease.
type term struct {
	*Node
	// ctx ends when the node may no longer count on the lease.
	ctx    context.Context
	cancel context.CancelCauseFunc
	lease  etcd.LeaseID
	// began is before etcd granted the lease.
	began   time.Time
	view    *view
	stripes [64]stripe
}

func (n *Node) beginTerm(living context.Context) (*term, error) {
	ctx, cancel := context.WithTimeout(living, requestTimeout)
	defer cancel()
	t := &term{Node: n, began: time.Now()}
	lease, err := n.etcd.Grant(ctx, int64(n.config.Lease/time.Second))
	if err != nil {
		return nil, err
	}
	t.lease = lease.ID
	key, state := n.nodeKey(n.config.Address), serving
	if n.draining.Load() {
		state = draining
	}
	registered, err := n.etcd.Txn(ctx).If(etcd.Compare(etcd.CreateRevision(key), "=", 0)).
		Then(etcd.OpPut(key, state, etcd.WithLease(t.lease)), etcd.OpGet(n.prefix, etcd.WithPrefix())).Commit()
	if err != nil {
		t.revoke()
		return nil, err
	} else if !registered.Succeeded {
		t.revoke()
		return nil, fmt.Errorf("another node has the address %s; give each its own", n.config.Address)
	}
	t.view = newView(n.prefix, registered.Header.Revision, registered.Responses[1].GetResponseRange().GetKvs())
	t.ctx, t.cancel = context.WithCancelCause(living)
	return t, nil
}

// run returns why the term is over.
func (t *term) run() error {
	var duties sync.WaitGroup
	for _, duty := range []func() error{t.renew, t.watch, t.tidy} {
		duties.Go(func() { t.cancel(duty()) })
	}
	duties.Wait()
	return context.Cause(t.ctx)
}

// renew gives up while a quarter of the lease is left, in which to save what is only in memory.
func (t *term) renew() error {
	patience := t.config.Lease * 3 / 4
	expiry := time.AfterFunc(patience-time.Since(t.began), func() { t.cancel(fmt.Errorf("the lease was not renewed for %v", patience)) })
	defer expiry.Stop()
	return t.every(t.config.Lease/10, func() error {
		asked := time.Now()
		ctx, cancel := context.WithTimeout(t.ctx, patience/3) // The next try may reach another member.
		defer cancel()
		if _, err := t.etcd.KeepAliveOnce(ctx, t.lease); errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		} else if err == nil {
			expiry.Reset(patience - time.Since(asked))
		}
		return nil
	})
}

func (t *term) every(interval time.Duration, do func() error) error {
	for {
		select {
		case <-t.ctx.Done():
			return nil
		case <-time.After(interval):
		}
		if err := do(); err != nil {
			return err
		}
	}
}

// watch keeps the view current. A member that has lost its leader ends the watch, and another may take it up.
func (t *term) watch() error {
	for t.ctx.Err() == nil {
		var err error
		for changes := range t.etcd.Watch(etcd.WithRequireLeader(t.ctx), t.prefix, etcd.WithPrefix(), etcd.WithRev(t.view.next())) {
			err = cmp.Or(err, changes.Err())
			t.view.apply(changes.Events)
		}
		if errors.Is(err, rpctypes.ErrCompacted) {
			return err
		}
		time.Sleep(rejoinPause / 10)
	}
	return nil
}

// end frees the sessions once their holders have let go, or the lease would have ended anyway.
func (t *term) end() {
	for deadline := time.Now().Add(t.config.Lease); t.holding() && time.Now().Before(deadline); {
		time.Sleep(rejoinPause / 10)
	}
	t.revoke()
}

func (t *term) revoke() {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	_, _ = t.etcd.Revoke(ctx, t.lease) // It ends by itself too.
}
