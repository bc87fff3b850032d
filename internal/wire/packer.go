package wire

import (
	"cmp"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/tensor"
)

// The bounds and default of Format.ChunkBytes.
const (
	MinChunkBytes     = 1 << 10
	MaxChunkBytes     = 1 << 20
	DefaultChunkBytes = 512<<10 - 1<<10 // With its framing, a message still fits a pooled buffer of 512 KiB.
)

const (
	// chunkOverhead is about what a chunk takes on the wire beside its name and values.
	chunkOverhead = 40
	cacheLine     = 64
	// maxPlainBytes keeps a message within gRPC's default limit when a chunk turns out not to fit half precision.
	maxPlainBytes = 2 * MaxChunkBytes
)

// Run is consecutive elements of one slot of a tensor.
type Run struct {
	Tensor string
	Slot   pb.Slot
	DType  pb.DType
	// Exact keeps the run from being rounded to the format's encoding, as a buffer must be.
	Exact bool
	// Offset and Count are in elements.
	Offset, Count int64
	// Data holds the Count elements, unless Read is set.
	Data []byte
	// Read fills dst with elements, beginning at an index into the whole slot.
	Read func(dst []byte, index int64) error
}

// Packer cuts runs into chunks and gathers the chunks into messages: a large tensor takes many messages,
// and many small ones share one.
type Packer struct {
	format  *pb.Format
	send    func([]*pb.Chunk) error
	chunks  []*pb.Chunk
	used    int
	buffers []*[]byte
	shared  *sharing
}

// NewPacker returns a Packer that hands each full message's chunks to send, which must not keep them.
// The format may be nil.
func NewPacker(format *pb.Format, send func([]*pb.Chunk) error) *Packer {
	return &Packer{format: format, send: send}
}

// Add packs a run. Its last chunk stays pending, so that Finish can send it with whatever ends the stream.
func (p *Packer) Add(run Run) error {
	size := int64(tensor.Size(run.DType))
	wireSize := size
	if p.format.GetValues() {
		wireSize = 8
	} else if p.narrows(run) && p.shared == nil { // In shared memory there must be room for it to travel whole.
		wireSize = 2
	}
	limit := p.limit()
	for done := int64(0); ; {
		room, err := p.room(limit)
		if err != nil {
			return err
		}
		count := min(run.Count-done, maxPlainBytes/size)
		if count*wireSize > room {
			count = room / wireSize &^ (cacheLine - 1) // Whole cache lines keep the kernels aligned.
		}
		if len(p.chunks) > 0 && (p.used >= limit || count <= 0 && done < run.Count) {
			if err := p.Flush(); err != nil {
				return err
			}
			continue
		}
		if err := p.addChunk(run, done, count); err != nil {
			return err
		}
		done += count
		if done == run.Count {
			return nil
		}
	}
}

func (p *Packer) limit() int { return int(cmp.Or(p.format.GetChunkBytes(), DefaultChunkBytes)) }

// room returns how many bytes of values the next chunk may have.
func (p *Packer) room(limit int) (int64, error) {
	if p.shared == nil {
		return int64(max(0, limit-p.used)), nil
	}
	room, err := p.shared.room()
	return int64(min(limit, room)), err
}

func (p *Packer) addChunk(run Run, done, count int64) error {
	size := int64(tensor.Size(run.DType))
	var data []byte
	switch {
	case run.Read == nil:
		data = run.Data[done*size : (done+count)*size]
	case p.shared != nil && !p.narrows(run):
		data = p.shared.next(int(count * size))
	default:
		data = p.scratch(count * size)
	}
	if run.Read != nil && count > 0 {
		if err := run.Read(data, run.Offset+done); err != nil {
			return err
		}
	}
	chunk := p.encode(run, run.Offset+done, data)
	if p.shared != nil {
		p.shared.place(chunk)
	}
	p.append(chunk)
	return nil
}

func (p *Packer) append(chunk *pb.Chunk) {
	p.chunks = append(p.chunks, chunk)
	p.used += len(chunk.GetData()) + 8*len(chunk.GetValues()) + len(chunk.GetTensor()) + chunkOverhead
}

// Flush sends the pending chunks, if there are any.
func (p *Packer) Flush() error {
	if len(p.chunks) == 0 {
		return nil
	}
	return p.Finish(p.send)
}

// Finish hands the pending chunks, even if there are none, to last.
func (p *Packer) Finish(last func([]*pb.Chunk) error) error {
	err := last(p.chunks)
	for _, buffer := range p.buffers {
		bufpool.Put(buffer)
	}
	clear(p.chunks)
	clear(p.buffers)
	p.chunks, p.buffers, p.used = p.chunks[:0], p.buffers[:0], 0
	if p.shared != nil {
		p.shared.extent = nil
	}
	return err
}

func (p *Packer) narrows(run Run) bool {
	return tensor.IsHalf(p.format.GetEncoding()) && !run.Exact
}

func (p *Packer) scratch(size int64) []byte {
	buffer := bufpool.Get(int(size))
	p.buffers = append(p.buffers, buffer)
	return *buffer
}

func (p *Packer) encode(run Run, offset int64, data []byte) *pb.Chunk {
	chunk := &pb.Chunk{Tensor: run.Tensor, Slot: run.Slot, Offset: uint64(offset), Data: data}
	// A chunk that the chosen form would spoil travels in its own type.
	switch {
	case tensor.IsOpaque(run.DType):
	case p.format.GetValues():
		if values := tensor.Values(data, run.DType); exactIntegers(values, run.DType) {
			chunk.Data, chunk.Values = nil, values
		}
	case p.narrows(run):
		half := p.scratch(int64(2 * len(data) / tensor.Size(run.DType)))
		if tensor.Narrow(half, p.format.GetEncoding(), data, run.DType) {
			chunk.Data, chunk.Encoding = half, p.format.GetEncoding()
		} else {
			chunk.Data = p.scratch(int64(len(data)))
			tensor.RoundWhereFinite(chunk.Data, data, run.DType, p.format.GetEncoding())
		}
	}
	return chunk
}

func exactIntegers(values []float64, dtype pb.DType) bool {
	if dtype == tensor.Int64 || dtype == tensor.Uint64 {
		for _, value := range values {
			if value >= 1<<53 || value <= -(1<<53) {
				return false
			}
		}
	}
	return true
}
