package api

import (
	"cmp"
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/stepio"
)

const maxPageSize = 1000

// with runs use on the session that a request names.
func with[T any](
	ctx context.Context, s *Service, request interface{ GetSession() string }, use func(*registry.Entry) (T, error),
) (T, error) {
	entry, err := s.sessions.Acquire(ctx, request.GetSession())
	if err != nil {
		var nothing T
		return nothing, err
	}
	defer entry.Release()
	return use(entry)
}

func describe(ctx context.Context, entry *registry.Entry) (*pb.Session, error) {
	described, err := entry.Describe(ctx)
	if err == nil && described.GetDamage() == "" {
		described.Round, err = entry.Rounds.Status(ctx)
	}
	return described, err
}

// describeChanged describes a session after a mutation that may have ended or closed its round.
func describeChanged(ctx context.Context, entry *registry.Entry, err error) (*pb.Session, error) {
	if err != nil {
		return nil, err
	}
	entry.Rounds.Refresh()
	return describe(ctx, entry)
}

func (s *Service) GetSession(ctx context.Context, request *pb.GetSessionRequest) (*pb.GetSessionResponse, error) {
	described, err := with(ctx, s, request, func(entry *registry.Entry) (*pb.Session, error) {
		return describe(ctx, entry)
	})
	return &pb.GetSessionResponse{Session: described}, err
}

func (s *Service) ListSessions(ctx context.Context, request *pb.ListSessionsRequest) (*pb.ListSessionsResponse, error) {
	size := min(cmp.Or(request.GetPageSize(), maxPageSize), maxPageSize)
	sessions, next, err := s.sessions.List(ctx, request.GetPrefix(), request.GetPageToken(), int(size))
	s.peers.completeListing(ctx, sessions)
	return &pb.ListSessionsResponse{Sessions: sessions, NextPageToken: next}, err
}

func (s *Service) UpdateSession(
	ctx context.Context, request *pb.UpdateSessionRequest,
) (*pb.UpdateSessionResponse, error) {
	described, err := with(ctx, s, request, func(entry *registry.Entry) (*pb.Session, error) {
		return describeChanged(ctx, entry, entry.Run.Update(ctx, stepio.RequestOf(request), request))
	})
	return &pb.UpdateSessionResponse{Session: described}, err
}

func (s *Service) DeleteSession(
	ctx context.Context, request *pb.DeleteSessionRequest,
) (*pb.DeleteSessionResponse, error) {
	return &pb.DeleteSessionResponse{}, s.sessions.Delete(ctx, request.GetSession(), request.GetSessionId())
}
