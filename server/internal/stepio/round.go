package stepio

import (
	"io"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/state"
)

// RoundReply is the answer to a worker's contribution. Unlike a step's, it can be taken back and begun again.
type RoundReply struct {
	in    *Stream
	early bool
	// out is nil while no answer has begun.
	out *Reply
}

// NewRoundReply prepares the answer to the current step, none of which must have been read.
func (in *Stream) NewRoundReply() *RoundReply {
	_, travelsInMessages := in.carrier.(inMessages)
	return &RoundReply{in: in, early: in.header.GetPipelined() && in.message.Message.GetMore() && travelsInMessages}
}

// Early reports whether the answer may be sent, from another goroutine, while the contribution is being read.
func (r *RoundReply) Early() bool { return r.early }

// Waiting tells the worker whom its round waits for.
func (r *RoundReply) Waiting(round *pb.Round) error {
	return r.in.call.SendMsg(&pb.StepResponse{Waiting: round})
}

// Begin starts an answer with the values of a state that has yet to be committed.
func (r *RoundReply) Begin(provisional *state.State) {
	r.out = r.in.NewReply(provisional)
	if !r.early {
		r.out.beginAnswer()
	}
}

// Discard takes the answer back.
func (r *RoundReply) Discard() error {
	r.Close()
	return r.in.call.SendMsg(&pb.StepResponse{Discard: true})
}

// Values sends a range of a tensor.
func (r *RoundReply) Values(index int, offset, count int64) error {
	return unsent(pack(r.out.packer, r.out.state, stretch{tensor: index, offset: offset, count: count}, r.out.slots))
}

// Difference sends a range of a tensor with its parameters as blocks, which the worker adds to those that it holds.
func (r *RoundReply) Difference(index int, offset, count int64, blocks io.ReaderAt) error {
	out := r.out
	for i, slot := range out.slots {
		var err error
		if slot == state.Parameters {
			encoding := out.format.GetEncoding()
			err = out.packer.AddBlocks(wire.Run{
				Tensor: out.state.Tensors[index].Name, Slot: slot, DType: encoding, Offset: offset, Count: count,
				Read: func(dst []byte, from int64) error {
					_, err := blocks.ReadAt(dst, tensor.BlockBytes(encoding, from-offset))
					return err
				},
			})
		} else {
			err = pack(out.packer, out.state, stretch{tensor: index, offset: offset, count: count}, out.slots[i:i+1])
		}
		if err != nil {
			return unsent(err)
		}
	}
	return nil
}

// Flush sends what has been packed, if the worker takes its answer early. Otherwise that goes with the commit.
func (r *RoundReply) Flush() error {
	if !r.early {
		return nil
	}
	return unsent(r.out.packer.Flush())
}

// Commit ends the answer.
func (r *RoundReply) Commit(commit *pb.Commit) error { return r.in.Answer(r.out, commit) }

// Close lets go of the answer's state.
func (r *RoundReply) Close() {
	if r.out != nil {
		r.out.Close()
		r.out = nil
	}
}
