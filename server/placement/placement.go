// Package placement is what the server needs to be one node of a fleet: agreement on which node serves which
// session. Nothing that is stored depends on it. If two nodes both believe that they own a session, the store
// lets one of them commit.
package placement

import (
	"context"
	"errors"
	"fmt"
)

// ErrApart means that the node is not taking part in the fleet: it is cut off from it, or is stopping.
var ErrApart = errors.New("this node is not in the fleet at the moment")

// ElsewhereError says that another node owns a session.
type ElsewhereError struct{ Session, Node string }

func (e *ElsewhereError) Error() string {
	return fmt.Sprintf("session %q is served by the node at %s; send the request there", e.Session, e.Node)
}

// Placement is one node's part in a fleet. Nodes go by the addresses at which clients reach them.
type Placement interface {
	// Address returns this node's.
	Address() string
	// Apart reports whether the node has lost touch with the fleet. It then keeps its sessions and takes no others,
	// what it says of the fleet may be outdated, and another node may take a session from it at any moment.
	Apart() bool
	// OnApart sets what is called each time that the node comes to be apart.
	OnApart(notify func())
	// Ready fails if the node is apart and has no session to serve.
	Ready() error
	// Nodes lists the living nodes.
	Nodes() []string
	// Owner returns the node that a session was last known to have, if any.
	Owner(session string) string
	// Locate returns a session's owner. If it has none, the node with the fewest is given it for a while.
	Locate(ctx context.Context, session string) (string, error)
	// Hold makes or keeps this node a session's owner until release, or fails with an *ElsewhereError. The
	// holder must release once held is done, which means that another node has the session.
	Hold(ctx context.Context, session string) (held context.Context, release func(), err error)
	// Drain makes the node take no more sessions.
	Drain()
	// Close leaves the fleet.
	Close() error
}
