package stepio

import (
	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
)

// Fingerprint hashes the content of a request, to tell its repeat from another with the same id. It does not
// depend on the size of the chunks or the order of the tensors, unless their chunks interleave.
type Fingerprint struct {
	sum uint64
	// The rest is about the run of chunks since the tensor or slot last changed. It is hashed in fixed blocks,
	// which is several times faster than XXH3's own streaming.
	first  *pb.Chunk
	blocks uint64
	rest   []byte
}

const fingerprintBlock = 8 << 10

// AddMessage adds a message that holds no values.
func (f *Fingerprint) AddMessage(message proto.Message) {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(message) // It was unmarshalled, so it marshals.
	f.sum += xxh3.HashSeed(encoded, xxh3.HashString(string(proto.MessageName(message))))
}

// AddChunk adds the next chunk.
func (f *Fingerprint) AddChunk(chunk *pb.Chunk) {
	if f.first == nil || chunk.GetTensor() != f.first.GetTensor() || chunk.GetSlot() != f.first.GetSlot() {
		f.endRun()
		f.first = chunk
	}
	_, _ = f.Write(chunk.GetData())
	_, _ = f.Write(tensor.Bytes(chunk.GetValues()))
}

// Write adds bytes of a chunk or a file.
func (f *Fingerprint) Write(p []byte) (int, error) {
	for left := p; len(left) > 0; {
		n := min(len(left), fingerprintBlock-len(f.rest))
		block := left[:n]
		left = left[n:]
		if n < fingerprintBlock {
			f.rest = append(f.rest, block...)
			block = f.rest
		}
		if len(block) == fingerprintBlock {
			f.blocks, f.rest = 31*f.blocks+xxh3.Hash(block), f.rest[:0]
		}
	}
	return len(p), nil
}

func (f *Fingerprint) endRun() {
	if first := f.first; first != nil || f.blocks != 0 || len(f.rest) > 0 {
		fields := [...]uint64{uint64(first.GetSlot()), uint64(first.GetEncoding()), first.GetOffset(), f.blocks,
			xxh3.Hash(f.rest)}
		f.sum += xxh3.HashSeed(tensor.Bytes(fields[:]), xxh3.HashString(first.GetTensor()))
	}
	f.first, f.blocks, f.rest = nil, 0, f.rest[:0]
}

func (f *Fingerprint) reset() { *f = Fingerprint{rest: f.rest[:0]} }

// Request ends the fingerprint.
func (f *Fingerprint) Request(id *pb.RequestId) *storagev1.Request {
	f.endRun()
	return &storagev1.Request{Id: id, Fingerprint: f.sum}
}

// content returns a header without what only shapes the answer, which a retry may ask for otherwise.
func content(h *pb.StepHeader) *pb.StepHeader {
	return &pb.StepHeader{
		Step: h.GetStep(), Timeline: h.GetTimeline(), Hyperparameters: h.GetHyperparameters(), Groups: h.GetGroups(),
		AddTensors: h.GetAddTensors(), Restart: h.GetRestart(), Extra: h.Extra, Metrics: h.GetMetrics(),
		Amend:  h.GetAmend(),
		Worker: h.GetWorker(), Weight: h.Weight, RemoveTensors: h.GetRemoveTensors(),
		Unfinished: h.GetUnfinished(), Noised: h.GetNoised(),
	}
}

// RequestOf identifies a mutation that is one message.
func RequestOf(message interface {
	proto.Message
	GetId() *pb.RequestId
},
) *storagev1.Request {
	var f Fingerprint
	f.AddMessage(message)
	return f.Request(message.GetId())
}
