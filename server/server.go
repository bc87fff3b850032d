// Package server is the optstate gRPC server, for embedding in a program.
//
//	srv, err := server.New(server.Config{Data: "./optstate-data"})
//	listener, err := server.Listen(server.DefaultAddress)
//	go srv.Serve(listener)
//	defer srv.Stop(ctx)
package server

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/test/bufconn"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/api"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/edge"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/store/local"
)

// DefaultAddress is on loopback, so that nothing beyond the machine reaches a server unasked.
const DefaultAddress = "127.0.0.1:7420"

// maxGrace bounds Stop's wait for calls in progress, whatever its context allows.
const maxGrace = 10 * time.Second

// ErrInUse is the error for a data directory that another server has.
var ErrInUse = local.ErrInUse

// Server serves the sessions of one store, with gRPC health checks and reflection.
type Server struct {
	config   Config
	grpc     *grpc.Server
	health   *health.Server
	sessions *registry.Registry
	peers    *api.Peers
	edge     *edge.Edge
	// inProcess returns the listener behind Connect.
	inProcess func() *bufconn.Listener
	// stopping is closed when Stop begins.
	stopping chan struct{}

	stopOnce sync.Once
	stopErr  error
}

// New opens the store. Sessions are recovered from it as they are asked for.
func New(config Config) (*Server, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	s := &Server{config: config, health: health.NewServer(), stopping: make(chan struct{})}
	s.peers = api.NewPeers(config.Placement, config.peerTLS())
	s.edge, err = edge.New(config.forEdge(s.stopping))
	if err != nil {
		return nil, err
	}
	if config.Store == nil {
		config.Store, err = local.Open(config.Data)
		if err != nil {
			s.edge.Close()
			return nil, err
		}
		s.config.Store = config.Store
	}
	s.sessions = registry.New(registry.Options{
		Options: committer.Options{
			Store: config.Store, Logger: config.Logger, SnapshotBytes: config.SnapshotBytes,
			SnapshotRecords: config.SnapshotRecords, Synced: s.edge.Synced,
		},
		Scratch: scratch.New(config.Data, config.RoundMemory), MemoryBudget: config.MemoryBudget,
		MaxSessionBytes: config.MaxSessionBytes,
		MaxTensors:      config.MaxTensors, MaxWait: config.StallTimeout / 12, Placement: config.Placement,
	})
	s.grpc = grpc.NewServer(s.edge.ServerOptions()...)
	pb.RegisterOptimizerServiceServer(s.grpc, api.New(s.sessions, s.peers, s.stopping, s.edge.Stepped))
	healthpb.RegisterHealthServer(s.grpc, s.health)
	s.health.SetServingStatus(pb.OptimizerService_ServiceDesc.ServiceName, healthpb.HealthCheckResponse_SERVING)
	reflection.Register(s.grpc)
	s.edge.Observe(s.grpc, s.sessions)
	s.inProcess = sync.OnceValue(s.serveInProcess)
	return s, nil
}

// Serve accepts connections until Stop, and then returns nil. It may be called for several listeners. It closes
// and refuses one that fails [Config.CheckAddress].
func (s *Server) Serve(listener net.Listener) error {
	if err := s.config.CheckAddress(listener.Addr()); err != nil {
		return errors.Join(err, listener.Close())
	}
	if err := s.edge.AdmitUsers(listener); err != nil {
		return errors.Join(err, listener.Close())
	}
	if err := s.grpc.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Save stores the steps that sessions with checkpoint durability have only in memory. It logs what fails.
func (s *Server) Save() { s.sessions.Save() }

// Stop ends idle streams at once, and gives calls in progress until ctx is done, or ten seconds, to finish.
// Then it saves what is unsaved and closes the store, however long that takes.
func (s *Server) Stop(ctx context.Context) error {
	s.stopOnce.Do(func() {
		s.health.Shutdown()
		if s.config.Placement != nil {
			s.config.Placement.Drain()
			defer func() { s.stopErr = errors.Join(s.stopErr, s.config.Placement.Close()) }()
		}
		defer s.peers.Close()
		close(s.stopping)
		ctx, cancel := context.WithTimeout(ctx, maxGrace)
		defer cancel()
		defer context.AfterFunc(ctx, s.grpc.Stop)()
		s.grpc.GracefulStop()
		s.edge.Close()
		s.stopErr = errors.Join(s.sessions.Close(), s.config.Store.Close())
	})
	return s.stopErr
}

// Listen listens on HOST:PORT, or on unix:PATH. A Unix socket is private to the user, and replaces one that a
// dead server left behind.
func Listen(address string) (net.Listener, error) { return edge.Listen(address) }

// TLSConfig returns the server's TLS settings for another listener, or nil if it has none.
func (s *Server) TLSConfig() *tls.Config { return s.edge.TLSConfig() }

// Authenticate returns nil if a token is valid, or if the server asks for none. Otherwise it returns a gRPC status.
func (s *Server) Authenticate(token string) error { return s.edge.Authenticate(token) }

// Guard makes a handler, such as the page, refuse the users of this machine that the server refuses.
func (s *Server) Guard(next http.Handler) http.Handler { return s.edge.Guard(next) }

// Metrics returns the server's metrics, and those of the process.
func (s *Server) Metrics() prometheus.Gatherer { return s.edge.Metrics() }

// Monitoring returns handlers by their patterns for an [http.ServeMux]. The probes need no token, and the
// metrics need one that covers all sessions.
func (s *Server) Monitoring() map[string]http.Handler { return s.edge.Monitoring() }
