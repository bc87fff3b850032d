package server

import (
	"hash/crc32"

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
	// run is the chunks since the tensor or slot last changed. A CRC resumes at any byte at full speed, which
	// XXH3 does not.
	run struct {
		first *pb.Chunk
		bytes uint64
		crc   uint32
	}
}

func (f *fingerprint) addMessage(message proto.Message) {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(message) // It was unmarshalled, so it marshals.
	f.sum += xxh3.HashSeed(encoded, xxh3.HashString(string(proto.MessageName(message))))
}

func (f *fingerprint) addChunk(chunk *pb.Chunk) {
	if first := f.run.first; first == nil || chunk.GetTensor() != first.GetTensor() || chunk.GetSlot() != first.GetSlot() {
		f.endRun()
		f.run.first = chunk
	}
	_, _ = f.Write(chunk.GetData())
	_, _ = f.Write(tensor.Bytes(chunk.GetValues()))
}

// Write adds bytes of a chunk or a file.
func (f *fingerprint) Write(p []byte) (int, error) {
	f.run.crc = crc32.Update(f.run.crc, crc32.IEEETable, p)
	f.run.bytes += uint64(len(p))
	return len(p), nil
}

func (f *fingerprint) endRun() {
	if first := f.run.first; first != nil || f.run.bytes > 0 {
		fields := [...]uint64{uint64(first.GetSlot()), uint64(first.GetEncoding()), first.GetOffset(), f.run.bytes, uint64(f.run.crc)}
		f.sum += xxh3.HashSeed(tensor.Bytes(fields[:]), xxh3.HashString(first.GetTensor()))
	}
	f.run = fingerprint{}.run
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
