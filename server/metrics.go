package server

import (
	"io/fs"
	"os"
	"strings"
	"sync/atomic"
	"time"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// dataSizeInterval keeps frequent scrapes from walking a large data directory every time.
const dataSizeInterval = 30 * time.Second

// metrics has no label for a session or a token: those are unbounded, and not for every reader.
type metrics struct {
	registry *prometheus.Registry
	grpc     *grpcprom.ServerMetrics

	steps, contributions, amendments prometheus.Observer
	sync                             prometheus.Observer
	receivedBytes, sentBytes         prometheus.Counter
	refusals, closedConnections      *prometheus.CounterVec
}

func newMetrics() *metrics {
	buckets := prometheus.ExponentialBuckets(50e-6, 2, 24) // Up to seven minutes.
	m := &metrics{
		registry: prometheus.NewRegistry(),
		grpc:     grpcprom.NewServerMetrics(grpcprom.WithServerHandlingTimeHistogram()),
	}
	m.registry.MustRegister(m.grpc, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(m.registry)
	steps := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "optstate_step_seconds", Help: "Time from a step's first message to its commit. A contribution's includes the wait for its round.", Buckets: buckets,
	}, []string{"kind"})
	m.steps, m.contributions, m.amendments = steps.WithLabelValues("step"), steps.WithLabelValues("contribution"), steps.WithLabelValues("amendment")
	m.sync = with.NewHistogram(prometheus.HistogramOpts{Name: "optstate_sync_seconds", Help: "Time to make a log record durable.", Buckets: buckets})
	m.receivedBytes = with.NewCounter(prometheus.CounterOpts{Name: "optstate_received_bytes_total", Help: "Bytes in gRPC messages received."})
	m.sentBytes = with.NewCounter(prometheus.CounterOpts{Name: "optstate_sent_bytes_total", Help: "Bytes in gRPC messages sent."})
	m.refusals = with.NewCounterVec(prometheus.CounterOpts{Name: "optstate_refusals_total", Help: "Failed calls, by the reason given to the client."}, []string{"reason"})
	m.closedConnections = with.NewCounterVec(prometheus.CounterOpts{
		Name: "optstate_closed_connections_total", Help: "Connections that the server refused or cut.",
	}, []string{"cause"})
	// A series that starts at zero shows its first increase.
	for reason := range reasonCodes {
		m.refusals.WithLabelValues(reasonName(reason))
	}
	for _, cause := range []string{"connections", "transfer_memory", "handshake"} {
		m.closedConnections.WithLabelValues(cause)
	}
	return m
}

func reasonName(reason pb.Reason) string { return strings.TrimPrefix(reason.String(), "REASON_") }

func (m *metrics) stepped(header *pb.StepHeader, began time.Time) {
	kind := m.steps
	if header.GetWorker() != "" {
		kind = m.contributions
	} else if header.GetAmend() {
		kind = m.amendments
	}
	kind.Observe(time.Since(began).Seconds())
}

func (m *metrics) synced(took time.Duration) { m.sync.Observe(took.Seconds()) }

// registerGauges adds the figures that are read from the server when it is scraped.
func (s *Server) registerGauges() {
	gauge := func(name, help string, read func() int64) {
		promauto.With(s.metrics.registry).NewGaugeFunc(prometheus.GaugeOpts{Name: "optstate_" + name, Help: help}, func() float64 { return float64(read()) })
	}
	gauge("memory_budget_bytes", "The memory that loaded sessions may take.", func() int64 { return s.config.MemoryBudget })
	gauge("session_memory_bytes", "The memory budget that loaded sessions hold.", func() int64 { return s.sessions.Usage().Bytes })
	gauge("loaded_sessions", "Sessions in memory.", func() int64 { return s.sessions.Usage().Loaded })
	gauge("transfer_backlog_bytes", "An upper estimate of the bytes received that no call has taken yet.", s.links.Backlog)
	gauge("open_connections", "Open connections from the network.", func() int64 { return int64(s.links.Open()) })
	gauge("open_streams", "Streams and other calls in progress.", func() int64 { return int64(s.calls.Open()) })
	promauto.With(s.metrics.registry).NewCounterFunc(prometheus.CounterOpts{
		Name: "optstate_unloaded_sessions_total", Help: "Idle sessions unloaded to stay within the memory budget.",
	}, func() float64 { return float64(s.sessions.Usage().Unloaded) })
	if s.certificates != nil {
		gauge("certificate_expiry_timestamp_seconds", "When the server's certificate ends.", func() int64 { return s.certificates.Expiry().Unix() })
	}
	if s.config.Data == "" {
		return
	}
	var dataBytes atomic.Int64
	walk := &rate.Sometimes{Interval: dataSizeInterval}
	gauge("data_bytes", "The size of the files in the data directory.", func() int64 {
		walk.Do(func() { dataBytes.Store(directorySize(s.config.Data)) })
		return dataBytes.Load()
	})
	if _, err := freeBytes(s.config.Data); err == nil {
		gauge("disk_free_bytes", "The space left for the data directory.", func() int64 {
			free, _ := freeBytes(s.config.Data) // A disk that has gone has none.
			return free
		})
	}
}

// directorySize passes over files that are pruned meanwhile.
func directorySize(dir string) (size int64) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				size += info.Size()
			}
		}
		return nil
	})
	return size
}
