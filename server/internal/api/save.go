package api

import (
	"context"
	"errors"
	"io"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/saveio"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/stepio"
)

// Save takes saves until the client ends the stream or one fails.
func (s *Service) Save(call pb.OptimizerService_SaveServer) error {
	stream := saveio.OpenSaves(call)
	defer stream.Close()
	for {
		header, err := stream.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		answer := &pb.SaveResponse{}
		if header.GetContribute() {
			answer.Answer, err = s.contributeToSave(call.Context(), stream, header)
		} else {
			answer.Answer, err = s.save(call.Context(), stream, header)
		}
		if err != nil {
			return err
		}
		if err := call.Send(answer); err != nil {
			return err
		}
	}
}

// save writes the parts while others may use the session, and waits for them only to commit.
func (s *Service) save(ctx context.Context, in *saveio.Saves, header *pb.SaveHeader) (*pb.SaveResponse_Saved, error) {
	entry, err := s.sessions.AcquireUnconfirmed(ctx, header.GetSession())
	if err != nil {
		return nil, err
	}
	defer entry.Release()
	saved, err := receiveSave(ctx, entry.Run, in, header)
	if err == nil && saved.GetRepeated() {
		err = entry.Run.Confirm()
	}
	if err != nil {
		return nil, confirmRefusal(entry.Run, err)
	}
	return &pb.SaveResponse_Saved{Saved: saved}, nil
}

// beginSave returns a writer whose base is the current state, unless the save is sure to be refused.
func beginSave(ctx context.Context, run *committer.Session, header *pb.SaveHeader) (*parts.Writer, error) {
	current, err := run.Read(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer current.State.Release()
	view := &committer.View{Version: *current}
	receipt, err := current.Ledger.Receipt(header.GetId())
	switch {
	case err != nil:
	case receipt != nil:
		err = run.RequireSaves(view)
	default:
		err = run.CheckSave(view, header)
	}
	if err != nil {
		return nil, err
	}
	return run.Pool().Shelf.NewWriter(current.State.Values)
}

func receiveSave(
	ctx context.Context, run *committer.Session, in *saveio.Saves, header *pb.SaveHeader,
) (*pb.Saved, error) {
	writer, err := beginSave(ctx, run, header)
	if err != nil {
		return nil, err
	}
	defer writer.Close()
	series := &ledger.Series{First: header.GetAfter().GetStep(), Last: header.GetStep()}
	commit, err := in.Receive(writer, run.Pool().AdmitSaved, series.Add)
	if err != nil {
		return nil, err
	}
	if err := ledger.CheckMetrics(series.AtLast()); err != nil {
		return nil, err
	}
	saved, err := assembleSave(run.Pool(), writer, header, commit)
	if err != nil {
		return nil, err
	}
	defer saved.Release()
	answer := &pb.Saved{Content: saved.Values.Content(), WrittenBytes: uint64(writer.Written())}
	answer.Position, answer.Repeated, err = run.CommitSave(ctx, committer.Save{
		Request: requestOfSave(header, answer.GetContent(), series, commit), Header: header,
		State: saved, Series: series, Checkpoints: commit.GetCheckpoints(),
	})
	return answer, err
}

// assembleSave returns the state that a stream's own tensors and the contributions make together.
func assembleSave(
	pool *state.Pool, writer *parts.Writer, header *pb.SaveHeader, commit *pb.SaveCommit,
) (*state.State, error) {
	own, err := writer.Finish()
	if err != nil {
		return nil, err
	}
	manifest, err := pool.Shelf.Join(own, header.GetTicket(), commit.GetContributions())
	if err != nil {
		return nil, err
	}
	manifest.Step = header.GetStep()
	return pool.OpenSaved(manifest, commit.GetExtra(), nil)
}

// requestOfSave identifies a save by what it commits, however that travelled.
func requestOfSave(
	header *pb.SaveHeader, content string, series *ledger.Series, commit *pb.SaveCommit,
) *ledger.Request {
	var fingerprint stepio.Fingerprint
	messages := []proto.Message{
		&pb.SaveHeader{After: header.GetAfter(), Step: header.GetStep(), Previous: content},
		&pb.SaveCommit{Extra: commit.GetExtra(), Checkpoints: commit.GetCheckpoints()},
	}
	for _, metric := range series.List {
		messages = append(messages, metric)
	}
	for _, message := range messages {
		fingerprint.AddMessage(message)
	}
	return fingerprint.Request(header.GetId())
}

// contributeToSave stores one process's tensors, on a node that need not own the session.
func (s *Service) contributeToSave(
	ctx context.Context, in *saveio.Saves, header *pb.SaveHeader,
) (*pb.SaveResponse_Contribution, error) {
	answer := &pb.SaveResponse_Contribution{}
	return answer, s.underTicket(ctx, header, func(t *ticketed) error {
		writer, err := t.pool.Shelf.NewContributor(header.GetTicket(), t.state.Values)
		if err != nil {
			return err
		}
		defer writer.Close()
		refuseMetrics := func(*pb.MetricSeries) error { return errOnlyTensors }
		commit, err := in.Receive(writer, t.pool.AdmitSaved, refuseMetrics)
		if err != nil {
			return err
		} else if proto.Size(commit) > 0 {
			return errOnlyTensors
		}
		answer.Contribution, err = writer.Contribute()
		return err
	})
}

var errOnlyTensors = fault.Invalid("a contribution holds only tensors; the process that commits sends the rest")

// Load describes a saved state, and then serves reads from it until the client ends the stream.
func (s *Service) Load(call pb.OptimizerService_LoadServer) error {
	ctx := call.Context()
	first, err := call.Recv()
	if errors.Is(err, io.EOF) {
		return errNoRequest
	} else if err != nil {
		return err
	}
	if first.GetTicket() != "" {
		if first.GetAt() != nil {
			return fault.Invalid("a ticket names its own state; leave out either the ticket or the point")
		}
		return s.underTicket(ctx, first, func(t *ticketed) error {
			return saveio.ServeLoad(call, first, t.state, t.position)
		})
	}
	return s.reading(ctx, first, first.GetAt(), func(kept found) error {
		if !kept.State.IsSaved() {
			return fault.Invalid("session %q has the rule %s, so it holds no saves; download its state instead",
				first.GetSession(), kept.State.Rule)
		}
		return saveio.ServeLoad(call, first, kept.State, kept.Position())
	})
}
