// Package saveio moves the values of saves between a client and the parts, on a gRPC stream or through the client's
// shared memory. Handlers need not know which.
package saveio

import (
	"context"

	"google.golang.org/grpc/peer"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/server/internal/fault"
)

// clientMemory is what a stream's client has lent it.
type clientMemory struct{ loan *shm.Loan }

// ask gives up any earlier memory, and says where to hand over new. Where none can be taken, it names no socket.
func (m *clientMemory) ask(ctx context.Context, writable bool) *pb.MemorySocket {
	m.close()
	socket := &pb.MemorySocket{}
	client, _ := peer.FromContext(ctx)
	if client != nil && client.LocalAddr != nil && client.LocalAddr.Network() == "unix" {
		m.loan, socket.Name, _ = shm.Borrow(writable)
	}
	return socket
}

func (m *clientMemory) close() {
	m.loan.Close()
	m.loan = nil
}

// holding returns the region, if a tensor's bytes lie inside it.
func (m *clientMemory) holding(tensor string, offset uint64, bytes int64) (*shm.Region, error) {
	region := m.loan.Region()
	if region == nil {
		return nil, fault.Invalid("tensor %.600q is said to be in shared memory, but this stream was handed none",
			tensor)
	}
	if !region.Holds(offset, bytes) {
		return nil, fault.Invalid("the %d bytes of tensor %.600q at offset %d do not fit the %d of shared memory",
			bytes, tensor, offset, region.Size)
	}
	return region, nil
}
