package server

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/state"
)

// stepStream is the receiving side of one Step call.
type stepStream struct {
	*service
	stream grpc.ServerStream
	ctx    context.Context
	guard  *guard
	// message is the last one received, and header is that of its step.
	message wire.Borrowed[*pb.StepRequest]
	header  *pb.StepHeader
	print   fingerprint
	// unread says that the chunks of message have not been consumed.
	unread bool
	shared sharedMemory
}

// Step takes steps until the client ends the stream or one fails.
func (s *service) Step(stream pb.OptimizerService_StepServer) error {
	in := &stepStream{service: s, stream: stream, ctx: stream.Context(), guard: guardOf(stream.Context())}
	defer in.message.Release()
	defer in.shared.close()
	for {
		in.guard.rest(true)
		if err := in.receive(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		in.guard.rest(false)
		var err error
		switch message := in.message.Message; {
		case message.GetShare():
			err = in.offer()
		case !isBareLoan(message): // One that the last answer turned out not to need is ignored.
			err = in.step()
		}
		if err != nil {
			return err
		}
	}
}

func (in *stepStream) receive() error {
	in.message.Release()
	in.message.Message, in.unread = &pb.StepRequest{}, true
	return in.stream.RecvMsg(&in.message)
}

func (in *stepStream) step() (err error) {
	in.header = in.message.Message.GetHeader()
	defer func(began time.Time) {
		if err == nil {
			in.metrics.stepped(in.header, began)
		}
	}(time.Now())
	if err := checkHeader(in.header); err != nil {
		return err
	}
	in.shared.inUse = in.message.Message.GetLend() != nil
	in.print.reset()
	in.print.addMessage(content(in.header))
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
	if errors.Is(err, history.ErrRepeat) {
		return in.repeat(entry)
	} else if err != nil {
		return vouch(entry.Run, err)
	}
	return nil
}

func checkHeader(header *pb.StepHeader) error {
	if header == nil {
		return fault.Invalid("a step must begin with a header; if this message continues a step, set `more` on the one before")
	}
	if header.GetWorker() == "" && header.Weight != nil {
		return fault.Invalid("a weight needs a worker's name")
	}
	if err := checkReply(header.GetReplySlots(), header.GetReplyFormat()); err != nil {
		return err
	}
	return history.CheckMetrics(header.GetMetrics())
}

// content returns a header without what only shapes the answer, which a retry may ask for otherwise.
func content(h *pb.StepHeader) *pb.StepHeader {
	return &pb.StepHeader{
		Step: h.GetStep(), Timeline: h.GetTimeline(), Hyperparameters: h.GetHyperparameters(), Groups: h.GetGroups(),
		AddTensors: h.GetAddTensors(), Restart: h.GetRestart(), Extra: h.Extra, Metrics: h.GetMetrics(), Amend: h.GetAmend(),
		Worker: h.GetWorker(), Weight: h.Weight, RemoveTensors: h.GetRemoveTensors(),
	}
}

// consume hands the step's remaining chunks to take. After each message of a step that has several, it sends
// what is ready of the reply. Both may be nil.
func (in *stepStream) consume(take func(*pb.Chunk, sharedChunk) error, out *reply) error {
	for several := false; ; {
		message := in.message.Message
		if several = several || message.GetMore(); in.unread {
			in.unread = false
			if err := in.shared.eachChunk(message, out, func(chunk *pb.Chunk, unread sharedChunk) (err error) {
				if take != nil {
					err = take(chunk, unread)
				}
				in.print.addChunk(chunk)
				return err
			}); err != nil {
				return err
			}
			if err := in.keepUp(out, several); err != nil {
				return err
			}
		}
		if !message.GetMore() {
			return nil
		}
		if err := in.receive(); errors.Is(err, io.EOF) {
			return fault.Invalid("the stream ended in the middle of a step, which was not applied; clear `more` on a step's last message")
		} else if err != nil {
			return err
		}
		if in.message.Message.GetHeader() != nil {
			return fault.Invalid("a header came in the middle of a step, which was not applied; clear `more` on a step's last message")
		}
	}
}

func (in *stepStream) keepUp(out *reply, several bool) error {
	more := in.message.Message.GetMore()
	if err := in.guard.ousting(); err != nil && more && out != nil {
		return err
	}
	if in.shared.inUse && more {
		return in.returnLoan(out)
	}
	if !in.shared.inUse && several && out != nil {
		out.sendInBackground()
	}
	return nil
}

// stepAlone is the pipeline: each chunk is applied, logged and sent back while the next arrives.
func (in *stepStream) stepAlone(entry *registry.Entry) error {
	h := in.header
	hasWorkers := false
	if err := entry.Run.Consult(in.ctx, func(ledger *storagev1.Ledger, _ *state.State) {
		hasWorkers = ledger.GetSettings().GetRounds() != nil
	}); err != nil {
		return err
	} else if hasWorkers && !h.GetAmend() {
		return fault.Invalid("session %q is stepped by workers; open it with a worker's name", h.GetSession())
	}
	step, err := entry.Run.Begin(in.ctx, history.Claim{
		ID: h.GetId(), From: &pb.Position{Step: h.GetStep(), Timeline: h.GetTimeline()}, Oust: in.guard.oust,
		Edit: &state.Edit{
			Hyperparameters: h.GetHyperparameters(), Groups: h.GetGroups(), AddTensors: h.GetAddTensors(),
			Restart: h.GetRestart(), Amend: h.GetAmend(), Extra: h.Extra, RemoveTensors: h.GetRemoveTensors(),
		},
	})
	if err != nil {
		return err
	}
	defer step.Abort()
	out := in.newReply(step.Next())
	defer out.close()

	apply := func(chunk *pb.Chunk, unread sharedChunk) error {
		return step.Decode(chunk, func(p state.Piece) error {
			p.Shared = unread.bytes
			if err := step.Apply(p); err != nil || p.Slot != state.Gradient {
				return err
			}
			if p.Shared != nil {
				return out.addInPlace(p, unread.place)
			}
			out.addUpdated(p)
			return nil
		})
	}
	if err := in.consume(apply, out); err != nil {
		step.Abort()
		if out.started() {
			// The error queues behind chunks that the client may not read until it has sent all of its own.
			in.guard.oust(err)
			_ = in.consume(nil, nil) // The first error is the one to report.
		}
		return err
	}
	step.Finished = func(replaced []int) {
		if out.addReplaced(replaced); in.shared.inUse && step.Logged() {
			out.sendPlaced()
		}
	}
	result, err := step.Commit(&history.Note{
		Requests: []*history.Request{in.print.request(h.GetId())}, Summary: &pb.StepSummary{Metrics: h.GetMetrics()},
	})
	if err != nil {
		return err
	}
	result.State.Release() // The reply holds it too.
	if hasWorkers {
		entry.Rounds.Refresh()
	}
	return in.answer(out, &pb.Commit{Position: result.Position, Summary: result.Summary})
}

// repeat answers a step that was applied before.
func (in *stepStream) repeat(entry *registry.Entry) error {
	if err := in.consume(nil, nil); err != nil {
		return err
	}
	if err := entry.Run.Confirm(); err != nil {
		return err
	}
	result, err := entry.Run.Repeat(in.ctx, in.print.request(in.header.GetId()))
	if err != nil {
		return err
	}
	defer result.State.Release()
	return in.replyWithAll(result.State, &pb.Commit{Position: result.Position, Summary: result.Summary, Repeated: true})
}

func (in *stepStream) replyWithAll(state *state.State, commit *pb.Commit) error {
	out := in.newReply(state)
	defer out.close()
	out.addAll()
	return in.answer(out, commit)
}

func (in *stepStream) newReply(state *state.State) *reply {
	out := newReply(in.stream, in.header, state)
	if in.shared.inUse && in.shared.region != nil { // Without one, the first message is refused.
		out.share(in.shared.region, in.borrow)
	}
	return out
}

func (in *stepStream) beginAnswer(out *reply) {
	in.guard.answering()
	if in.shared.inUse { // Otherwise a goroutine may be sending.
		out.wantsMore = true
	}
}

func (in *stepStream) answer(out *reply, commit *pb.Commit) error {
	in.beginAnswer(out)
	return out.commit(commit)
}
