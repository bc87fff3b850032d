package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/zeebo/xxh3"
	etcd "go.etcd.io/etcd/client/v3"

	"github.com/optstate/optstate/server/placement"
)

var errApart = fmt.Errorf("%w: it has lost touch with etcd", placement.ErrApart)

// stripe is the sessions that this node holds, of those with one hash. Its lock covers the requests to etcd
// about them, so that a release cannot overtake the next hold.
type stripe struct {
	sync.Mutex
	holds map[string]*holding
}

// holding outlasts the lease that it was claimed under, and ends only when another node has the session.
type holding struct {
	claim
	holders int
	ctx     context.Context
	end     context.CancelFunc
}

func (n *Node) stripeOf(session string) *stripe {
	return &n.stripes[xxh3.HashString(session)%uint64(len(n.stripes))]
}

// give makes a node a session's owner if its key is still as expected, and returns the claim that stands, if any.
func (t *term) give(ctx context.Context, session string, to member, expected claim) (claim, bool, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	key := t.ownerKey(session)
	answer, err := t.etcd.Txn(ctx).If(t.unchanged(session, expected)).
		Then(etcd.OpPut(key, to.address, etcd.WithLease(to.lease))).Else(etcd.OpGet(key)).Commit()
	if err != nil { // Only its text, lest etcd's timeout pass for that of the client's call.
		return claim{}, false, fmt.Errorf("%w: etcd: %s", placement.ErrApart, err.Error())
	}
	standing := claim{to, answer.Header.Revision, time.Now()}
	if !answer.Succeeded {
		keys := answer.Responses[0].GetResponseRange().GetKvs()
		if len(keys) == 0 {
			return claim{}, false, nil
		}
		standing = claimOf(keys[0])
	}
	t.view.foresee(session, standing)
	return standing, answer.Succeeded, nil
}

// unchanged is the condition that a session's key is as in a claim, or absent if that is the zero one.
func (n *Node) unchanged(session string, c claim) etcd.Cmp {
	return etcd.Compare(etcd.ModRevision(n.ownerKey(session)), "=", c.revision)
}

// Locate implements placement.Placement.
func (n *Node) Locate(ctx context.Context, session string) (string, error) {
	known, owned := n.contact.fleet().owner(session)
	if n.Apart() {
		if n.holds(session) {
			return n.config.Address, nil
		}
		if !owned || known.address == n.config.Address {
			return "", errApart
		}
		return known.address, nil
	}
	if owned && !n.evictIfDead(known.member) {
		return known.address, nil
	}
	chosen, done, ok := n.view.choose()
	if !ok {
		return "", fmt.Errorf("%w: every node is stopping", placement.ErrApart)
	}
	defer done()
	standing, _, err := n.term.Load().give(ctx, session, chosen, claim{})
	return standing.address, err
}

func (n *Node) holds(session string) bool {
	s := n.stripeOf(session)
	s.Lock()
	defer s.Unlock()
	return s.holds[session] != nil && s.holds[session].ctx.Err() == nil
}

// Hold implements placement.Placement.
func (n *Node) Hold(ctx context.Context, session string) (context.Context, func(), error) {
	s := n.stripeOf(session)
	s.Lock()
	defer s.Unlock()
	h := s.holds[session]
	if h == nil || h.ctx.Err() != nil {
		taken, err := n.takeAnew(ctx, session)
		if err != nil {
			return nil, nil, err
		}
		h = &holding{claim: taken}
		h.ctx, h.end = context.WithCancel(context.Background())
		s.holds[session] = h
		n.held.Add(1)
	}
	h.holders++
	return h.ctx, sync.OnceFunc(func() { n.release(session, h) }), nil
}

func (n *Node) release(session string, h *holding) {
	s := n.stripeOf(session)
	s.Lock()
	defer s.Unlock()
	h.holders--
	if h.holders > 0 {
		return
	}
	h.end()
	n.held.Add(-1)
	if s.holds[session] == h {
		delete(s.holds, session)
		n.free(session, h.claim)
	}
}

// takeAnew claims a session that this node does not hold.
func (n *Node) takeAnew(ctx context.Context, session string) (claim, error) {
	if n.draining.Load() {
		return claim{}, fmt.Errorf("%w: it is stopping", placement.ErrApart)
	}
	if !n.Apart() {
		return n.term.Load().take(ctx, session)
	}
	if owner := n.Owner(session); owner != "" && owner != n.config.Address {
		return claim{}, &placement.ElsewhereError{Session: session, Node: owner}
	}
	return claim{}, errApart
}

// take claims a session. It writes even a claim that the node has been given, which disarms any removal of that
// claim that is still on its way.
func (t *term) take(ctx context.Context, session string) (claim, error) {
	known, _ := t.view.owner(session)
	if known.lease != t.self.lease {
		known = claim{}
	}
	for {
		standing, given, err := t.give(ctx, session, t.self, known)
		if err != nil || given {
			return standing, err
		}
		if standing.revision != 0 && standing.lease != t.self.lease && !t.evictIfDead(standing.member) {
			return claim{}, &placement.ElsewhereError{Session: session, Node: standing.address}
		}
		known = standing
	}
}

// free needs the session's stripe. What it leaves undone, tidy does.
func (n *Node) free(session string, c claim) {
	if n.Apart() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	_, _ = n.etcd.Txn(ctx).If(n.unchanged(session, c)).Then(etcd.OpDelete(n.ownerKey(session))).Commit()
}

// reclaim claims again the sessions that the node has kept from an earlier lease, and ends the holds on those that
// another node has taken meanwhile.
func (t *term) reclaim() error {
	var stripes sync.WaitGroup
	for i := range t.stripes {
		stripes.Go(func() {
			for t.ctx.Err() == nil && !t.reclaimStripe(&t.stripes[i]) {
				time.Sleep(rejoinPause)
			}
		})
	}
	stripes.Wait()
	<-t.ctx.Done()
	return nil
}

// reclaimStripe reports whether etcd answered for every session.
func (t *term) reclaimStripe(s *stripe) bool {
	s.Lock()
	defer s.Unlock()
	for session, h := range s.holds {
		if h.lease == t.self.lease || h.ctx.Err() != nil {
			continue
		}
		taken, err := t.take(t.ctx, session)
		if _, elsewhere := errors.AsType[*placement.ElsewhereError](err); elsewhere {
			h.end()
		} else if err != nil {
			return false
		} else {
			h.claim = taken
		}
	}
	return true
}

// tidy frees the sessions that this node was given and that no client then came for.
func (t *term) tidy() error {
	return t.every(t.config.Lease, func() error {
		for session, c := range t.view.claimsBefore(t.self.lease, time.Now().Add(-t.config.Lease)) {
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
