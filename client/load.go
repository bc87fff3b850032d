package client

import (
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

// Block is a part of a tensor, with an entry for each dimension in both fields. The zero Block is all of it.
type Block struct{ Offsets, Sizes []int }

func (b Block) message() *pb.Box {
	if b.Offsets == nil && b.Sizes == nil {
		return nil
	}
	box := &pb.Box{}
	for _, offset := range b.Offsets {
		box.Offsets = append(box.Offsets, uint64(offset))
	}
	for _, size := range b.Sizes {
		box.Sizes = append(box.Sizes, uint64(size))
	}
	return box
}

// Load is [Handle.State] for a session that has [NoRule], but downloads only what choose picks. It is called with the
// name and description of each tensor, perhaps more than once, and returns false to leave the tensor out. A block
// comes as a tensor of its own shape.
func (h *Handle) Load(ctx context.Context, at Point, choose func(name string, t Tensor) (Block, bool)) (*State, error) {
	var state *State
	err := h.client.retry(ctx, &attempt{}, func() (err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := h.client.api.Load(ctx, about{session: h.name})
		if err != nil {
			return err
		}
		state, err = load(stream, &pb.LoadRequest{Session: h.name, At: at.message}, choose)
		if errors.Is(err, io.EOF) {
			return status.Error(codes.Unavailable, "the stream ended before the state did")
		}
		return err
	})
	return state, err
}

func load(
	stream pb.OptimizerService_LoadClient, first *pb.LoadRequest, choose func(string, Tensor) (Block, bool),
) (*State, error) {
	_ = stream.Send(first) // A failure ends the stream, and receiving reports why.
	head, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	sent := head.GetState()
	state := &State{
		Rule: NoRule, Step: sent.GetStep(), Groups: sent.GetGroups(), Extra: sent.GetExtra(), Parameters: Tensors{},
	}
	var reads []*pb.Read
	for _, description := range sent.GetTensors() {
		read, err := state.expect(description, choose)
		if err != nil {
			return nil, err
		} else if read != nil {
			reads = append(reads, read)
		}
	}
	for batch := range slices.Chunk(reads, tensorsPerMessage) {
		_ = stream.Send(&pb.LoadRequest{Reads: batch}) // Likewise.
		if err := state.receiveReads(stream, batch); err != nil {
			return nil, err
		}
	}
	return state, nil
}

// expect makes room for what choose picks of a tensor, and returns how to ask for it, or nil.
func (s *State) expect(description *pb.Tensor, choose func(string, Tensor) (Block, bool)) (*pb.Read, error) {
	name := description.GetName()
	t, size, err := declared(description)
	if err != nil {
		return nil, err
	}
	block, chosen := choose(name, t)
	if !chosen {
		return nil, nil
	}
	box := block.message()
	if box != nil {
		inside := len(block.Offsets) == len(t.Shape) && len(block.Sizes) == len(t.Shape)
		for d := 0; inside && d < len(t.Shape); d++ {
			inside = block.Offsets[d] >= 0 && block.Sizes[d] >= 0 && block.Sizes[d] <= t.Shape[d]-block.Offsets[d]
		}
		if !inside {
			return nil, invalid("tensor %q has the shape %v, so it has no block of sizes %v at %v",
				name, t.Shape, block.Sizes, block.Offsets)
		}
		t, size, err = declared(&pb.Tensor{Name: name, Dtype: t.DType, Shape: box.GetSizes(), Buffer: true})
	}
	t.Data = newArray(size)
	s.Parameters[name] = t
	return &pb.Read{Tensor: name, Box: box}, err
}

func (s *State) receiveReads(stream pb.OptimizerService_LoadClient, reads []*pb.Read) error {
	var unfilled [][]byte
	for _, read := range reads {
		if data := s.Parameters[read.GetTensor()].Data; len(data) > 0 {
			unfilled = append(unfilled, data)
		}
	}
	for done := 0; done < len(reads); {
		part := wire.Borrowed[*pb.LoadResponse]{Message: &pb.LoadResponse{}}
		if err := stream.RecvMsg(&part); err != nil {
			return err
		}
		data := part.Message.GetData()
		for len(data) > 0 && len(unfilled) > 0 {
			n := copy(unfilled[0], data)
			data, unfilled[0] = data[n:], unfilled[0][n:]
			if len(unfilled[0]) == 0 {
				unfilled = unfilled[1:]
			}
		}
		done = int(part.Message.GetDone())
		part.Release()
		if len(data) > 0 {
			return badReply("more values came than were asked for")
		}
	}
	if len(unfilled) > 0 {
		return badReply("fewer values came than were asked for")
	}
	return nil
}
