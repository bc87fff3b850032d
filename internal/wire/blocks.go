package wire

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
)

// AddBlocks is Add for a run whose type is a block encoding. It must begin at a block, and its Data or Read must give
// whole encoded blocks.
func (p *Packer) AddBlocks(run Run) error {
	blockBytes := tensor.BlockBytes(run.DType, 1)
	for done := int64(0); done < run.Count; {
		room, err := p.room(p.limit())
		if err != nil {
			return err
		}
		if room < blockBytes || p.used >= p.limit() {
			if err := p.Flush(); err != nil {
				return err
			}
			continue
		}
		count := min(run.Count-done, room/blockBytes*tensor.BlockElements)
		size := tensor.BlockBytes(run.DType, count)
		chunk := &pb.Chunk{Tensor: run.Tensor, Slot: run.Slot, Offset: uint64(run.Offset + done), Encoding: run.DType}
		if run.Read == nil {
			chunk.Data = run.Data[tensor.BlockBytes(run.DType, done):][:size]
		} else {
			chunk.Data = p.scratch(size)
			if err := run.Read(chunk.GetData(), run.Offset+done); err != nil {
				return err
			}
		}
		if p.shared != nil {
			p.shared.place(chunk)
		}
		p.append(chunk)
		done += count
	}
	return nil
}

// SendsHeld reports whether the format asks for the weights that workers hold in place of the parameters.
func (p *Packer) SendsHeld() bool { return tensor.BlockBits(p.format.GetEncoding()) > 0 }
