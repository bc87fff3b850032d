package api

import (
	"context"
	"crypto/tls"
	"errors"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

const (
	// listingTimeout keeps a node that hangs from holding up the others' listings.
	listingTimeout = 2 * time.Second
	forwardTimeout = 30 * time.Second
	peerCalls      = 32
)

func (s *Service) LocateSession(
	ctx context.Context, request *pb.LocateSessionRequest,
) (response *pb.LocateSessionResponse, err error) {
	response, fleet := &pb.LocateSessionResponse{}, s.sessions.Placement
	if fleet == nil {
		return response, nil
	}
	response.Outdated = fleet.Apart()
	if response.GetOutdated() && !request.GetAcceptOutdated() {
		return nil, placement.ErrApart
	}
	if name := request.GetSession(); name != "" {
		if err := fault.CheckName("session", name); err != nil {
			return nil, err
		}
		response.Node, err = fleet.Locate(ctx, name)
		if err != nil {
			return nil, err
		}
	}
	response.Nodes = fleet.Nodes()
	return response, nil
}

// confirmRefusal passes on a step's refusal only if the state that it was judged by is current.
func confirmRefusal(run *committer.Session, err error) error {
	if _, refused := errors.AsType[*fault.Error](err); !refused || errors.Is(err, store.ErrUnknown) ||
		fault.Has(err, pb.Reason_REASON_INTERRUPTED, pb.Reason_REASON_OUTCOME_UNKNOWN, pb.Reason_REASON_REVOKED) {
		return err
	}
	if doubt := run.Confirm(); doubt != nil {
		return doubt
	}
	return err
}

// Peers calls the other nodes, always with a client's own token, so that its rights stay the same.
type Peers struct {
	fleet       placement.Placement
	credentials credentials.TransportCredentials

	mu    sync.Mutex
	conns map[string]*grpc.ClientConn
}

// NewPeers calls without TLS if config is nil.
func NewPeers(fleet placement.Placement, config *tls.Config) *Peers {
	p := &Peers{fleet: fleet, credentials: insecure.NewCredentials(), conns: map[string]*grpc.ClientConn{}}
	if config != nil {
		p.credentials = credentials.NewTLS(config)
	}
	return p
}

func (p *Peers) invoke(
	ctx context.Context, node, method string, request, response any, options ...grpc.CallOption,
) (err error) {
	p.mu.Lock()
	conn := p.conns[node]
	if conn == nil {
		if conn, err = grpc.NewClient(node, append(wire.DialOptions(), grpc.WithTransportCredentials(p.credentials),
			grpc.WithDisableServiceConfig(), grpc.WithIdleTimeout(time.Minute))...); err == nil {
			p.conns[node] = conn
		}
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}
	conn.ResetConnectBackoff() // The node is registered, so it is likely to be back.
	return conn.Invoke(ctx, method, request, response, options...)
}

// Close closes the connections.
func (p *Peers) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		_ = conn.Close() // It fails only if it is closed.
	}
}

// Forward is an interceptor that makes a call at the node that owns its session.
func (p *Peers) Forward(
	ctx context.Context, method string, request, response any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker,
	options ...grpc.CallOption,
) error {
	named, isNamed := request.(interface{ GetSession() string })
	if p.fleet == nil || !isNamed {
		return invoke(ctx, method, request, response, conn, options...)
	}
	callAt := func(node string) error {
		if node == "" || node == p.fleet.Address() {
			return invoke(ctx, method, request, response, conn, options...)
		}
		ctx, cancel := context.WithTimeout(ctx, forwardTimeout)
		defer cancel()
		return p.invoke(ctx, node, method, request, response, options...)
	}
	err := callAt(p.fleet.Owner(named.GetSession()))
	if node := wire.OwnerIn(err); node != "" {
		return callAt(node)
	}
	return err
}

// completeListing asks for the sessions that only their owners can describe. If one does not answer, its
// session keeps just a name and a node.
func (p *Peers) completeListing(ctx context.Context, sessions []*pb.Session) {
	ctx = metadata.NewOutgoingContext(ctx, metadata.MD{
		"authorization": metadata.ValueFromIncomingContext(ctx, "authorization"),
	})
	ctx, cancel := context.WithTimeout(ctx, listingTimeout)
	defer cancel()
	var calls errgroup.Group
	calls.SetLimit(peerCalls)
	for i, listed := range sessions {
		if listed.GetId() != "" || listed.GetNode() == "" || listed.GetDamage() != "" {
			continue
		}
		calls.Go(func() error {
			response := &pb.GetSessionResponse{}
			if p.invoke(ctx, listed.GetNode(), pb.OptimizerService_GetSession_FullMethodName,
				&pb.GetSessionRequest{Session: listed.GetName()}, response,
				grpc.MaxCallRecvMsgSize(math.MaxInt32)) == nil {
				found := response.GetSession()
				found.Groups, found.Tensors, found.Kept, found.Checkpoints, found.Round = nil, nil, nil, nil, nil
				found.TimelineCause, found.StoredBytes, sessions[i] = "", 0, found
			}
			return nil
		})
	}
	_ = calls.Wait() // None fails.
}
