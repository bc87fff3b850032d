package saveio

import (
	"errors"
	"io"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
)

// sharedWindow is how much goes into shared memory before the client is told, so that it can copy meanwhile.
const sharedWindow = 8 << 20

// load is the server's end of a Load stream.
type load struct {
	stream pb.OptimizerService_LoadServer
	values *parts.Values
	memory clientMemory
}

// read is a request that has been checked.
type read struct {
	*pb.Read
	index int
	bytes int64
}

// ServeLoad describes a state, and answers a stream's first request and those after it.
func ServeLoad(
	stream pb.OptimizerService_LoadServer, request *pb.LoadRequest, held *state.State, at *pb.Position,
) error {
	l := &load{stream: stream, values: held.Values}
	defer l.memory.close()
	guard := limit.GuardOf(stream.Context())
	err := stream.Send(&pb.LoadResponse{State: held.Describe(), Position: at, Content: held.Values.Content()})
	for err == nil {
		if err := l.answer(request); err != nil {
			return err
		}
		guard.Rest(true)
		request, err = stream.Recv()
		guard.Rest(false)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (l *load) answer(request *pb.LoadRequest) error {
	if request.GetShare() {
		if err := l.stream.Send(&pb.LoadResponse{Socket: l.memory.ask(l.stream.Context(), true)}); err != nil {
			return err
		}
	}
	reads := make([]read, len(request.GetReads()))
	for i, wanted := range request.GetReads() {
		index, found := l.values.Find(wanted.GetTensor())
		if !found {
			return fault.Invalid("the saved state has no tensor %.600q", wanted.GetTensor())
		}
		bytes, err := l.values.BoxBytes(index, wanted.GetBox())
		if err != nil {
			return err
		}
		reads[i] = read{wanted, index, bytes}
	}
	if len(reads) == 0 {
		return nil
	} else if request.GetShared() {
		return l.fillShared(reads)
	}
	return l.send(reads)
}

func (l *load) fillShared(reads []read) error {
	defer l.memory.loan.Region().Rest()
	var untold int64
	for i, r := range reads {
		region, err := l.memory.holding(r.GetTensor(), r.GetOffset(), r.bytes)
		if err != nil {
			return err
		}
		for done := int64(0); done < r.bytes; done += sharedWindow {
			if err := l.stream.Context().Err(); err != nil {
				return err
			}
			window := region.Use(int64(r.GetOffset())+done, min(sharedWindow, r.bytes-done))
			if err := l.values.Read(r.index, r.GetBox(), window, done); err != nil {
				return err
			}
		}
		untold += r.bytes
		if untold < sharedWindow && i+1 < len(reads) {
			continue
		}
		untold = 0
		if err := l.stream.Send(&pb.LoadResponse{Done: uint32(i + 1)}); err != nil {
			return err
		}
	}
	return nil
}

func (l *load) send(reads []read) error {
	buffer := bufpool.Get(wire.MaxChunkBytes)
	defer bufpool.Put(buffer)
	const room = wire.MaxChunkBytes - 64 // With its other fields, the message then fits a pooled buffer of that size.
	data := (*buffer)[:0]
	for i, r := range reads {
		for done := int64(0); done < r.bytes; {
			if len(data) == room {
				if err := l.stream.Send(&pb.LoadResponse{Data: data, Done: uint32(i)}); err != nil {
					return err
				}
				data = data[:0]
			}
			piece := data[len(data):room][:min(int64(room-len(data)), r.bytes-done)]
			if err := l.values.Read(r.index, r.GetBox(), piece, done); err != nil {
				return err
			}
			data, done = data[:len(data)+len(piece)], done+int64(len(piece))
		}
	}
	return l.stream.Send(&pb.LoadResponse{Data: data, Done: uint32(len(reads))})
}
