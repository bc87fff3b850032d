package edge

import (
	"context"
	"fmt"

	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/limit"
)

// clientOf names whom a call counts against: its token, or without one its machine.
func clientOf(ctx context.Context) string {
	if key := access.KeyOf(ctx); key != nil {
		return fmt.Sprintf("token %q", key.Name)
	}
	if refusalOf(ctx) != nil {
		return strangers
	}
	client, _ := peer.FromContext(ctx)
	return "the client at " + limit.Host(client.Addr)
}

func (e *Edge) limitUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	if info.FullMethod == healthpb.Health_Check_FullMethodName { // A busy server is not a dead one.
		return handler(ctx, request)
	}
	end, err := e.calls.Begin(clientOf(ctx))
	if err != nil {
		return nil, err
	}
	defer end()
	return handler(ctx, request)
}

func (e *Edge) limitStream(
	service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	end, err := e.calls.Begin(clientOf(stream.Context()))
	if err != nil {
		return err
	}
	defer end()
	return handler(service, stream)
}
