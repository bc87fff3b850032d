package saveio

import (
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/parts"
)

// Saves is the server's end of a Save stream.
type Saves struct {
	stream  grpc.ServerStream
	guard   *limit.Guard
	message wire.Borrowed[*pb.SaveRequest]
	memory  clientMemory
}

func OpenSaves(stream grpc.ServerStream) *Saves {
	return &Saves{stream: stream, guard: limit.GuardOf(stream.Context())}
}

// Close must follow the Close of every writer that was given to Receive.
func (s *Saves) Close() {
	s.message.Release()
	s.memory.close()
}

func (s *Saves) receive() (*pb.SaveRequest, error) {
	s.message.Release()
	s.message.Message = &pb.SaveRequest{}
	return s.message.Message, s.stream.RecvMsg(&s.message)
}

// Next waits for the header of a save, and returns io.EOF if the client has no more.
func (s *Saves) Next() (*pb.SaveHeader, error) {
	s.memory.loan.Region().Rest()
	for {
		s.guard.Rest(true)
		message, err := s.receive()
		s.guard.Rest(false)
		switch {
		case err != nil:
			return nil, err
		case !message.GetShare() && message.GetHeader() != nil:
			return message.GetHeader(), nil
		case !proto.Equal(message, &pb.SaveRequest{Share: true}):
			return nil, fault.Invalid("a save begins with a header, " +
				"and shared memory is offered in a message of its own")
		}
		socket := s.memory.ask(s.stream.Context(), false)
		if err := s.stream.SendMsg(&pb.SaveResponse{Answer: &pb.SaveResponse_Socket{Socket: socket}}); err != nil {
			return nil, err
		}
	}
}

// reception is one save on its way in.
type reception struct {
	*Saves
	header *pb.SaveHeader
	writer *parts.Writer
	admit  func(bytes int64, tensors int) error
	// trusted says that the header's previous state is the writer's base.
	trusted bool
	bytes   int64
	names   map[string]bool
	// awaited holds the tensors whose values have yet to come in the stream, in order.
	awaited []*parts.Incoming
}

// Receive writes the tensors of the save whose header Next has returned, and returns its commit. It asks admit before
// it stores more bytes and tensors, and hands each series of metrics to record.
func (s *Saves) Receive(
	writer *parts.Writer, admit func(bytes int64, tensors int) error, record func(*pb.MetricSeries) error,
) (*pb.SaveCommit, error) {
	message := s.message.Message
	r := &reception{Saves: s, header: message.GetHeader(), writer: writer, admit: admit, names: map[string]bool{}}
	r.trusted = r.header.GetPrevious() != "" && writer.Follows(r.header.GetPrevious())
	for {
		if err := r.takeTensors(message); err != nil {
			return nil, err
		}
		if err := r.takeData(message.GetData()); err != nil {
			return nil, err
		}
		for _, series := range message.GetMetrics() {
			if err := record(series); err != nil {
				return nil, err
			}
		}
		if commit := message.GetCommit(); commit != nil {
			return commit, r.checkComplete()
		}
		var err error
		message, err = s.receive()
		switch {
		case errors.Is(err, io.EOF):
			return nil, fault.Invalid("the stream ended before the save's commit, and nothing was changed")
		case err != nil:
			return nil, err
		case message.GetHeader() != nil || message.GetShare():
			return nil, fault.Invalid("a header or an offer of memory came before the last save's commit")
		}
	}
}

func (r *reception) checkComplete() error {
	if len(r.awaited) == 0 {
		return nil
	}
	in := r.awaited[0]
	return fault.Invalid("tensor %.600q has %d bytes, but %d were sent", in.Name(), in.Bytes, in.Bytes-in.Missing)
}

func (r *reception) takeTensors(message *pb.SaveRequest) error {
	if len(message.GetTensors()) > 0 {
		if err := r.checkComplete(); err != nil {
			return err
		}
	}
	wanted, before := &pb.Wanted{}, r.bytes
	for index, t := range message.GetTensors() {
		in, err := r.declare(t)
		if err != nil {
			return err
		}
		if r.header.GetShared() || message.GetAsk() {
			r.writer.Reuse(in, t.GetUnchanged() && r.trusted)
		}
		if in.Missing == 0 {
			continue
		}
		if !r.header.GetShared() {
			r.awaited, wanted.Tensors = append(r.awaited, in), append(wanted.Tensors, uint32(index))
			continue
		}
		region, err := r.memory.holding(t.GetName(), t.GetOffset(), in.Bytes)
		if err != nil {
			return err
		}
		if err := r.writer.WriteShared(in, region, int64(t.GetOffset())); err != nil {
			return err
		}
	}
	if r.bytes-before >= wire.MaxChunkBytes && len(r.awaited) == 0 { // Values have come, though not on the stream.
		r.guard.Rest(false)
	}
	if !message.GetAsk() {
		return nil
	}
	return r.stream.SendMsg(&pb.SaveResponse{Answer: &pb.SaveResponse_Wanted{Wanted: wanted}})
}

func (r *reception) declare(t *pb.SavedTensor) (*parts.Incoming, error) {
	shard := &parts.Shard{Name: t.GetName(), Dtype: t.GetDtype(), Shape: t.GetShape()}
	if box := t.GetShard(); box != nil { // Without fields that this server does not know.
		shard.Box = &pb.Box{Offsets: box.GetOffsets(), Sizes: box.GetSizes()}
	}
	in, err := r.writer.Declare(shard, t.GetChecksums())
	if err != nil {
		return nil, err
	}
	r.bytes += in.Bytes
	r.names[t.GetName()] = true
	return in, r.admit(r.bytes, len(r.names))
}

func (r *reception) takeData(data []byte) error {
	for len(data) > 0 {
		if len(r.awaited) == 0 {
			return fault.Invalid("%d bytes were sent beyond those of the tensors that the server is waiting for",
				len(data))
		}
		in := r.awaited[0]
		n := min(int64(len(data)), in.Missing)
		if err := r.writer.Write(in, data[:n]); err != nil {
			return err
		}
		data = data[n:]
		if in.Missing == 0 {
			r.awaited = r.awaited[1:]
		}
	}
	return nil
}
