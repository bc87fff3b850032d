package api

import (
	"context"
	"errors"
	"io"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/round"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/stepio"
)

// stepCall is one step on a Step stream.
type stepCall struct {
	*Service
	*stepio.Stream
	ctx    context.Context
	header *pb.StepHeader
}

// Step takes steps until the client ends the stream or one fails.
func (s *Service) Step(call pb.OptimizerService_StepServer) error {
	stream := stepio.Open(call)
	defer stream.Close()
	for {
		header, err := stream.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		in := stepCall{Service: s, Stream: stream, ctx: call.Context(), header: header}
		if err := in.step(); err != nil {
			return err
		}
	}
}

func (in *stepCall) step() (err error) {
	defer func(began time.Time) {
		if err == nil {
			in.stepped(in.header, began)
		}
	}(time.Now())
	if err := checkHeader(in.header); err != nil {
		return err
	}
	entry, err := in.sessions.AcquireUnconfirmed(in.ctx, in.header.GetSession())
	if err != nil {
		return err
	}
	defer entry.Release()
	if in.header.GetWorker() != "" {
		err = in.contribute(entry)
	} else {
		err = in.stepAlone(entry)
	}
	if errors.Is(err, committer.ErrRepeat) {
		return in.repeat(entry)
	} else if err != nil {
		return confirmRefusal(entry.Run, err)
	}
	return nil
}

func checkHeader(header *pb.StepHeader) error {
	if header.GetWorker() == "" && header.Weight != nil {
		return fault.Invalid("a weight needs a worker's name")
	}
	if err := stepio.CheckReply(header.GetReplySlots(), header.GetReplyFormat()); err != nil {
		return err
	}
	return ledger.CheckMetrics(header.GetMetrics())
}

// stepAlone is the pipeline: each chunk is applied, logged and sent back while the next arrives.
func (in *stepCall) stepAlone(entry *registry.Entry) error {
	h := in.header
	view, err := entry.Run.View(in.ctx)
	if err != nil {
		return err
	}
	hasWorkers := view.Ledger.GetSettings().GetRounds() != nil
	if hasWorkers && !h.GetAmend() {
		return fault.Invalid("session %q is stepped by workers; open it with a worker's name", h.GetSession())
	}
	step, err := entry.Run.Begin(in.ctx, committer.Claim{
		ID: h.GetId(), From: &pb.Position{Step: h.GetStep(), Timeline: h.GetTimeline()},
		Unfinished: h.GetUnfinished(), Interrupt: in.Displace,
		Edit: &state.Edit{
			Hyperparameters: h.GetHyperparameters(), Groups: h.GetGroups(), AddTensors: h.GetAddTensors(),
			Restart: h.GetRestart(), Amend: h.GetAmend(), Extra: h.Extra, RemoveTensors: h.GetRemoveTensors(),
		},
	})
	if err != nil {
		return err
	}
	defer step.Abort()
	defer entry.Overtake(in.Overtake)()
	out := in.NewReply(step.Next())
	defer out.Close()

	if err := in.Pipe(step, out); err != nil {
		return err
	}
	step.Finished = func(replaced []int) {
		out.AddReplaced(replaced)
		if step.Logged() {
			in.SendEarly(out)
		}
	}
	note := &ledger.Note{Requests: []*ledger.Request{in.Request()}, Summary: &pb.StepSummary{Metrics: h.GetMetrics()}}
	if h.GetNoised() {
		note.NoisedSteps = 1
	}
	result, err := step.Commit(note)
	if err != nil {
		return err
	}
	result.State.Release() // The reply holds it too.
	if hasWorkers {
		entry.Rounds.Refresh()
	}
	return in.Answer(out, &pb.Commit{Position: result.Position, Summary: result.Summary})
}

// repeat answers a step that was applied before.
func (in *stepCall) repeat(entry *registry.Entry) error {
	if err := in.Skip(); err != nil {
		return err
	}
	if err := entry.Run.Confirm(); err != nil {
		return err
	}
	result, err := entry.Run.Repeat(in.ctx, in.Request())
	if err != nil {
		return err
	}
	defer result.State.Release()
	defer entry.Overtake(in.Overtake)()
	commit := &pb.Commit{Position: result.Position, Summary: result.Summary, Repeated: true}
	if in.header.GetWorker() != "" {
		commit.Outcome, commit.Summary = pb.Outcome_OUTCOME_COUNTED, round.ForWorkers(result.Summary)
	}
	return in.ReplyWithAll(result.State, commit)
}
