package stepio

import (
	"google.golang.org/grpc/peer"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
)

// regionBytes does not grow with the model: a step passes through the region piece by piece.
const regionBytes = 16 << 20

// sharedMemory is a Step stream's region. Only the stream's own goroutine touches it.
type sharedMemory struct {
	region *shm.Region
	// inUse says that the current step is answered in the extents that it lends.
	inUse bool
	// loan is the extent that was lent last, until it is used or returned.
	loan *pb.Extent
}

func (s *sharedMemory) close() { s.region.Close() }

func isBareLoan(message *pb.StepRequest) bool {
	return message.GetLend() != nil && message.GetHeader() == nil && len(message.GetChunks()) == 0
}

// offer answers a request for shared memory. Where there is none to give, the client goes on with the stream.
func (in *Stream) offer() error {
	if message := in.message.Message; in.shared.region != nil || message.GetHeader() != nil || len(message.GetChunks()) > 0 {
		return fault.Invalid("ask for shared memory once on a stream, in a message of its own")
	}
	offer := &pb.SharedOffer{}
	if client, _ := peer.FromContext(in.ctx); client != nil && client.LocalAddr != nil && client.LocalAddr.Network() == "unix" {
		in.shared.region, offer.Socket, _ = shm.Offer(regionBytes)
	}
	return in.stream.SendMsg(&pb.StepResponse{Offer: offer})
}

func (s *sharedMemory) accept(loan *pb.Extent) error {
	if _, inside := s.region.Slice(loan.GetOffset(), loan.GetLength()); !inside || loan.GetLength() < wire.MinExtent || !s.inUse {
		return fault.Invalid("a message must lend at least %d bytes of the stream's shared memory if, and only if, its step's first does", wire.MinExtent)
	}
	s.loan = loan
	return nil
}

// sharedChunk is where a chunk's values lie, while they have yet to be moved to its Data.
type sharedChunk struct {
	bytes []byte
	place *pb.Extent
}

// eachChunk visits a message's chunks. One in shared memory is read only once, into private memory, so whatever the
// client writes there meanwhile, the log and the state get the same bytes. If the reply, which may be nil, can answer
// it in place, that reading is left to the update.
func (s *sharedMemory) eachChunk(message *pb.StepRequest, out *Reply, visit func(*pb.Chunk, sharedChunk) error) error {
	if s.inUse || message.GetLend() != nil {
		if err := s.accept(message.GetLend()); err != nil {
			return err
		}
	}
	mayOverwrite := s.inUse && out != nil && lieInOrder(message)
	var private *[]byte
	defer func() { bufpool.Put(private) }()
	for _, chunk := range message.GetChunks() {
		var unread sharedChunk
		if extent := chunk.GetShared(); extent != nil && s.inUse {
			data, inside := s.region.Slice(extent.GetOffset(), extent.GetLength())
			if !inside || len(data) > wire.MaxChunkBytes || len(chunk.GetData()) > 0 {
				return fault.Invalid("tensor %.600q: a chunk in shared memory must lie inside it, have at most 1 MiB, and have no data", chunk.GetTensor())
			}
			bufpool.Put(private)
			private = bufpool.Get(len(data))
			if mayOverwrite && len(data) > 0 && out.answersInPlace(chunk) {
				unread = sharedChunk{data, extent}
			} else {
				kernel.Copy(*private, data)
			}
			chunk.Data, chunk.Shared = *private, nil
		}
		if err := visit(chunk, unread); err != nil {
			return err
		}
	}
	return nil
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

// returnLoan gives back the extent of a message that was not the step's last, with the results so far if they fit.
func (in *Stream) returnLoan(out *Reply) error {
	defer wire.Hurry()
	if out != nil && out.fits(in.shared.loan) {
		if err := out.packQueued(); err != nil {
			return err
		}
	}
	if in.shared.loan == nil { // It holds results.
		return out.packer.Flush()
	}
	return in.stream.SendMsg(&pb.StepResponse{Returned: in.shared.loan})
}

// borrow returns an extent for the answer: the last message's, and after that those that the client lends alone.
func (in *Stream) borrow() (*pb.Extent, error) {
	if in.shared.loan == nil {
		if err := in.receive(); err != nil {
			return nil, err
		}
		if !isBareLoan(in.message.Message) {
			return nil, fault.Invalid("the answer wants more shared memory, and something else came")
		}
		if err := in.shared.accept(in.message.Message.GetLend()); err != nil {
			return nil, err
		}
	}
	loan := in.shared.loan
	in.shared.loan = nil
	return loan, nil
}
