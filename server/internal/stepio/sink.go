package stepio

import (
	"sync"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

var defaultReplySlots = []pb.Slot{state.Parameters, state.Probe}

// Reply is the sending side of one step. It queues ranges, not bytes, so a client that reads slowly or late
// neither holds up receiving nor costs memory.
type Reply struct {
	in     *Stream
	state  *state.State
	slots  []pb.Slot
	format *pb.Format
	packer *wire.Packer
	// needsLoans says that the answer goes into memory that the client lends, and wantsMore that it has to lend more.
	needsLoans, wantsMore bool

	mu    sync.Mutex
	queue []stretch
	// wake and done are nil until a goroutine sends in the background.
	wake chan struct{}
	done chan error
	// ended says that wake has been closed.
	ended bool
}

// NewReply begins the answer to the current step. It retains the state until Close.
func (in *Stream) NewReply(state *state.State) *Reply {
	r := &Reply{in: in, state: state.Retain(), slots: in.header.GetReplySlots(), format: in.header.GetReplyFormat()}
	if len(r.slots) == 0 {
		r.slots = defaultReplySlots
	}
	r.packer = wire.NewPacker(r.format, func(chunks []*pb.Chunk) error {
		return r.send(&pb.StepResponse{Chunks: chunks, WantsMore: r.wantsMore})
	})
	in.carrier.attach(r)
	return r
}

// ReplyWithAll answers the current step with a whole state.
func (in *Stream) ReplyWithAll(state *state.State, commit *pb.Commit) error {
	out := in.NewReply(state)
	defer out.Close()
	out.addAll()
	return in.Answer(out, commit)
}

// SendEarly lets the client take the last results while the step is being made durable, if they are all packed and
// worth a message.
func (in *Stream) SendEarly(out *Reply) {
	if out.needsLoans && len(out.queue) == 0 && out.packer.SharedBytes() >= wire.MaxChunkBytes {
		_ = out.packer.Flush() // A failure ends the stream, and sending the commit reports it.
	}
}

// Answer sends what remains of a reply, and then the acknowledgement.
func (in *Stream) Answer(out *Reply, commit *pb.Commit) error {
	out.beginAnswer()
	if out.sendsInBackground() {
		out.endBackground()
		if err := <-out.done; err != nil {
			return unsent(err)
		}
	}
	if err := out.packQueued(); err != nil {
		return unsent(err)
	}
	commit.Groups, commit.TensorCount = out.state.SharedGroups(), uint32(len(out.state.Tensors))
	return unsent(out.packer.Finish(func(chunks []*pb.Chunk) error {
		return out.send(&pb.StepResponse{Chunks: chunks, Commit: commit})
	}))
}

func unsent(cause error) error {
	if cause == nil {
		return nil
	}
	return fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN, "the answer could not be sent: %v", cause)
}

func (r *Reply) beginAnswer() {
	r.in.guard.Answering()
	if r.needsLoans { // Otherwise a goroutine may be reading wantsMore.
		r.wantsMore = true
	}
}

func (r *Reply) send(response *pb.StepResponse) error {
	response.Returned = r.packer.Extent()
	return r.in.call.SendMsg(r.packer.Response(response))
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

func (r *Reply) addUpdated(p state.Piece, inPlace *extent) error {
	t := &r.state.Tensors[p.Tensor]
	if inPlace != nil {
		return r.packer.Place(&pb.Chunk{
			Tensor: t.Name, Slot: state.Parameters, Offset: uint64(p.Offset), Shared: inPlace.place,
		})
	}
	r.add(stretch{tensor: p.Tensor, offset: p.Offset, count: int64(len(p.Data)) / t.ElementSize()})
	return nil
}

// AddReplaced adds the tensors that changed with no gradient.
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

func (r *Reply) sendsInBackground() bool { return r.wake != nil }

// sendInBackground has what is queued sent without waiting for it.
func (r *Reply) sendInBackground() {
	if !r.sendsInBackground() {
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

func (r *Reply) endBackground() {
	if r.sendsInBackground() && !r.ended {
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
