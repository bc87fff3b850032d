package server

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
)

// contribute receives a worker's step, and answers it when its round has closed.
func (in *stepStream) contribute(entry *registry.Entry) error {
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
	out := in.newReply(state)
	defer out.close()
	out.addAll()
	in.beginAnswer(out)
	if err := out.packQueued(); err != nil { // The values travel while the round is being stored.
		return unsent(err)
	}
	commit, err := contribution.Commit()
	if err != nil {
		return err
	}
	return out.commit(commit)
}

func (in *stepStream) submit(table *round.Table) (*round.Contribution, error) {
	contribution, err := table.Begin(in.ctx, in.header)
	if err != nil {
		return nil, err
	}
	add := func(chunk *pb.Chunk, _ sharedChunk) error { return contribution.Add(chunk) }
	if err := in.consume(add, nil); err != nil {
		contribution.Discard()
		return nil, err
	}
	return contribution, contribution.Submit(in.ctx, in.print.request(in.header.GetId()))
}

func (in *stepStream) replyLate(entry *registry.Entry) error {
	if err := in.consume(nil, nil); err != nil {
		return err
	}
	if err := entry.Run.Confirm(); err != nil {
		return err
	}
	view, err := entry.Run.View(in.ctx, nil)
	if err != nil {
		return err
	}
	defer view.State.Release()
	return in.replyWithAll(view.State, &pb.Commit{Position: view.Position, Late: true})
}

// await keeps the worker told whom it waits for. Large rounds are looked at less often, since every worker is
// sent every name.
func (in *stepStream) await(table *round.Table, contribution *round.Contribution) error {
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
		if err := in.stream.SendMsg(&pb.StepResponse{Waiting: status}); err != nil {
			return err
		}
		told = status
	}
}

var errRoundCut = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN, "the server is stopping; repeat the contribution with the same id")

// Join takes a worker's name.
func (s *service) Join(ctx context.Context, request *pb.JoinRequest) (*pb.JoinResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.JoinResponse, error) {
		return entry.Rounds.Join(ctx, requestOf(request), request.GetWorker())
	})
}

// Leave gives up a worker's name.
func (s *service) Leave(ctx context.Context, request *pb.LeaveRequest) (*pb.LeaveResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.LeaveResponse, error) {
		return &pb.LeaveResponse{}, entry.Rounds.Leave(ctx, requestOf(request), request.GetWorker(), request.GetForce())
	})
}
