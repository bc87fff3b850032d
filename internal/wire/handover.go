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
	chunkDataField      protowire.Number = 4
)

// Handover, given to SendMsg, sends a response whose chunks' Data are the buffers of a Packer, without a copy.
type Handover struct {
	response *pb.StepResponse
	packer   *Packer
}

// HandOver may be called by the Packer's send, with the chunks that it was given. They are spent afterwards.
func (p *Packer) HandOver(response *pb.StepResponse) Handover { return Handover{response, p} }

func (h Handover) message() proto.Message { return h.response }

func (h Handover) marshal() (encoded mem.BufferSlice, err error) {
	var small []byte
	chunks, buffers := h.response.GetChunks(), h.packer.buffers
	for _, chunk := range chunks {
		data := chunk.GetData()
		var owned *[]byte
		if !mem.IsBelowBufferPoolingThreshold(len(data)) {
			for i := 0; i < len(buffers) && owned == nil; i++ { // They are in the order of the chunks.
				if buffer := buffers[i]; len(*buffer) == len(data) && &(*buffer)[0] == &data[0] {
					owned, buffers[i], buffers = buffer, nil, buffers[i+1:]
				}
			}
		}
		var dataHead []byte
		trailing := 0
		if owned != nil {
			dataHead = protowire.AppendVarint(protowire.AppendTag(nil, chunkDataField, protowire.BytesType), uint64(len(data)))
			chunk.Data, trailing = nil, len(dataHead)+len(data)
		}
		small = protowire.AppendVarint(protowire.AppendTag(small, responseChunksField, protowire.BytesType), uint64(proto.Size(chunk)+trailing))
		small, err = proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(small, chunk)
		if chunk.Data = data; err != nil {
			return nil, err
		}
		if owned != nil {
			encoded, small = append(encoded, mem.SliceBuffer(append(small, dataHead...)), mem.NewBuffer(owned, bufpool.Pool{})), nil
		}
	}
	h.response.Chunks = nil
	small, err = proto.MarshalOptions{}.MarshalAppend(small, h.response)
	h.response.Chunks = chunks
	return append(encoded, mem.SliceBuffer(small)), err
}
