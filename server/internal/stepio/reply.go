package stepio

import (
	"slices"
	"sync"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

var defaultReplySlots = []pb.Slot{state.Parameters, state.Probe}

func CheckReply(slots []pb.Slot, format *pb.Format) error {
	for i, slot := range slots {
		if slot != state.Probe && !slices.Contains(state.StoredSlots[:], slot) || slices.Contains(slots[:i], slot) {
			return fault.Invalid("the slot %s cannot be asked for, or is asked for twice", tensor.SlotName(slot))
		}
	}
	switch size, encoding := format.GetChunkBytes(), format.GetEncoding(); {
	case size != 0 && (size < wire.MinChunkBytes || size > wire.MaxChunkBytes):
		return fault.Invalid("chunk_bytes is %d, but must be from %d to %d", size, wire.MinChunkBytes, wire.MaxChunkBytes)
	case encoding != pb.DType_D_TYPE_UNSPECIFIED && (!tensor.IsHalf(encoding) || format.GetValues()):
		return fault.Invalid("the encoding is %s, but must be bfloat16 or float16, and goes with data, not values", tensor.TypeName(encoding))
	}
	return nil
}

// stretch is a range of a tensor, some of whose slots are to be sent.
type stretch struct {
	tensor        int
	offset, count int64
	// known says that the client set the parameters itself.
	known bool
}

func whole(state *state.State, index int) stretch {
	return stretch{tensor: index, count: state.Tensors[index].Count}
}

func pack(packer *wire.Packer, held *state.State, s stretch, slots []pb.Slot) error {
	t := &held.Tensors[s.tensor]
	for _, slot := range slots {
		if !held.Has(t, slot) || s.known && slot == state.Parameters {
			continue
		}
		if err := packer.Add(wire.Run{
			Tensor: t.Name, Slot: slot, DType: t.DType, Exact: t.Buffer, Offset: s.offset, Count: s.count,
			Read: func(dst []byte, index int64) error { return t.Read(slot, dst, index) },
		}); err != nil {
			return err
		}
	}
	return nil
}

// Reply is the sending side of one step. It queues ranges, not bytes, so a client that reads slowly or late
// neither holds up receiving nor costs memory.
type Reply struct {
	stream grpc.ServerStream
	state  *state.State
	slots  []pb.Slot
	format *pb.Format
	packer *wire.Packer
	// wantsMore says that the rest of the answer goes into shared memory that the client has yet to lend.
	wantsMore bool

	mu    sync.Mutex
	queue []stretch
	// wake and done are nil until a goroutine sends in the background.
	wake chan struct{}
	done chan error
	// ended says that wake has been closed.
	ended bool
}

// newReply retains the state until close.
func newReply(stream grpc.ServerStream, header *pb.StepHeader, state *state.State) *Reply {
	r := &Reply{stream: stream, state: state.Retain(), slots: header.GetReplySlots(), format: header.GetReplyFormat()}
	if len(r.slots) == 0 {
		r.slots = defaultReplySlots
	}
	r.packer = wire.NewPacker(r.format, r.send)
	return r
}

func (r *Reply) send(chunks []*pb.Chunk) error {
	return r.stream.SendMsg(r.packer.Response(&pb.StepResponse{Chunks: chunks, Returned: r.packer.Extent(), WantsMore: r.wantsMore}))
}

// share has chunks written to extents of shared memory. Plain numbers stay in their messages.
func (r *Reply) share(region *shm.Region, borrow func() (*pb.Extent, error)) {
	if !r.format.GetValues() {
		r.packer.Share(region.Bytes, borrow)
	}
}

// fits reports whether all that is queued can be sent in one message, with one extent.
func (r *Reply) fits(extent *pb.Extent) bool {
	budget := r.packer.Budget(extent)
	for _, s := range r.queue {
		t := &r.state.Tensors[s.tensor]
		for _, slot := range r.slots {
			if r.state.Has(t, slot) && !budget.Spend(t.Name, s.count*t.ElementSize()) {
				return false
			}
		}
	}
	return len(r.queue) > 0 && !r.format.GetValues()
}

// answersInPlace reports whether the answer to a chunk in shared memory is just the new parameters, in the same form.
func (r *Reply) answersInPlace(chunk *pb.Chunk) bool {
	isExtra := func(slot pb.Slot) bool {
		return slot != state.Parameters && (slot != state.Probe || r.state.Rule == optimizer.Nesterov)
	}
	return chunk.GetSlot() == state.Gradient && chunk.GetEncoding() == pb.DType_D_TYPE_UNSPECIFIED && len(chunk.GetValues()) == 0 &&
		slices.Contains(r.slots, state.Parameters) && !slices.ContainsFunc(r.slots, isExtra) &&
		r.format.GetEncoding() == pb.DType_D_TYPE_UNSPECIFIED && !r.format.GetValues() &&
		len(r.queue) == 0 && r.packer.CanPlace(int(chunk.GetShared().GetLength()))
}

// addInPlace notes that the new parameters of a piece lie where its gradient did.
func (r *Reply) addInPlace(p state.Piece, place *pb.Extent) error {
	return r.packer.Place(&pb.Chunk{Tensor: r.state.Tensors[p.Tensor].Name, Slot: state.Parameters, Offset: uint64(p.Offset), Shared: place})
}

// sendPlaced lets the client copy the last results out of shared memory while the disk is waited for, if they are all
// there and worth a message.
func (r *Reply) sendPlaced() {
	if len(r.queue) == 0 && r.packer.SharedBytes() >= wire.MaxChunkBytes {
		_ = r.packer.Flush() // A failure ends the stream, and sending the commit reports it.
		wire.Hurry()
	}
}

func (r *Reply) add(s stretch) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if n := len(r.queue); n > 0 && r.queue[n-1].tensor == s.tensor {
		r.queue[n-1].count += s.count
	} else {
		r.queue = append(r.queue, s)
	}
}

func (r *Reply) addUpdated(p state.Piece) {
	r.add(stretch{tensor: p.Tensor, offset: p.Offset, count: int64(len(p.Data)) / r.state.Tensors[p.Tensor].ElementSize()})
}

func (r *Reply) AddReplaced(indices []int) {
	for _, index := range indices {
		s := whole(r.state, index)
		s.known = true
		r.add(s)
	}
}

func (r *Reply) addAll() {
	for index := range r.state.Tensors {
		r.add(whole(r.state, index))
	}
}

func (r *Reply) started() bool { return r.wake != nil }

// sendInBackground has what is queued sent without waiting for it.
func (r *Reply) sendInBackground() {
	if !r.started() {
		r.wake, r.done = make(chan struct{}, 1), make(chan error, 1)
		state := r.state.Retain()
		go func() {
			defer state.Release()
			r.done <- r.sendUntilEnded()
		}()
	}
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *Reply) sendUntilEnded() error {
	for range r.wake {
		if err := r.packQueued(); err != nil {
			return err
		}
		if err := r.packer.Flush(); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reply) packQueued() error {
	r.mu.Lock()
	queue := r.queue
	r.queue = nil
	r.mu.Unlock()
	for _, s := range queue {
		if err := pack(r.packer, r.state, s, r.slots); err != nil {
			return err
		}
	}
	return nil
}

// commit sends what remains, and then the acknowledgement.
func (r *Reply) commit(commit *pb.Commit) (err error) {
	if r.started() {
		r.endBackground()
		err = <-r.done
	}
	if err == nil {
		err = r.packQueued()
	}
	if err == nil {
		commit.Groups, commit.TensorCount = r.state.DescribeGroups(), uint32(len(r.state.Tensors))
		err = r.packer.Finish(func(chunks []*pb.Chunk) error {
			return r.stream.SendMsg(r.packer.Response(&pb.StepResponse{Chunks: chunks, Returned: r.packer.Extent(), Commit: commit}))
		})
	}
	if err != nil {
		return unsent(err)
	}
	return nil
}

func unsent(cause error) error {
	return fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN, "the answer could not be sent: %v", cause)
}

func (r *Reply) endBackground() {
	if r.started() && !r.ended {
		r.ended = true
		close(r.wake)
	}
}

// Close does not wait for a send that is blocked, which ends with the stream.
func (r *Reply) Close() {
	r.mu.Lock()
	r.queue = nil
	r.mu.Unlock()
	r.endBackground()
	r.state.Release()
}

// PackWhole adds the given slots of every tensor of a state to a packer.
func PackWhole(packer *wire.Packer, held *state.State, slots []pb.Slot) error {
	for index := range held.Tensors {
		if err := pack(packer, held, whole(held, index), slots); err != nil {
			return err
		}
	}
	return nil
}
