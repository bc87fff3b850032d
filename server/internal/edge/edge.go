// Package edge is what stands between the network and the handlers: listeners, TLS, tokens, limits and metrics.
package edge

import (
	"log/slog"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/api"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/placement"
)

// logsPerSecond keeps refused clients from filling the disk with the log of their refusals.
const logsPerSecond = 100

// Config is the edge's part of the server's configuration, which describes the fields.
type Config struct {
	Data      string
	Placement placement.Placement
	Logger    *slog.Logger
	// Stopping is closed when the server begins to stop.
	Stopping <-chan struct{}

	Tokens     string
	TLS        access.TLSFiles
	Insecure   bool
	AllowUsers []string

	StallTimeout                               time.Duration
	MinTransferRate, TransferMemory            int64
	MaxConnections, MaxStreams, MaxRequestRate int
}

// Edge admits connections and calls.
type Edge struct {
	config Config
	// keyring and certificates are nil if the configuration has no tokens or no TLS.
	keyring      *access.Keyring
	certificates *access.Certificates
	// users is nil if the server does not ask whose a connection is.
	users     *access.Users
	calls     *limit.Calls
	links     *limit.Links
	quotas    *limit.Quotas
	guards    *limit.Guards
	metrics   *metrics
	logBudget *rate.Limiter
}

// New loads the tokens and certificates.
func New(config Config) (*Edge, error) {
	e := &Edge{
		config: config,
		calls:  limit.NewCalls(config.MaxStreams, config.MaxRequestRate),
		guards: &limit.Guards{
			StallTimeout: config.StallTimeout, MinTransferRate: config.MinTransferRate, Stopping: config.Stopping,
		},
		metrics:   newMetrics(),
		logBudget: rate.NewLimiter(logsPerSecond, logsPerSecond),
	}
	e.links = limit.NewLinks(config.MaxConnections, config.TransferMemory, e.connectionClosed)
	return e, e.loadCredentials()
}

// ServerOptions puts the edge in front of a gRPC server.
func (e *Edge) ServerOptions() []grpc.ServerOption {
	return slices.Concat(wire.ServerOptions(), e.transportOptions(), e.interceptors(),
		[]grpc.ServerOption{grpc.WaitForHandlers(true)})
}

// Observe gives the metrics and the quotas a server's methods and sessions. It must come before the first call.
func (e *Edge) Observe(server *grpc.Server, sessions *registry.Registry) {
	e.metrics.grpc.InitializeMetrics(server)
	e.registerGauges(sessions)
	e.quotas = limit.NewQuotas(sessions.Store)
	e.metrics.registry.MustRegister(quotaCollector{e})
}

// Close waits for the handlers, once the gRPC server has stopped.
func (e *Edge) Close() {
	e.guards.Wait()
	e.keyring.Close()
}

func (e *Edge) toStatus(err error) error {
	return api.Status(err, e.config.Logger, func(reason pb.Reason) {
		e.metrics.refusals.WithLabelValues(api.ReasonName(reason)).Inc()
	})
}
