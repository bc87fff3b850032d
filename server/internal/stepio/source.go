// Package stepio is the one source of a step's chunks, [Stream], and the one sink of its answer, [Reply]. Whether
// the values travel in gRPC messages or through shared memory is known only here.
package stepio

import (
	"errors"
	"io"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/state"
)

// Stream is the receiving side of one Step call.
type Stream struct {
	call  grpc.ServerStream
	guard *limit.Guard
	// message is the last one received, and unread says that its chunks have yet to be handed on.
	message wire.Borrowed[*pb.StepRequest]
	unread  bool
	shared  sharedMemory

	// The rest is about the current step.
	header  *pb.StepHeader
	carrier carrier
	print   Fingerprint
}

// carrier is how the values of a step and of its answer travel. The Reply is nil if nothing is being answered yet.
type carrier interface {
	// unpack hands the chunks of the last message to take, each with its values in Data or Values.
	unpack(out *Reply, take takeFunc) error
	// keepUp sends what is ready of the answer, after a message of a step that has several.
	keepUp(out *Reply, more bool) error
	// attach prepares a new reply.
	attach(out *Reply)
}

// takeFunc takes a chunk. If inPlace is set, the chunk's values have yet to be moved from there to its Data, and
// its answer is to be left in their place.
type takeFunc func(chunk *pb.Chunk, inPlace *extent) error

// inMessages carries values in the stream's own messages.
type inMessages struct{ in *Stream }

func (c inMessages) unpack(_ *Reply, take takeFunc) error {
	for _, chunk := range c.in.message.Message.GetChunks() {
		if err := take(chunk, nil); err != nil {
			return err
		}
	}
	return nil
}

func (inMessages) keepUp(out *Reply, _ bool) error {
	if out != nil {
		out.sendInBackground()
	}
	return nil
}

func (inMessages) attach(*Reply) {}

// Open begins to serve a Step call.
func Open(call grpc.ServerStream) *Stream {
	in := &Stream{call: call, guard: limit.GuardOf(call.Context())}
	in.shared.in = in
	return in
}

// Close frees what the stream holds.
func (in *Stream) Close() {
	in.shared.region.Close()
	in.message.Release()
}

func (in *Stream) receive() error {
	in.message.Release()
	in.message.Message, in.unread = &pb.StepRequest{}, true
	return in.call.RecvMsg(&in.message)
}

// Next waits for a step and returns its header, or io.EOF when the client has no more.
func (in *Stream) Next() (*pb.StepHeader, error) {
	for {
		in.guard.Rest(true)
		if err := in.receive(); err != nil {
			return nil, err
		}
		in.guard.Rest(false)
		switch message := in.message.Message; {
		case message.GetShare():
			if err := in.shared.offer(); err != nil {
				return nil, err
			}
		case isBareLoan(message): // The last answer turned out not to need it.
		case message.GetHeader() == nil:
			return nil, fault.Invalid("a step must begin with a header; " +
				"if this message continues a step, set `more` on the one before")
		default:
			in.header, in.carrier = message.GetHeader(), inMessages{in}
			if message.GetLend() != nil {
				in.carrier = &in.shared
			}
			in.print.reset()
			in.print.AddMessage(content(in.header))
			return in.header, nil
		}
	}
}

// Request identifies the step, once all of it has been read.
func (in *Stream) Request() *storagev1.Request { return in.print.Request(in.header.GetId()) }

// Displace tells the step to give way to another. Any goroutine may call it.
func (in *Stream) Displace(cause error) { in.guard.Displace(cause) }

// Overtake says that the session has moved on, so that an answer that the client has stopped reading is given up.
// Any goroutine may call it.
func (in *Stream) Overtake() { in.guard.Overtake() }

// Read hands the step's remaining chunks to take.
func (in *Stream) Read(take func(*pb.Chunk) error) error {
	return in.read(nil, func(chunk *pb.Chunk, _ *extent) error { return take(chunk) })
}

// Skip reads the rest of the step, which only its Request then stands for.
func (in *Stream) Skip() error { return in.Read(func(*pb.Chunk) error { return nil }) }

// Step is what Pipe applies chunks to.
type Step interface {
	Decode(*pb.Chunk, func(state.Piece) error) error
	Apply(state.Piece) error
	Abort()
}

// Pipe applies the step's chunks, and sends results back while more arrive. It aborts a step that fails.
func (in *Stream) Pipe(step Step, out *Reply) error {
	err := in.read(out, func(chunk *pb.Chunk, inPlace *extent) error {
		return step.Decode(chunk, func(p state.Piece) error {
			if inPlace != nil {
				p.Exchange = inPlace.bytes
			}
			if err := step.Apply(p); err != nil || p.Slot != state.Gradient {
				return err
			}
			return out.addUpdated(p, inPlace)
		})
	})
	if err == nil {
		return nil
	}
	step.Abort()
	if out.sendsInBackground() {
		// The error queues behind chunks that the client may not read until it has sent all of its own.
		in.Displace(err)
		_ = in.Skip() // The first error is the one to report.
	}
	return err
}

func (in *Stream) read(out *Reply, take takeFunc) error {
	for first := true; ; first = false {
		more := in.message.Message.GetMore()
		if in.unread {
			if err := in.readMessage(out, take, more, more || !first); err != nil {
				return err
			}
		}
		if !more {
			return nil
		}
		const remedy = "which was not applied; clear `more` on a step's last message"
		switch err := in.receive(); {
		case errors.Is(err, io.EOF):
			return fault.Invalid("the stream ended in the middle of a step, " + remedy)
		case err != nil:
			return err
		case in.message.Message.GetHeader() != nil:
			return fault.Invalid("a header came in the middle of a step, " + remedy)
		case in.message.Message.GetLend() != nil && in.carrier != carrier(&in.shared):
			return errBadLoan
		}
	}
}

func (in *Stream) readMessage(out *Reply, take takeFunc, more, several bool) error {
	in.unread = false
	err := in.carrier.unpack(out, func(chunk *pb.Chunk, inPlace *extent) error {
		defer in.print.AddChunk(chunk) // Taking it may be what fills its Data.
		return take(chunk, inPlace)
	})
	if err != nil || !several {
		return err
	}
	if cause := in.guard.Displaced(); cause != nil && more && out != nil {
		return cause
	}
	return in.carrier.keepUp(out, more)
}
