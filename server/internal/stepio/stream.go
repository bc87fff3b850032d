// Package stepio moves the chunks of steps between a client and the server, over gRPC or through shared memory.
package stepio

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/state"
)

// Stream is the receiving side of one Step call.
type Stream struct {
	stream grpc.ServerStream
	ctx    context.Context
	guard  *limit.Guard
	// message is the last one received, and header is that of its step.
	message wire.Borrowed[*pb.StepRequest]
	header  *pb.StepHeader
	print   Fingerprint
	// unread says that the chunks of message have not been consumed.
	unread bool
	shared sharedMemory
}

func (in *Stream) receive() error {
	in.message.Release()
	in.message.Message, in.unread = &pb.StepRequest{}, true
	return in.stream.RecvMsg(&in.message)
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
func (in *Stream) consume(take func(*pb.Chunk, sharedChunk) error, out *Reply) error {
	for several := false; ; {
		message := in.message.Message
		if several = several || message.GetMore(); in.unread {
			in.unread = false
			if err := in.shared.eachChunk(message, out, func(chunk *pb.Chunk, unread sharedChunk) (err error) {
				if take != nil {
					err = take(chunk, unread)
				}
				in.print.AddChunk(chunk)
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

func (in *Stream) keepUp(out *Reply, several bool) error {
	more := in.message.Message.GetMore()
	if err := in.guard.Ousting(); err != nil && more && out != nil {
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

func (in *Stream) ReplyWithAll(state *state.State, commit *pb.Commit) error {
	out := in.NewReply(state)
	defer out.Close()
	out.addAll()
	return in.Answer(out, commit)
}

func (in *Stream) NewReply(state *state.State) *Reply {
	out := newReply(in.stream, in.header, state)
	if in.shared.inUse && in.shared.region != nil { // Without one, the first message is refused.
		out.share(in.shared.region, in.borrow)
	}
	return out
}

func (in *Stream) beginAnswer(out *Reply) {
	in.guard.Answering()
	if in.shared.inUse { // Otherwise a goroutine may be sending.
		out.wantsMore = true
	}
}

func (in *Stream) Answer(out *Reply, commit *pb.Commit) error {
	in.beginAnswer(out)
	return out.commit(commit)
}

// Open begins to serve a Step call.
func Open(stream grpc.ServerStream) *Stream {
	return &Stream{stream: stream, ctx: stream.Context(), guard: limit.GuardOf(stream.Context())}
}

// Close frees what the stream holds.
func (in *Stream) Close() {
	in.shared.close()
	in.message.Release()
}

// Next waits for a step, and returns its header, or io.EOF when the client has no more.
func (in *Stream) Next() (*pb.StepHeader, error) {
	for {
		in.guard.Rest(true)
		if err := in.receive(); err != nil {
			return nil, err
		}
		in.guard.Rest(false)
		switch message := in.message.Message; {
		case message.GetShare():
			if err := in.offer(); err != nil {
				return nil, err
			}
		case !isBareLoan(message): // One that the last answer turned out not to need is ignored.
			if message.GetHeader() == nil {
				return nil, fault.Invalid("a step must begin with a header; if this message continues a step, set `more` on the one before")
			}
			in.header, in.shared.inUse = message.GetHeader(), message.GetLend() != nil
			in.print.reset()
			in.print.AddMessage(content(in.header))
			return in.header, nil
		}
	}
}

// Request identifies the step, once all of it has been read.
func (in *Stream) Request() *history.Request { return in.print.Request(in.header.GetId()) }

// Oust tells the step to give way to another.
func (in *Stream) Oust(cause error) { in.guard.Oust(cause) }

// Read hands the step's remaining chunks to take.
func (in *Stream) Read(take func(*pb.Chunk) error) error {
	return in.consume(func(chunk *pb.Chunk, _ sharedChunk) error { return take(chunk) }, nil)
}

// Skip reads the rest of the step, which only its Request then stands for.
func (in *Stream) Skip() error { return in.consume(nil, nil) }

// Pipe applies the step's chunks, and sends results back while more arrive.
func (in *Stream) Pipe(step *history.Step, out *Reply) error {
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
			in.guard.Oust(err)
			_ = in.consume(nil, nil) // The first error is the one to report.
		}
		return err
	}
	return nil
}

// SendEarly lets the client take the last results while the step is being made durable.
func (in *Stream) SendEarly(out *Reply) {
	if in.shared.inUse {
		out.sendPlaced()
	}
}

// SendProvisional sends a whole state that has yet to be committed.
func (in *Stream) SendProvisional(out *Reply) error {
	out.addAll()
	in.beginAnswer(out)
	if err := out.packQueued(); err != nil {
		return unsent(err)
	}
	return nil
}

// SendWaiting tells a worker whom its round waits for.
func (in *Stream) SendWaiting(round *pb.Round) error {
	return in.stream.SendMsg(&pb.StepResponse{Waiting: round})
}
