package server

import (
	"encoding/binary"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/history"
)

// fingerprint hashes the content of a request, to tell its repeat from another with the same id. It does not
// depend on the size of the chunks or the order of the tensors, unless their chunks interleave.
type fingerprint struct {
	sum uint64
	// run hashes the chunks since the tensor or slot last changed.
	run    xxh3.Hasher
	inRun  bool
	tensor string
	slot   pb.Slot
}

func (f *fingerprint) addMessage(message proto.Message) {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(message) // It was unmarshalled, so it marshals.
	f.sum += xxh3.HashSeed(encoded, xxh3.HashString(string(proto.MessageName(message))))
}

func (f *fingerprint) addChunk(chunk *pb.Chunk) {
	if !f.inRun || chunk.GetTensor() != f.tensor || chunk.GetSlot() != f.slot {
		f.endRun()
		f.inRun, f.tensor, f.slot = true, chunk.GetTensor(), chunk.GetSlot()
		var label [24]byte
		binary.LittleEndian.PutUint64(label[0:], xxh3.HashString(f.tensor))
		binary.LittleEndian.PutUint64(label[8:], uint64(f.slot)<<32|uint64(uint32(chunk.GetEncoding())))
		binary.LittleEndian.PutUint64(label[16:], chunk.GetOffset())
		_, _ = f.run.Write(label[:])
	}
	_, _ = f.run.Write(chunk.GetData())
	_, _ = f.run.Write(tensor.Bytes(chunk.GetValues()))
}

// Write adds bytes of a file.
func (f *fingerprint) Write(p []byte) (int, error) {
	f.inRun = true
	return f.run.Write(p)
}

func (f *fingerprint) endRun() {
	if f.inRun {
		f.sum += f.run.Sum64()
		f.run.Reset()
		f.inRun = false
	}
}

func (f *fingerprint) reset() {
	f.endRun()
	f.sum = 0
}

// request ends the fingerprint.
func (f *fingerprint) request(id *pb.RequestId) *history.Request {
	f.endRun()
	return &history.Request{Id: id, Fingerprint: f.sum}
}

// requestOf identifies a mutation that is one message.
func requestOf(message interface {
	proto.Message
	GetId() *pb.RequestId
},
) *history.Request {
	var f fingerprint
	f.addMessage(message)
	return f.request(message.GetId())
}
