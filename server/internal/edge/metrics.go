package edge

import (
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	grpcprom "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/api"
	"github.com/optstate/optstate/server/internal/registry"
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
	m.registry.MustRegister(m.grpc, collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(m.registry)
	steps := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "optstate_step_seconds", Buckets: buckets,
		Help: "Time from a step's first message to its commit. A contribution's includes the wait for its round.",
	}, []string{"kind"})
	m.steps = steps.WithLabelValues("step")
	m.contributions = steps.WithLabelValues("contribution")
	m.amendments = steps.WithLabelValues("amendment")
	m.sync = with.NewHistogram(prometheus.HistogramOpts{
		Name: "optstate_sync_seconds", Help: "Time to make a log record durable.", Buckets: buckets,
	})
	m.receivedBytes = with.NewCounter(prometheus.CounterOpts{
		Name: "optstate_received_bytes_total", Help: "Bytes in gRPC messages received.",
	})
	m.sentBytes = with.NewCounter(prometheus.CounterOpts{
		Name: "optstate_sent_bytes_total", Help: "Bytes in gRPC messages sent.",
	})
	m.refusals = with.NewCounterVec(prometheus.CounterOpts{
		Name: "optstate_refusals_total", Help: "Failed calls, by the reason given to the client.",
	}, []string{"reason"})
	m.closedConnections = with.NewCounterVec(prometheus.CounterOpts{
		Name: "optstate_closed_connections_total", Help: "Connections that the server refused or cut.",
	}, []string{"cause"})
	// A series that starts at zero shows its first increase.
	for reason := range pb.Reason_name {
		if reason != 0 {
			m.refusals.WithLabelValues(api.ReasonName(pb.Reason(reason)))
		}
	}
	for _, cause := range []string{"connections", "transfer_memory", "handshake"} {
		m.closedConnections.WithLabelValues(cause)
	}
	return m
}

// Stepped records a step that has succeeded.
func (e *Edge) Stepped(header *pb.StepHeader, began time.Time) {
	m := e.metrics
	kind := m.steps
	if header.GetWorker() != "" {
		kind = m.contributions
	} else if header.GetAmend() {
		kind = m.amendments
	}
	kind.Observe(time.Since(began).Seconds())
}

// Synced records the time that it took to make a record durable.
func (e *Edge) Synced(took time.Duration) { e.metrics.sync.Observe(took.Seconds()) }

// registerGauges adds the figures that are read from the server when it is scraped.
func (e *Edge) registerGauges(sessions *registry.Registry) {
	gauge := func(name, help string, read func() int64) {
		promauto.With(e.metrics.registry).NewGaugeFunc(prometheus.GaugeOpts{Name: "optstate_" + name, Help: help},
			func() float64 { return float64(read()) })
	}
	gauge("memory_budget_bytes", "The memory that loaded sessions may take.", func() int64 {
		return sessions.MemoryBudget
	})
	gauge("session_memory_bytes", "The memory budget that loaded sessions hold.", func() int64 {
		return sessions.Usage().Bytes
	})
	gauge("loaded_sessions", "Sessions in memory.", func() int64 { return sessions.Usage().Loaded })
	gauge("waiting_sessions", "Sessions that wait for their turn in memory.", func() int64 {
		return sessions.Usage().Waiting
	})
	gauge("transfer_backlog_bytes",
		"An upper estimate of the bytes received that no call has taken yet.", e.links.Backlog)
	gauge("open_connections", "Open connections from the network.", func() int64 { return int64(e.links.Open()) })
	gauge("open_streams", "Streams and other calls in progress.", func() int64 { return int64(e.calls.Open()) })
	promauto.With(e.metrics.registry).NewCounterFunc(prometheus.CounterOpts{
		Name: "optstate_unloaded_sessions_total", Help: "Idle sessions unloaded to stay within the memory budget.",
	}, func() float64 { return float64(sessions.Usage().Unloaded) })
	if e.certificates != nil {
		gauge("certificate_expiry_timestamp_seconds", "When the server's certificate ends.", func() int64 {
			return e.certificates.Expiry().Unix()
		})
	}
	if e.config.Data == "" {
		return
	}
	var dataBytes atomic.Int64
	walk := &rate.Sometimes{Interval: dataSizeInterval}
	gauge("data_bytes", "The size of the files in the data directory.", func() int64 {
		walk.Do(func() { dataBytes.Store(directorySize(e.config.Data)) })
		return dataBytes.Load()
	})
	if _, err := freeBytes(e.config.Data); err == nil {
		gauge("disk_free_bytes", "The space left for the data directory.", func() int64 {
			free, _ := freeBytes(e.config.Data) // A disk that has gone has none.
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
