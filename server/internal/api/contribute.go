package api

import (
	"context"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/stepio"
	"github.com/optstate/optstate/server/placement"
)

// contribute receives a worker's step, and answers it as its round closes.
func (in *stepCall) contribute(entry *registry.Entry) error {
	out := in.NewRoundReply()
	defer out.Close()
	contribution, err := entry.Rounds.Open(in.ctx, in.header, out.Early())
	if err != nil {
		return err
	}
	defer contribution.Close()

	var commit *pb.Commit
	answered := make(chan struct{})
	answer := func() {
		defer close(answered)
		commit, err = contribution.Answer(in.ctx, out, in.stopping)
	}
	if out.Early() {
		go answer()
	}
	contribution.Receive(in.ctx, in.Stream)
	if !out.Early() {
		answer()
	}
	<-answered

	switch {
	case err != nil:
		return err
	case commit.GetSummary() != nil:
		return out.Commit(commit)
	}
	return in.replyWithCurrent(entry, commit)
}

// replyWithCurrent answers a contribution that had no part in any round.
func (in *stepCall) replyWithCurrent(entry *registry.Entry, commit *pb.Commit) error {
	if err := entry.Run.Confirm(); err != nil {
		return err
	}
	current, err := entry.Run.Read(in.ctx, nil)
	if err != nil {
		return err
	}
	defer current.State.Release()
	commit.Position = current.Position()
	return in.ReplyWithAll(current.State, commit)
}

// Join takes a worker's name.
func (s *Service) Join(ctx context.Context, request *pb.JoinRequest) (*pb.JoinResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.JoinResponse, error) {
		return entry.Rounds.Join(ctx, stepio.RequestOf(request), request)
	})
}

// Leave gives up a worker's name.
func (s *Service) Leave(ctx context.Context, request *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.LeaveResponse, error) {
		err := entry.Rounds.Leave(ctx, stepio.RequestOf(request), request.GetWorker(), request.GetForce())
		return &pb.LeaveResponse{}, err
	})
}

// Heartbeat notes that a worker is alive. It loads no session: nobody waits in one that is not loaded, and its workers
// all count as just heard when it is.
func (s *Service) Heartbeat(ctx context.Context, request *pb.HeartbeatRequest) (*pb.HeartbeatResponse, error) {
	entry := s.sessions.Loaded(request.GetSession())
	if entry == nil {
		return &pb.HeartbeatResponse{}, s.checkNotElsewhere(request.GetSession())
	}
	interval, err := entry.Rounds.Heartbeat(ctx, request.GetWorker(), request.GetWriter())
	return &pb.HeartbeatResponse{Interval: durationpb.New(interval)}, err
}

// checkNotElsewhere sends a client to the node of the fleet that has a session, if another has it.
func (s *Service) checkNotElsewhere(session string) error {
	if err := fault.CheckName("session", session); err != nil || s.sessions.Placement == nil {
		return err
	}
	if owner := s.sessions.Placement.Owner(session); owner != "" && owner != s.sessions.Placement.Address() {
		return &placement.ElsewhereError{Session: session, Node: owner}
	}
	return nil
}

// ListWorkers describes a session's workers.
func (s *Service) ListWorkers(ctx context.Context, request *pb.ListWorkersRequest) (*pb.ListWorkersResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.ListWorkersResponse, error) {
		return entry.Rounds.Workers(ctx)
	})
}
