package wire

import (
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
)

// The numbers of the fields that the codec reads or writes by hand.
const (
	responseChunksField protowire.Number = 1
	requestChunksField  protowire.Number = 2
	chunkDataField      protowire.Number = 4
)

// Handover, given to SendMsg, sends a message of a step. Chunks whose Data are the buffers of a Packer are not copied.
// A Packer's send may make one of the chunks that it was given, which are spent afterwards.
type Handover struct {
	whole  proto.Message
	field  protowire.Number
	chunks *[]*pb.Chunk
	packer *Packer
}

// Request returns a Handover of a request.
func (p *Packer) Request(request *pb.StepRequest) Handover {
	return Handover{request, requestChunksField, &request.Chunks, p}
}

// Response returns a Handover of a response.
func (p *Packer) Response(response *pb.StepResponse) Handover {
	return Handover{response, responseChunksField, &response.Chunks, p}
}

func (h Handover) message() proto.Message { return h.whole }

func (h Handover) marshal() (encoded mem.BufferSlice, err error) {
	var small []byte
	chunks, buffers := *h.chunks, h.packer.buffers
	for _, chunk := range chunks {
		data := chunk.GetData()
		var owned *[]byte
		var dataHead []byte
		trailing := 0
		if !mem.IsBelowBufferPoolingThreshold(len(data)) {
			owned, buffers = take(buffers, data)
			dataHead = protowire.AppendVarint(protowire.AppendTag(nil, chunkDataField, protowire.BytesType),
				uint64(len(data)))
			chunk.Data, trailing = nil, len(dataHead)+len(data)
		}
		small = protowire.AppendVarint(protowire.AppendTag(small, h.field, protowire.BytesType),
			uint64(proto.Size(chunk)+trailing))
		small, err = proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(small, chunk)
		chunk.Data = data
		if err != nil {
			return nil, err
		}
		if owned != nil {
			encoded, small = append(encoded, mem.SliceBuffer(append(small, dataHead...)),
				mem.NewBuffer(owned, bufpool.Pool{})), nil
		}
	}
	*h.chunks = nil
	small, err = proto.MarshalOptions{}.MarshalAppend(small, h.whole)
	*h.chunks = chunks
	return append(encoded, mem.SliceBuffer(small)), err
}

// take removes the buffer that is data, and returns it with those that follow, since they are in the order of the
// chunks. If there is none, it makes a copy: gRPC may read it after the sender has gone on.
func take(buffers []*[]byte, data []byte) (taken *[]byte, later []*[]byte) {
	for i, buffer := range buffers {
		if len(*buffer) == len(data) && &(*buffer)[0] == &data[0] {
			buffers[i] = nil
			return buffer, buffers[i+1:]
		}
	}
	taken = bufpool.Get(len(data))
	copy(*taken, data)
	return taken, buffers
}
