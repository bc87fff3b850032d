// Package api holds the handlers of the optimizer service, and maps their errors to gRPC statuses.
package api

import (
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/registry"
)

// Service implements the API. Its methods return plain errors, which Status maps.
type Service struct {
	pb.UnimplementedOptimizerServiceServer
	sessions *registry.Registry
	tickets  tickets
	peers    *Peers
	stopping <-chan struct{}
	stepped  func(header *pb.StepHeader, began time.Time)
}

// New serves the sessions of a registry. Stopping is closed when the server begins to stop, and stepped is told of
// each step that succeeds.
func New(
	sessions *registry.Registry, peers *Peers, stopping <-chan struct{}, stepped func(*pb.StepHeader, time.Time),
) *Service {
	return &Service{sessions: sessions, peers: peers, stopping: stopping, stepped: stepped}
}
