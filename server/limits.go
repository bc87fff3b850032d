package server

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/limit"
)

// clientOf names whom a call counts against: its token, or without one its machine.
func clientOf(ctx context.Context) string {
	if key := keyOf(ctx); key != nil {
		return fmt.Sprintf("token %q", key.Name)
	}
	client, _ := peer.FromContext(ctx)
	return "the client at " + limit.Host(client.Addr)
}

func (s *Server) limitUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if info.FullMethod == healthpb.Health_Check_FullMethodName { // A busy server is not a dead one.
		return handler(ctx, request)
	}
	end, err := s.calls.Begin(clientOf(ctx))
	if err != nil {
		return nil, err
	}
	defer end()
	return handler(ctx, request)
}

func (s *Server) limitStream(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	end, err := s.calls.Begin(clientOf(stream.Context()))
	if err != nil {
		return err
	}
	defer end()
	return handler(service, stream)
}

// earned is the time that a message would take at the slowest rate allowed. Only values count, of which a
// request has a bounded number, so that padding buys nothing.
func earned(target any, bytesPerSecond int64) time.Duration {
	var chunks []*pb.Chunk
	bytes := 0
	switch m := wire.MessageOf(target).(type) {
	case interface{ GetChunks() []*pb.Chunk }:
		chunks = m.GetChunks()
	case interface{ GetState() *pb.State }:
		chunks = m.GetState().GetChunks()
		for _, extra := range m.GetState().GetWorkerExtra() {
			bytes += len(extra)
		}
	case interface{ GetData() []byte }:
		bytes = len(m.GetData())
	}
	for _, chunk := range chunks {
		bytes += len(chunk.GetData()) + 8*len(chunk.GetValues()) + int(min(chunk.GetShared().GetLength(), wire.MaxChunkBytes))
	}
	return time.Duration(bytes) * time.Second / time.Duration(bytesPerSecond)
}
