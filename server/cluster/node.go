// Package cluster places sessions on the nodes of a fleet, through etcd.
//
//	/optstate/FLEET/nodes/ADDRESS    "serving" or "draining"
//	/optstate/FLEET/owners/SESSION   the owner's address
//
// Each key lives under the lease of the node that it names, so a dead node's sessions are free when its lease
// ends. A node that cannot renew its lease lets go of its sessions shortly before that, and joins again.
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
	// DefaultLease is how long a dead node keeps its sessions.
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
	// Lease is whole seconds, and DefaultLease if zero.
	Lease time.Duration
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

// Node is a placement.Placement.
type Node struct {
	config   Config
	etcd     *etcd.Client
	prefix   string
	term     atomic.Pointer[term]
	draining atomic.Bool
	stop     context.CancelFunc
	stopped  chan struct{}
}

var _ placement.Placement = (*Node)(nil)

// Join registers a node. If it has just died and come back, that waits for its old lease to end.
func Join(ctx context.Context, config Config) (*Node, error) {
	config.Lease, config.Logger = cmp.Or(config.Lease, DefaultLease), cmp.Or(config.Logger, slog.Default())
	if config.Lease < leastLease || config.Lease%time.Second != 0 {
		return nil, fmt.Errorf("the lease is %v, but must be whole seconds and at least %v", config.Lease, leastLease)
	}
	client, err := etcd.New(etcd.Config{
		Endpoints: config.Endpoints, TLS: config.TLS, Username: config.Username, Password: config.Password,
		DialTimeout: config.Lease, DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: requestTimeout, Logger: zap.NewNop(),
		// gRPC's own backoff grows to two minutes, long after etcd is back.
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.5, Jitter: 0.2, MaxDelay: time.Second}, MinConnectTimeout: requestTimeout,
		})},
	})
	if err != nil {
		return nil, config.joinError(err)
	}
	n := &Node{config: config, etcd: client, prefix: "/optstate/" + url.QueryEscape(config.Fleet) + "/", stopped: make(chan struct{})}
	var living context.Context
	living, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	patience, cancel := context.WithTimeout(ctx, config.Lease+requestTimeout)
	defer cancel()
	first, err := n.register(living, patience)
	if err != nil {
		n.stop()
		return nil, errors.Join(config.joinError(err), client.Close())
	}
	go n.run(living, first)
	return n, nil
}

func (c Config) joinError(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("it does not answer")
	}
	return fmt.Errorf("cannot join the fleet through etcd at %s: %w", strings.Join(c.Endpoints, ","), err)
}

// register begins a term that lasts no longer than living. It tries until patience ends.
func (n *Node) register(living, patience context.Context) (*term, error) {
	for {
		t, err := n.beginTerm(living)
		if err == nil {
			n.term.Store(t)
			return t, nil
		}
		select {
		case <-patience.Done():
			return nil, err
		case <-time.After(rejoinPause):
		}
	}
}

func (n *Node) run(living context.Context, t *term) {
	defer close(n.stopped)
	for err := error(nil); err == nil; {
		if cause := t.run(); living.Err() == nil {
			n.config.Logger.Warn("lost touch with etcd, so this node lets go of its sessions", "cause", cause)
		}
		if t.end(); living.Err() != nil {
			return
		}
		if t, err = n.register(living, living); err == nil {
			n.config.Logger.Info("joined the fleet again")
		}
	}
}

// current returns the term, unless it is over.
func (n *Node) current() (*term, error) {
	if t := n.term.Load(); t.ctx.Err() == nil {
		return t, nil
	}
	return nil, fmt.Errorf("%w: it has lost touch with etcd", placement.ErrApart)
}

// Address implements placement.Placement.
func (n *Node) Address() string { return n.config.Address }

// Nodes implements placement.Placement.
func (n *Node) Nodes() ([]string, error) {
	t, err := n.current()
	if err != nil {
		return nil, err
	}
	return t.view.addresses(), nil
}

// Owner implements placement.Placement.
func (n *Node) Owner(session string) string {
	t, err := n.current()
	if err != nil {
		return ""
	}
	owner, _ := t.view.owner(session)
	return owner.address
}

// Locate implements placement.Placement.
func (n *Node) Locate(ctx context.Context, session string) (string, error) {
	t, err := n.current()
	if err != nil {
		return "", err
	}
	return t.locate(ctx, session)
}

// Hold implements placement.Placement.
func (n *Node) Hold(ctx context.Context, session string) (context.Context, func(), error) {
	t, err := n.current()
	if err != nil {
		return nil, nil, err
	}
	return t.hold(ctx, session)
}

// Drain implements placement.Placement.
func (n *Node) Drain() {
	n.draining.Store(true)
	if t, err := n.current(); err == nil {
		ctx, cancel := context.WithTimeout(t.ctx, requestTimeout)
		defer cancel()
		_, _ = n.etcd.Put(ctx, n.nodeKey(n.config.Address), draining, etcd.WithLease(t.lease)) // Hold refuses either way.
	}
}

// Close implements placement.Placement.
func (n *Node) Close() error {
	n.stop()
	<-n.stopped
	return n.etcd.Close()
}

func (n *Node) nodeKey(address string) string  { return n.prefix + nodesDir + address }
func (n *Node) ownerKey(session string) string { return n.prefix + ownersDir + session }
