// Package wire moves tensors over gRPC with few copies. What it sends is standard protobuf.
package wire

import (
	"fmt"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
)

// MaxChunks is the most chunks in one message. It bounds the memory that parsing a message can take.
const MaxChunks = 1 << 15

// Borrowed, given to RecvMsg, receives a message whose chunks' Data point into a pooled buffer.
type Borrowed[M proto.Message] struct {
	// Message must be empty before it is received into.
	Message M
	buffer  *[]byte
}

// Release recycles the buffer. The Data of the message's chunks must not be used afterwards.
func (b *Borrowed[M]) Release() {
	bufpool.Put(b.buffer)
	b.buffer = nil
}

func (b *Borrowed[M]) borrow(buffer *[]byte) error {
	b.buffer = buffer
	return Unmarshal(*buffer, b.Message)
}

// codec is the protobuf codec, with uncleared buffers and support for Borrowed and Handover. It has copied
// any other message when SendMsg returns, so the caller may reuse the memory at once.
type codec struct {
	// requests says that what is received comes from clients, and is checked before it is parsed.
	requests bool
}

func (codec) Name() string { return "proto" }

func (codec) Marshal(v any) (mem.BufferSlice, error) {
	if handover, ok := v.(Handover); ok {
		return handover.marshal()
	}
	message, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("cannot marshal a %T", v)
	}
	buffer := bufpool.Get(proto.Size(message))
	if _, err := (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend((*buffer)[:0], message); err != nil {
		return nil, err
	}
	return mem.BufferSlice{mem.NewBuffer(buffer, bufpool.Pool{})}, nil
}

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	buffer := bufpool.Get(data.Len())
	room := *buffer
	for _, frame := range data {
		room = room[copy(room, frame.ReadOnlyData()):]
	}
	if c.requests {
		if err := checkParts(*buffer, MessageOf(v)); err != nil {
			bufpool.Put(buffer)
			return err
		}
	}
	switch target := v.(type) {
	case interface{ borrow(*[]byte) error }:
		return target.borrow(buffer)
	case proto.Message:
		defer bufpool.Put(buffer)
		return proto.Unmarshal(*buffer, target)
	default:
		return fmt.Errorf("cannot unmarshal into a %T", v)
	}
}

// UnmarshalRequest decodes a client's message into what was given to RecvMsg, as a server's codec does.
func UnmarshalRequest(data mem.BufferSlice, target any) error {
	return codec{requests: true}.Unmarshal(data, target)
}

// Unmarshal merges encoded into message as proto.Unmarshal would, but leaves the Data of each chunk, or of
// an import, pointing into encoded.
func Unmarshal(encoded []byte, message proto.Message) error {
	switch m := message.(type) {
	case *pb.Chunk:
		return unmarshalExcept(encoded, m, chunkDataField, func(data []byte) error {
			m.Data = data
			return nil
		})
	case *pb.StepRequest:
		return unmarshalChunks(encoded, m, requestChunksField, &m.Chunks)
	case *pb.StepResponse:
		return unmarshalChunks(encoded, m, responseChunksField, &m.Chunks)
	case *pb.ImportRequest:
		return unmarshalExcept(encoded, m, 2, func(data []byte) error {
			m.Data = data
			return nil
		})
	case *pb.SaveRequest:
		return unmarshalExcept(encoded, m, 5, func(data []byte) error {
			m.Data = data
			return nil
		})
	case *pb.LoadResponse:
		return unmarshalExcept(encoded, m, 5, func(data []byte) error {
			m.Data = data
			return nil
		})
	case *pb.State:
		return unmarshalChunks(encoded, m, 5, &m.Chunks)
	case *pb.CreateSessionRequest:
		return unmarshalState(encoded, m, 2, &m.State)
	case *pb.UploadStateRequest:
		return unmarshalState(encoded, m, 2, &m.State)
	case *pb.DownloadStateResponse:
		return unmarshalState(encoded, m, 1, &m.State)
	default:
		return merge(encoded, m)
	}
}

func unmarshalState(encoded []byte, message proto.Message, field protowire.Number, state **pb.State) error {
	return unmarshalExcept(encoded, message, field, func(value []byte) error {
		if *state == nil {
			*state = &pb.State{}
		}
		return Unmarshal(value, *state)
	})
}

func unmarshalChunks(encoded []byte, message proto.Message, field protowire.Number, chunks *[]*pb.Chunk) error {
	return unmarshalExcept(encoded, message, field, func(value []byte) error {
		if len(*chunks) == MaxChunks {
			return fmt.Errorf("a message holds more than %d chunks; send them in several", MaxChunks)
		}
		chunk := &pb.Chunk{}
		*chunks = append(*chunks, chunk)
		return Unmarshal(value, chunk)
	})
}

// unmarshalExcept merges encoded into message, but hands each value of one length-delimited field to take.
func unmarshalExcept(encoded []byte, message proto.Message, field protowire.Number, take func([]byte) error) error {
	for skipped := 0; skipped < len(encoded); {
		number, kind, length := protowire.ConsumeField(encoded[skipped:])
		if length < 0 {
			return protowire.ParseError(length)
		}
		if number != field || kind != protowire.BytesType {
			skipped += length
			continue
		}
		if err := merge(encoded[:skipped], message); err != nil {
			return err
		}
		_, _, tagLength := protowire.ConsumeTag(encoded[skipped:])
		value, _ := protowire.ConsumeBytes(encoded[skipped+tagLength:])
		if err := take(value); err != nil {
			return err
		}
		encoded, skipped = encoded[skipped+length:], 0
	}
	return merge(encoded, message)
}

func merge(encoded []byte, message proto.Message) error {
	if len(encoded) == 0 {
		return nil
	}
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(encoded, message)
}
