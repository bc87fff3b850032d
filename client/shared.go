package client

import (
	"errors"
	"io"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/shm"
)

const (
	// sharedBytes is the size of step from which shared memory is worth setting up.
	sharedBytes = 64 << 10
	// A step passes through a few extents again and again, which therefore stay in the cache.
	extentBytes = 2 << 20
	extents     = 4
	// A round's workers send at the same time, so each takes less of the cache.
	workerExtents, workerExtentBytes = 2, 1 << 20
)

// share asks for the stream's shared memory, once. Where there is none to be had, steps use the stream.
func (t *stepStream) share() error {
	if t.asked {
		return nil
	}
	t.asked = true
	_ = t.stream.SendMsg(&pb.StepRequest{Share: true}) // A failure ends the stream, and receiving reports why.
	answer, err := t.receivePart(nil, nil, nil)
	if socket := answer.GetOffer().GetSocket(); socket != "" {
		t.region, _ = shm.Fetch(socket, extents*extentBytes) // Another user or namespace is refused.
	}
	return err
}

// exchangeShared is exchange with the values in shared memory. The server answers each message at once, so
// one goroutine both fills extents and empties those that come back.
func (t *stepStream) exchangeShared(r *stepRequest, answer *mirror, onWait func(*Round)) (*Commit, error) {
	var free []*pb.Extent
	count, length := uint32(extents), uint32(extentBytes)
	if r.header.GetWorker() != "" {
		count, length = workerExtents, workerExtentBytes
	}
	for i := range count {
		free = append(free, &pb.Extent{Offset: (count - 1 - i) * extentBytes, Length: length})
	}
	receive := func() (*pb.StepResponse, error) {
		part, err := t.receivePart(r, answer, onWait)
		if returned := part.GetReturned(); returned != nil {
			_, inside := t.region.Slice(returned.GetOffset(), returned.GetLength())
			if !inside || returned.GetLength() != length {
				return nil, badReply("the server returned shared memory that it was not lent")
			}
			free = append(free, returned)
		}
		return part, err
	}
	err := t.pack(r, func() (extent *pb.Extent, err error) {
		for len(free) == 0 && err == nil {
			_, err = receive()
		}
		if err == nil {
			extent, free = free[len(free)-1], free[:len(free)-1]
		}
		return extent, err
	})
	r.delivered = err == nil
	if err != nil && !errors.Is(err, io.EOF) { // After a failed send, receiving reports why.
		return nil, err
	}
	for {
		part, err := receive()
		if err != nil || part.GetCommit() != nil {
			return part.GetCommit(), err
		}
		for ; part.GetWantsMore() && len(free) > 0; free = free[:len(free)-1] {
			_ = t.stream.SendMsg(&pb.StepRequest{Lend: free[len(free)-1]}) // Likewise.
		}
	}
}
