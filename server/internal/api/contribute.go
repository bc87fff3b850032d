package api

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/round"
	"github.com/optstate/optstate/server/internal/stepio"
)

// contribute receives a worker's step, and answers it when its round has closed.
func (in *stepCall) contribute(entry *registry.Entry) error {
	contribution, err := in.submit(entry.Rounds)
	if errors.Is(err, round.ErrLate) {
		return in.replyLate(entry)
	} else if err != nil {
		return err
	}
	defer contribution.Abandon()
	if err := in.await(entry.Rounds, contribution); err != nil {
		return err
	}
	state, err := contribution.Provisional()
	if err != nil {
		return err
	}
	out := in.NewReply(state)
	defer out.Close()
	if err := in.SendProvisional(out); err != nil { // The values travel while the round is being stored.
		return err
	}
	commit, err := contribution.Commit()
	if err != nil {
		return err
	}
	return in.Answer(out, commit)
}

func (in *stepCall) submit(table *round.Table) (*round.Contribution, error) {
	contribution, err := table.Begin(in.ctx, in.header)
	if err != nil {
		return nil, err
	}
	if err := in.Read(contribution.Add); err != nil {
		contribution.Discard()
		return nil, err
	}
	return contribution, contribution.Submit(in.ctx, in.Request())
}

func (in *stepCall) replyLate(entry *registry.Entry) error {
	if err := in.Skip(); err != nil {
		return err
	}
	if err := entry.Run.Confirm(); err != nil {
		return err
	}
	current, err := entry.Run.Read(in.ctx, nil)
	if err != nil {
		return err
	}
	defer current.State.Release()
	return in.ReplyWithAll(current.State, &pb.Commit{Position: current.Position(), Late: true})
}

// await keeps the worker told whom it waits for. Large rounds are looked at less often, since every worker is
// sent every name.
func (in *stepCall) await(table *round.Table, contribution *round.Contribution) error {
	var told *pb.Round
	for wait := time.Millisecond; ; {
		select {
		case <-contribution.Closed:
			return nil
		case <-in.ctx.Done():
			return context.Cause(in.ctx)
		case <-in.stopping:
			return errRoundCut
		case <-time.After(wait):
		}
		status, err := table.Status(in.ctx)
		if err != nil {
			wait = time.Second // The contribution is about to be answered with the same error.
			continue
		}
		wait = 50*time.Millisecond + time.Duration(len(status.GetContributed())+len(status.GetMissing()))*2*time.Millisecond
		if proto.Equal(status, told) || !slices.Contains(status.GetContributed(), in.header.GetWorker()) {
			continue
		}
		if err := in.SendWaiting(status); err != nil {
			return err
		}
		told = status
	}
}

var errRoundCut = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN, "the server is stopping; repeat the contribution with the same id")

// Join takes a worker's name.
func (s *Service) Join(ctx context.Context, request *pb.JoinRequest) (*pb.JoinResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.JoinResponse, error) {
		return entry.Rounds.Join(ctx, stepio.RequestOf(request), request.GetWorker())
	})
}

// Leave gives up a worker's name.
func (s *Service) Leave(ctx context.Context, request *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.LeaveResponse, error) {
		return &pb.LeaveResponse{}, entry.Rounds.Leave(ctx, stepio.RequestOf(request), request.GetWorker(), request.GetForce())
	})
}
