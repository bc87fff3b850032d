package edge

import (
	"context"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/fault"
)

// quotaCall holds the requests of one call to the quotas of its token.
type quotaCall struct {
	edge *Edge
	key  *access.Key
	// begun says that the first message has come, and stores that the values of the call are new to the store.
	begun, stores bool
	// bytes is the size of the current request so far.
	bytes int64
	ends  []func()
}

func (c *quotaCall) binds(quota access.Quota) bool {
	return strings.HasPrefix(c.key.Prefix, quota.Prefix)
}

func (c *quotaCall) each(check func(access.Quota) error) error {
	for _, quota := range c.edge.keyring.Quotas() {
		if !c.binds(quota) {
			continue
		}
		if err := check(quota); err != nil {
			return err
		}
	}
	return nil
}

func (c *quotaCall) checkBytes(more int64) error {
	return c.each(func(quota access.Quota) error { return c.edge.quotas.CheckBytes(quota, more) })
}

// create leaves a session that exists to the handler, which resumes it or refuses.
func (c *quotaCall) create(session string) error {
	return c.each(func(quota access.Quota) error {
		done, err := c.edge.quotas.Create(quota, session)
		if done != nil {
			c.ends, c.stores = append(c.ends, done), true
		}
		return err
	})
}

func (c *quotaCall) end() {
	for _, end := range c.ends {
		end()
	}
}

// admit sees each message. Whatever it does not name only reads, frees space, or stores next to nothing.
func (c *quotaCall) admit(message proto.Message) (err error) {
	first := !c.begun
	c.begun = true
	switch m := message.(type) {
	case *pb.StepRequest:
		if m.GetHeader() != nil {
			return c.checkBytes(0)
		}
	case *pb.SaveRequest:
		return c.admitSave(m)
	case *pb.CreateCheckpointRequest, *pb.RewindRequest:
		return c.checkBytes(0)
	case *pb.UploadStateRequest:
		c.stores = true
	case *pb.ForkRequest:
		err = c.create(m.GetNewSession())
	case *pb.CreateSessionRequest:
		if first {
			c.stores = m.GetOverride()
			err = c.create(m.GetSession())
		}
	case *pb.RestoreRequest:
		if first {
			err = c.create(m.GetSession())
		}
	case *pb.ImportRequest:
		if first {
			err = c.create(m.GetSession())
		}
	}
	if err != nil || !c.stores {
		return err
	}
	c.bytes += int64(proto.Size(message))
	return c.checkBytes(c.bytes)
}

// admitSave cannot tell how much of a save is new, so it bounds the whole of it by the whole quota.
func (c *quotaCall) admitSave(m *pb.SaveRequest) error {
	if m.GetHeader() != nil {
		c.bytes = 0
		if err := c.checkBytes(0); err != nil {
			return err
		}
	}
	for _, t := range m.GetTensors() {
		shape := t.GetShape()
		if t.GetShard() != nil {
			shape = t.GetShard().GetSizes()
		}
		count, _ := tensor.Count(t.GetDtype(), shape) // The handler refuses what cannot be counted.
		c.bytes += min(count*int64(tensor.Size(t.GetDtype())), 1<<44)
	}
	return c.each(func(quota access.Quota) error {
		if quota.MaxBytes == 0 || c.bytes <= quota.MaxBytes {
			return nil
		}
		return fault.Limit("the save has at least %s, and the quota for all sessions %q is %s; "+
			"ask the server's operator for a larger --max-bytes",
			humanize.IBytes(uint64(c.bytes)), quota.Prefix+"*", humanize.IBytes(uint64(quota.MaxBytes)),
		).With("quota", quota.Prefix)
	})
}

func (e *Edge) quotaUnary(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	c := &quotaCall{edge: e, key: access.KeyOf(ctx)}
	if c.key == nil {
		return handler(ctx, request)
	}
	defer c.end()
	if err := c.admit(wire.MessageOf(request)); err != nil {
		return nil, err
	}
	response, err := handler(ctx, request)
	if named, ok := request.(interface{ GetSession() string }); ok && roles[info.FullMethod] == access.Admin {
		for _, quota := range e.keyring.Quotas() { // The call may have freed space.
			if strings.HasPrefix(named.GetSession(), quota.Prefix) {
				e.quotas.Changed(quota.Prefix)
			}
		}
	}
	if listing, ok := request.(*pb.ListSessionsRequest); ok && err == nil && listing.GetWithQuotas() {
		response.(*pb.ListSessionsResponse).Quotas, err = c.uses(listing.GetPrefix())
	}
	return response, err
}

// uses describes the quotas that bear on the sessions with a prefix, which the token covers.
func (c *quotaCall) uses(prefix string) (uses []*pb.Quota, err error) {
	for _, quota := range c.edge.keyring.Quotas() {
		if !strings.HasPrefix(prefix, quota.Prefix) && !strings.HasPrefix(quota.Prefix, prefix) {
			continue
		}
		use, err := c.edge.quotas.Use(quota)
		if err != nil {
			return nil, err
		}
		uses = append(uses, use)
	}
	return uses, nil
}

func (e *Edge) quotaStream(
	service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	c := &quotaCall{edge: e, key: access.KeyOf(stream.Context())}
	if c.key == nil {
		return handler(service, stream)
	}
	defer c.end()
	return handler(service, quotaStream{stream, c})
}

type quotaStream struct {
	grpc.ServerStream
	call *quotaCall
}

func (s quotaStream) RecvMsg(target any) error {
	if err := s.ServerStream.RecvMsg(target); err != nil {
		return err
	}
	return s.call.admit(wire.MessageOf(target))
}

// quotaCollector measures each quota's use when the metrics are read.
type quotaCollector struct{ edge *Edge }

func (quotaCollector) Describe(chan<- *prometheus.Desc) {}

func (c quotaCollector) Collect(metrics chan<- prometheus.Metric) {
	for _, quota := range c.edge.keyring.Quotas() {
		use, err := c.edge.quotas.Use(quota)
		if err != nil { // The other metrics are most wanted while the store is away.
			continue
		}
		gauge := func(name, help string, value uint64) {
			described := prometheus.NewDesc("optstate_quota_"+name, help, []string{"prefix"}, nil)
			metrics <- prometheus.MustNewConstMetric(described, prometheus.GaugeValue, float64(value), quota.Prefix+"*")
		}
		gauge("bytes", "The stored size of the sessions under a quota.", use.GetBytes())
		gauge("sessions", "The number of sessions under a quota.", use.GetSessions())
		if quota.MaxBytes > 0 {
			gauge("max_bytes", "A quota's bound on the stored size.", use.GetMaxBytes())
		}
		if quota.MaxSessions > 0 {
			gauge("max_sessions", "A quota's bound on the number of sessions.", use.GetMaxSessions())
		}
	}
}
