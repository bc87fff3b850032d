// Package server is the optstate gRPC server, for embedding in a program.
//
//	srv, err := server.New(server.Config{Data: "./optstate-data"})
//	listener, err := server.Listen(server.DefaultAddress)
//	go srv.Serve(listener)
//	defer srv.Stop(ctx)
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/test/bufconn"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
)

const (
	defaultStallTimeout    = time.Minute
	defaultMinTransferRate = 8 << 10
	defaultMaxTensors      = 1 << 16
	// One token's half of these lets 4096 workers each have a stream and a call open.
	defaultMaxStreams     = 1 << 14
	defaultMaxRequestRate = 10_000
	// logsPerSecond keeps refused clients from filling the disk with the log of their refusals.
	logsPerSecond = 100
	// maxGrace bounds Stop's wait for calls in progress, whatever its context allows.
	maxGrace = 10 * time.Second
)

// Config says where a server keeps its sessions and how much they may take. A zero field means its default.
type Config struct {
	// Data is the data directory. It is created if need be, and locked while the server runs.
	Data string
	// Store, if set, holds the sessions in place of Data, and Stop closes it.
	Store store.Store
	// Placement, if set, makes the server one of a fleet that shares Store. Stop closes it.
	Placement placement.Placement
	// PeerTLS is for calls to the fleet's other nodes. If TLS is set, it is by default the system's roots.
	PeerTLS *tls.Config
	// Logger is slog.Default() by default.
	Logger *slog.Logger

	// Tokens names a token file, as package access describes it. If set, calls need one of its tokens.
	Tokens string
	// TLS, if set, applies to every listener but Unix sockets.
	TLS access.TLSFiles
	// Insecure allows serving beyond loopback without TLS or without authentication.
	Insecure bool

	// MemoryBudget bounds the memory of loaded sessions, each counted as twice its state. Idle sessions are
	// unloaded to stay within it. By default it is half of the machine's or the container's memory.
	MemoryBudget int64
	// MaxSessionBytes bounds one session's state. By default it is what MemoryBudget can hold.
	MaxSessionBytes int64
	// RoundMemory bounds the memory of workers' contributions, beyond which they wait on disk. By default it is
	// a quarter of MemoryBudget, and comes on top of it.
	RoundMemory int64
	// StallTimeout ends a stream that has stopped in the middle of a request or an answer. A stream may rest
	// between steps for any time. By default it is one minute.
	StallTimeout time.Duration
	// MinTransferRate ends a request or an answer that has fallen StallTimeout behind this many bytes a second.
	// By default it is 8 KiB.
	MinTransferRate int64
	// TransferMemory bounds the bytes that have been received and wait for a handler. Past it, the connections
	// that hold them are closed. By default it is a quarter of MemoryBudget and at least 256 MiB, on top of it.
	TransferMemory int64
	// MaxTensors bounds the tensors in one session. By default it is 65536.
	MaxTensors int
	// MaxConnections bounds connections from the network, of which one address gets half. By default it is one
	// for each MiB of MemoryBudget, from 256 to 16384.
	MaxConnections int
	// MaxStreams bounds streams and other calls in progress, of which one token gets half, or one address if
	// there are no tokens. By default it is 16384.
	MaxStreams int
	// MaxRequestRate bounds the calls that one such client begins in a second. Steps on an open stream are not
	// calls. By default it is 10000.
	MaxRequestRate int

	// SnapshotBytes and SnapshotRecords bound the log that a restart replays. By default a snapshot is taken
	// after 4096 records, or after the larger of 256 MiB and four times the state.
	SnapshotBytes   int64
	SnapshotRecords int
}

func (c Config) withDefaults() (Config, error) {
	if min(c.MemoryBudget, c.MaxSessionBytes, c.RoundMemory, int64(c.StallTimeout), c.SnapshotBytes, int64(c.SnapshotRecords),
		c.MinTransferRate, c.TransferMemory, int64(min(c.MaxTensors, c.MaxConnections, c.MaxStreams, c.MaxRequestRate))) < 0 {
		return c, errors.New("a size, count or time in the server's configuration is negative")
	}
	if c.Data == "" && c.Store == nil {
		return c, errors.New("the server needs a data directory")
	}
	if c.Placement != nil && c.Store == nil {
		return c, errors.New("the nodes of a fleet need a store that they share, and a data directory is not one")
	}
	if c.MemoryBudget == 0 {
		memory, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
		if err != nil {
			return c, fmt.Errorf("cannot tell how much memory there is, so set a memory budget: %w", err)
		}
		c.MemoryBudget = int64(memory / 2)
	}
	c.MaxSessionBytes = cmp.Or(c.MaxSessionBytes, c.MemoryBudget/2)
	c.RoundMemory = cmp.Or(c.RoundMemory, c.MemoryBudget/4)
	c.StallTimeout = cmp.Or(c.StallTimeout, defaultStallTimeout)
	c.MinTransferRate = cmp.Or(c.MinTransferRate, defaultMinTransferRate)
	c.TransferMemory = cmp.Or(c.TransferMemory, max(c.MemoryBudget/4, 256<<20))
	c.MaxTensors = cmp.Or(c.MaxTensors, defaultMaxTensors)
	c.MaxConnections = cmp.Or(c.MaxConnections, int(min(max(c.MemoryBudget>>20, 256), 1<<14)))
	c.MaxStreams = cmp.Or(c.MaxStreams, defaultMaxStreams)
	c.MaxRequestRate = cmp.Or(c.MaxRequestRate, defaultMaxRequestRate)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

// Server serves the sessions of one store, with gRPC health checks and reflection.
type Server struct {
	config   Config
	grpc     *grpc.Server
	health   *health.Server
	sessions *registry.Registry
	peers    *peers
	// keyring and certificates are nil if the configuration has no tokens or no TLS.
	keyring      *access.Keyring
	certificates *access.Certificates
	calls        *limit.Calls
	links        *limit.Links
	metrics      *metrics
	logBudget    *rate.Limiter
	// inProcess returns the listener behind Connect.
	inProcess func() *bufconn.Listener
	// stopping is closed when Stop begins.
	stopping chan struct{}
	// streams counts the handlers that run apart from their gRPC calls.
	streams sync.WaitGroup

	stopOnce sync.Once
	stopErr  error
}

// New opens the store. Sessions are recovered from it as they are asked for.
func New(config Config) (*Server, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	s := &Server{
		config: config, health: health.NewServer(), stopping: make(chan struct{}), metrics: newMetrics(), peers: newPeers(config),
		calls: limit.NewCalls(config.MaxStreams, config.MaxRequestRate), logBudget: rate.NewLimiter(logsPerSecond, logsPerSecond),
	}
	s.links = limit.NewLinks(config.MaxConnections, config.TransferMemory, s.connectionClosed)
	if err := s.loadCredentials(); err != nil {
		return nil, err
	}
	if config.Store == nil {
		if config.Store, err = local.Open(config.Data); err != nil {
			s.keyring.Close()
			return nil, err
		}
		s.config.Store = config.Store
	}
	s.sessions = registry.New(registry.Options{
		Options: history.Options{
			Store: config.Store, Logger: config.Logger, SnapshotBytes: config.SnapshotBytes, SnapshotRecords: config.SnapshotRecords, Synced: s.metrics.synced,
		},
		Scratch: scratch.New(config.Data, config.RoundMemory), MemoryBudget: config.MemoryBudget, MaxSessionBytes: config.MaxSessionBytes,
		MaxTensors: config.MaxTensors, Placement: config.Placement,
	})
	s.grpc = grpc.NewServer(append(slices.Concat(wire.ServerOptions(), s.transportOptions(), s.interceptors()), grpc.WaitForHandlers(true))...)
	pb.RegisterOptimizerServiceServer(s.grpc, &service{sessions: s.sessions, peers: s.peers, stopping: s.stopping, metrics: s.metrics})
	healthpb.RegisterHealthServer(s.grpc, s.health)
	s.health.SetServingStatus(pb.OptimizerService_ServiceDesc.ServiceName, healthpb.HealthCheckResponse_SERVING)
	reflection.Register(s.grpc)
	s.metrics.grpc.InitializeMetrics(s.grpc)
	s.registerGauges()
	s.inProcess = sync.OnceValue(s.serveInProcess)
	return s, nil
}

// Serve accepts connections until Stop, and then returns nil. It may be called for several listeners. It closes
// and refuses one that fails [Config.CheckAddress].
func (s *Server) Serve(listener net.Listener) error {
	if err := s.config.CheckAddress(listener.Addr()); err != nil {
		return errors.Join(err, listener.Close())
	}
	if err := s.grpc.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Stop ends idle streams at once, and gives calls in progress until ctx is done, or ten seconds, to finish.
// Then it saves what is unsaved and closes the store, however long that takes.
func (s *Server) Stop(ctx context.Context) error {
	s.stopOnce.Do(func() {
		s.health.Shutdown()
		if s.config.Placement != nil {
			s.config.Placement.Drain()
			defer func() { s.stopErr = errors.Join(s.stopErr, s.config.Placement.Close()) }()
		}
		defer s.peers.close()
		close(s.stopping)
		ctx, cancel := context.WithTimeout(ctx, maxGrace)
		defer cancel()
		defer context.AfterFunc(ctx, s.grpc.Stop)()
		s.grpc.GracefulStop()
		s.streams.Wait()
		s.keyring.Close()
		s.stopErr = errors.Join(s.sessions.Close(), s.config.Store.Close())
	})
	return s.stopErr
}
