// Package cluster places sessions on the nodes of a fleet, through etcd.
//
//	/optstate/FLEET/nodes/ADDRESS    "serving" or "draining"
//	/optstate/FLEET/owners/SESSION   the owner's address
//
// Each key lives under the lease of the node that it names, so a dead node's sessions are free when its lease
// ends, or as soon as another node finds that its process has died. A node that cannot renew its lease is apart: it
// keeps serving its sessions, since the store decides who may commit, but takes no others. Once etcd answers, it
// claims them again, and lets go of those that another node has taken.
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/optstate/optstate/server/placement"
)

const (
	// DefaultLease is how long a silent node keeps its sessions.
	DefaultLease = 5 * time.Second
	// leastLease is the least that etcd grants with its default settings.
	leastLease = 2 * time.Second

	requestTimeout = 2 * time.Second
	rejoinPause    = 250 * time.Millisecond
)

// Config says which fleet to join, and as whom.
type Config struct {
	// Endpoints are etcd's members, as HOST:PORT or URLs.
	Endpoints []string
	// TLS, Username and Password are for etcd, and optional.
	TLS                *tls.Config
	Username, Password string
	// Fleet is the same for all nodes that share a store, such as its location.
	Fleet string
	// Address is where clients and other nodes reach this one.
	Address string
	// Bound says that this process listens on Address itself, which proves an earlier node there dead.
	Bound bool
	// Lease is whole seconds, and DefaultLease if zero.
	Lease time.Duration
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

// Node is a placement.Placement.
type Node struct {
	config  Config
	etcd    *etcd.Client
	prefix  string
	view    *view
	contact contact
	probes  probes
	term    atomic.Pointer[term]
	stripes [64]stripe
	// held counts the sessions in the stripes.
	held     atomic.Int64
	draining atomic.Bool
	stop     context.CancelFunc
	stopped  chan struct{}
}

var _ placement.Placement = (*Node)(nil)

// Join registers a node. Unless it is Bound, one that has just died and come back waits for its old lease to end.
func Join(ctx context.Context, config Config) (*Node, error) {
	config.Lease, config.Logger = cmp.Or(config.Lease, DefaultLease), cmp.Or(config.Logger, slog.Default())
	if config.Lease < leastLease || config.Lease%time.Second != 0 {
		return nil, fmt.Errorf("the lease is %v, but must be whole seconds and at least %v", config.Lease, leastLease)
	}
	client, err := etcd.New(etcd.Config{
		Endpoints: config.Endpoints, TLS: config.TLS, Username: config.Username, Password: config.Password,
		DialTimeout: config.Lease, DialKeepAliveTime: 10 * time.Second,
		DialKeepAliveTimeout: requestTimeout, Logger: zap.NewNop(),
		// gRPC's own backoff grows to two minutes, long after etcd is back.
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay: 100 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: time.Second,
			},
			MinConnectTimeout: requestTimeout,
		})},
	})
	if err != nil {
		return nil, config.joinError(err)
	}
	n := newNode(config, client)
	var living context.Context
	living, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	trying, cancel := context.WithTimeout(ctx, config.Lease+requestTimeout)
	defer cancel()
	if config.Bound {
		n.evict(member{address: config.Address})
	}
	first, err := n.register(living, trying)
	if err != nil {
		n.stop()
		return nil, errors.Join(config.joinError(err), client.Close())
	}
	go n.run(living, first)
	return n, nil
}

func newNode(config Config, client *etcd.Client) *Node {
	prefix := "/optstate/" + url.QueryEscape(config.Fleet) + "/"
	n := &Node{config: config, etcd: client, prefix: prefix, view: newView(prefix), stopped: make(chan struct{})}
	n.contact.config, n.contact.view = config, n.view
	for i := range n.stripes {
		n.stripes[i].holds = map[string]*holding{}
	}
	return n
}

func (c Config) joinError(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("it does not answer")
	}
	return fmt.Errorf("cannot join the fleet through etcd at %s: %w", strings.Join(c.Endpoints, ","), err)
}

// register begins a term that lasts no longer than living. It gives up when trying ends.
func (n *Node) register(living, trying context.Context) (*term, error) {
	for {
		t, err := n.beginTerm(living)
		if err == nil {
			n.term.Store(t)
			return t, nil
		}
		select {
		case <-trying.Done():
			return nil, err
		case <-time.After(rejoinPause):
		}
	}
}

func (n *Node) run(living context.Context, t *term) {
	defer close(n.stopped)
	defer n.contact.stop()
	for t != nil {
		cause := t.run()
		if living.Err() != nil {
			t.revoke()
			return
		}
		n.contact.lost()
		n.config.Logger.Warn("this node's lease has ended, so it joins the fleet again", "cause", cause)
		t, _ = n.register(living, living) // It fails only once the node is closed.
	}
}

// Address implements placement.Placement.
func (n *Node) Address() string { return n.config.Address }

// Apart implements placement.Placement.
func (n *Node) Apart() bool { return n.contact.remembered.Load() != nil }

// OnApart implements placement.Placement.
func (n *Node) OnApart(notify func()) { n.contact.onApart.Store(&notify) }

// Ready implements placement.Placement.
func (n *Node) Ready() error {
	if n.Apart() && n.held.Load() == 0 {
		return errApart
	}
	return nil
}

// Nodes implements placement.Placement.
func (n *Node) Nodes() []string { return n.contact.fleet().addresses() }

// Owner implements placement.Placement.
func (n *Node) Owner(session string) string {
	owner, _ := n.contact.fleet().owner(session)
	return owner.address
}

// Drain implements placement.Placement.
func (n *Node) Drain() {
	n.draining.Store(true)
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	lease := etcd.WithLease(n.term.Load().self.lease)
	_, _ = n.etcd.Put(ctx, n.nodeKey(n.config.Address), draining, lease) // Hold refuses either way.
}

// Close implements placement.Placement.
func (n *Node) Close() error {
	n.stop()
	<-n.stopped
	return n.etcd.Close()
}

func (n *Node) nodeKey(address string) string  { return n.prefix + nodesDir + address }
func (n *Node) ownerKey(session string) string { return n.prefix + ownersDir + session }
