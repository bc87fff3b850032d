package cluster

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/zeebo/xxh3"
	etcd "go.etcd.io/etcd/client/v3"

	"github.com/optstate/optstate/server/placement"
)

// stripe is the sessions that this node holds, of those with one hash. Its lock covers the requests to etcd
// about them, so that a release cannot overtake the next hold.
type stripe struct {
	sync.Mutex
	holds map[string]*holding
}

type holding struct {
	claim
	holders int
}

func (t *term) stripeOf(session string) *stripe {
	return &t.stripes[xxh3.HashString(session)%uint64(len(t.stripes))]
}

// give makes a node a session's owner if a condition holds, and returns the claim that stands, if any.
func (t *term) give(ctx context.Context, session string, to member, condition etcd.Cmp) (standing claim, given bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer context.AfterFunc(t.ctx, cancel)()
	key := t.ownerKey(session)
	answer, err := t.etcd.Txn(ctx).If(condition).Then(etcd.OpPut(key, to.address, etcd.WithLease(to.lease))).Else(etcd.OpGet(key)).Commit()
	if err != nil { // Only its text, lest etcd's timeout pass for that of the client's call.
		return claim{}, false, fmt.Errorf("%w: etcd: %s", placement.ErrApart, err.Error())
	}
	if answer.Succeeded {
		standing = claim{to, answer.Header.Revision, time.Now()}
	} else if keys := answer.Responses[0].GetResponseRange().GetKvs(); len(keys) > 0 {
		standing = claimOf(keys[0])
	} else {
		return claim{}, false, nil
	}
	t.view.foresee(session, standing)
	return standing, answer.Succeeded, nil
}

// unchanged is the condition that a session's key is as in a claim, or absent if that is the zero one.
func (t *term) unchanged(session string, c claim) etcd.Cmp {
	return etcd.Compare(etcd.ModRevision(t.ownerKey(session)), "=", c.revision)
}

func (t *term) locate(ctx context.Context, session string) (string, error) {
	if known, ok := t.view.owner(session); ok {
		return known.address, nil
	}
	chosen, done, ok := t.view.choose()
	if !ok {
		return "", fmt.Errorf("%w: every node is stopping", placement.ErrApart)
	}
	defer done()
	standing, _, err := t.give(ctx, session, chosen, t.unchanged(session, claim{}))
	return standing.address, err
}

func (t *term) hold(ctx context.Context, session string) (context.Context, func(), error) {
	s := t.stripeOf(session)
	s.Lock()
	defer s.Unlock()
	h := s.holds[session]
	if h == nil {
		taken, err := t.take(ctx, session)
		if err != nil {
			return nil, nil, err
		}
		if h = (&holding{claim: taken}); s.holds == nil {
			s.holds = map[string]*holding{}
		}
		s.holds[session] = h
	}
	h.holders++
	return t.ctx, sync.OnceFunc(func() {
		s.Lock()
		defer s.Unlock()
		if h.holders--; h.holders == 0 {
			delete(s.holds, session)
			t.free(session, h.claim)
		}
	}), nil
}

// take claims a session. It writes even a claim that the node has been given, which disarms any removal of that
// claim that is still on its way.
func (t *term) take(ctx context.Context, session string) (claim, error) {
	if t.draining.Load() {
		return claim{}, fmt.Errorf("%w: it is stopping", placement.ErrApart)
	}
	known, _ := t.view.owner(session)
	if known.lease != t.lease {
		known = claim{}
	}
	for {
		standing, given, err := t.give(ctx, session, member{address: t.config.Address, lease: t.lease}, t.unchanged(session, known))
		switch {
		case err != nil || given:
			return standing, err
		case standing.revision != 0 && standing.lease != t.lease:
			return claim{}, &placement.ElsewhereError{Session: session, Node: standing.address}
		}
		known = standing
	}
}

// free needs the session's stripe.
func (t *term) free(session string, c claim) {
	ctx, cancel := context.WithTimeout(t.ctx, requestTimeout)
	defer cancel()
	_, _ = t.etcd.Txn(ctx).If(t.unchanged(session, c)).Then(etcd.OpDelete(t.ownerKey(session))).Commit() // If this fails, tidy tries again.
}

// tidy frees the sessions that this node was given and that no client then came for.
func (t *term) tidy() error {
	return t.every(t.config.Lease, func() error {
		for session, c := range t.view.claimsBefore(t.lease, time.Now().Add(-t.config.Lease)) {
			s := t.stripeOf(session)
			s.Lock()
			if s.holds[session] == nil {
				t.free(session, c)
			}
			s.Unlock()
		}
		return nil
	})
}

func (t *term) holding() bool {
	for i := range t.stripes {
		s := &t.stripes[i]
		s.Lock()
		held := len(s.holds) > 0
		s.Unlock()
		if held {
			return true
		}
	}
	return false
}
