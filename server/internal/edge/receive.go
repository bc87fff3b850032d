package edge

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
)

// maxMessageBytes is gRPC's default, which still applies to unary calls.
const maxMessageBytes = 4 << 20

// frames is what grpc-go's own RecvMsg reads from.
type frames interface {
	ReadMessageHeader([]byte) error
	Read(int) (mem.BufferSlice, error)
}

// receiver reads a client's messages itself. Given one that is too large or malformed, grpc-go ends the call with
// a status of its own, which no interceptor can replace and which names no remedy.
type receiver struct {
	grpc.ServerStream
	frames frames
	meter  meter
	header [5]byte
}

func (e *Edge) receiveStream(
	service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	if info.IsClientStream && limit.IsOurs(info.FullMethod) {
		transport := grpc.ServerTransportStreamFromContext(stream.Context())
		stream = &receiver{ServerStream: stream, frames: transport.(frames), meter: meter{e.metrics}}
	}
	return handler(service, stream)
}

func (r *receiver) RecvMsg(message any) error {
	if err := r.frames.ReadMessageHeader(r.header[:]); errors.Is(err, io.EOF) {
		return io.EOF
	} else if err != nil {
		return r.broken(err)
	}
	compressed, length := r.header[0] != 0, binary.BigEndian.Uint32(r.header[1:])
	if compressed {
		return fault.Invalid("a message is compressed; send it as it is")
	}
	if length > maxMessageBytes {
		return fault.Limit("a message has %s, and the limit is 4 MiB; cut each tensor into chunks of up to 1 MiB with "+
			"their `offset`, or a file into such pieces, and send them as several messages of the stream, "+
			"with `more` set on all of a step's but the last", humanize.IBytes(uint64(length)))
	}
	data, err := r.frames.Read(int(length))
	if err != nil {
		return r.broken(err)
	}
	defer data.Free()
	r.meter.HandleRPC(r.Context(), &stats.InPayload{WireLength: len(r.header) + int(length)})
	if err := wire.UnmarshalRequest(data, message); err != nil {
		return fault.Invalid("a message cannot be read: %v", err)
	}
	return nil
}

func (r *receiver) broken(err error) error {
	if ended := r.Context().Err(); ended != nil {
		return status.FromContextError(ended).Err()
	}
	return status.Errorf(codes.Unavailable, "the stream broke off: %v", err)
}
