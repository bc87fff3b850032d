package stepio

import (
	"slices"

	"google.golang.org/grpc/peer"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// regionBytes does not grow with the model: a step passes through the region piece by piece.
const regionBytes = 16 << 20

var errBadLoan = fault.Invalid("a message must lend at least %d bytes of the stream's shared memory "+
	"if, and only if, its step's first does", wire.MinExtent)

// sharedMemory carries values in a region that the client maps too. Each message lends an extent of it, in which
// the answer comes back. Only the stream's own goroutine touches it.
type sharedMemory struct {
	in     *Stream
	region *shm.Region
	// loan is the extent that was lent last, until it is used or returned.
	loan *pb.Extent
}

// extent is where a chunk lies in the region.
type extent struct {
	bytes []byte
	place *pb.Extent
}

func isBareLoan(message *pb.StepRequest) bool {
	return message.GetLend() != nil && message.GetHeader() == nil && len(message.GetChunks()) == 0
}

// offer answers a request for shared memory. Where there is none to give, the client goes on with the stream.
func (s *sharedMemory) offer() error {
	message := s.in.message.Message
	if s.region != nil || message.GetHeader() != nil || len(message.GetChunks()) > 0 {
		return fault.Invalid("ask for shared memory once on a stream, in a message of its own")
	}
	offer := &pb.SharedOffer{}
	client, _ := peer.FromContext(s.in.call.Context())
	if client != nil && client.LocalAddr != nil && client.LocalAddr.Network() == "unix" {
		s.region, offer.Socket, _ = shm.Offer(regionBytes)
	}
	return s.in.call.SendMsg(&pb.StepResponse{Offer: offer})
}

func (s *sharedMemory) acceptLoan() error {
	loan := s.in.message.Message.GetLend()
	if _, inside := s.region.Slice(loan.GetOffset(), loan.GetLength()); !inside || loan.GetLength() < wire.MinExtent {
		return errBadLoan
	}
	s.loan = loan
	return nil
}

// unpack reads each chunk only once, into private memory, so whatever the client writes meanwhile, the log and the
// state get the same bytes. For a chunk that can be answered in place, that reading is left to the update.
func (s *sharedMemory) unpack(out *Reply, take takeFunc) error {
	if err := s.acceptLoan(); err != nil {
		return err
	}
	mayOverwrite := out != nil && lieInOrder(s.in.message.Message)
	var private *[]byte
	defer func() { bufpool.Put(private) }()
	for _, chunk := range s.in.message.Message.GetChunks() {
		var inPlace *extent
		if place := chunk.GetShared(); place != nil {
			data, inside := s.region.Slice(place.GetOffset(), place.GetLength())
			if !inside || len(data) > wire.MaxChunkBytes || len(chunk.GetData()) > 0 {
				return fault.Invalid("tensor %.600q: a chunk in shared memory must lie inside it, "+
					"have at most 1 MiB, and have no data", chunk.GetTensor())
			}
			bufpool.Put(private)
			private = bufpool.Get(len(data))
			if mayOverwrite && len(data) > 0 && answersInPlace(out, chunk) {
				inPlace = &extent{data, place}
			} else {
				copy(*private, data)
			}
			chunk.Data, chunk.Shared = *private, nil
		}
		if err := take(chunk, inPlace); err != nil {
			return err
		}
	}
	return nil
}

// answersInPlace reports whether the answer to a chunk is just the new parameters, in the same form.
func answersInPlace(out *Reply, chunk *pb.Chunk) bool {
	// A stored slot counts even if it is absent, since this update may be the first to write it.
	isExtra := func(slot pb.Slot) bool {
		return slot != state.Parameters && (slot != state.Probe || out.state.Rule.Probes())
	}
	const plain = pb.DType_D_TYPE_UNSPECIFIED
	return chunk.GetSlot() == state.Gradient && chunk.GetEncoding() == plain && len(chunk.GetValues()) == 0 &&
		slices.Contains(out.slots, state.Parameters) && !slices.ContainsFunc(out.slots, isExtra) &&
		out.format.GetEncoding() == plain && !out.format.GetValues() &&
		len(out.queue) == 0 && out.packer.CanPlace(int(chunk.GetShared().GetLength()))
}

// lieInOrder reports whether a message's chunks follow one another in its loan, so that the answer to one cannot
// overwrite another.
func lieInOrder(message *pb.StepRequest) bool {
	loan := message.GetLend()
	end := uint64(loan.GetOffset())
	for _, chunk := range message.GetChunks() {
		if place := chunk.GetShared(); place.GetLength() > 0 {
			if uint64(place.GetOffset()) < end {
				return false
			}
			end = uint64(place.GetOffset()) + uint64(place.GetLength())
		}
	}
	return end <= uint64(loan.GetOffset())+uint64(loan.GetLength())
}

// keepUp gives back the extent of a message that was not the step's last, with the results so far if they fit.
func (s *sharedMemory) keepUp(out *Reply, more bool) error {
	if !more {
		return nil
	}
	if out != nil && s.holdsQueue(out) {
		if err := out.packQueued(); err != nil {
			return err
		}
	}
	if s.loan == nil { // It holds results.
		return out.packer.Flush()
	}
	return s.in.call.SendMsg(&pb.StepResponse{Returned: s.loan})
}

// holdsQueue reports whether all that is queued can be sent in one message, with the loan.
func (s *sharedMemory) holdsQueue(out *Reply) bool {
	budget := out.packer.Budget(s.loan)
	for _, queued := range out.queue {
		t := &out.state.Tensors[queued.tensor]
		for _, slot := range out.slots {
			if out.state.Has(t, slot) && !budget.Spend(t.Name, queued.count*t.ElementSize()) {
				return false
			}
		}
	}
	return len(out.queue) > 0 && !out.format.GetValues()
}

func (s *sharedMemory) attach(out *Reply) {
	out.needsLoans = true
	// Without a region the first message is refused, and plain numbers stay in their messages.
	if s.region != nil && !out.format.GetValues() {
		out.packer.Share(s.region.Bytes, s.borrow)
	}
}

// borrow returns an extent for the answer: the last message's, and after that those that the client lends alone.
func (s *sharedMemory) borrow() (*pb.Extent, error) {
	if s.loan == nil {
		if err := s.in.receive(); err != nil {
			return nil, err
		}
		if !isBareLoan(s.in.message.Message) {
			return nil, fault.Invalid("the answer wants more shared memory, and something else came")
		}
		if err := s.acceptLoan(); err != nil {
			return nil, err
		}
	}
	loan := s.loan
	s.loan = nil
	return loan, nil
}
