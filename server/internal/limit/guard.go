package limit

import (
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
)

// displacedGrace lets a displaced client that is still sending learn why, while one that is dead is not waited for.
const displacedGrace = 100 * time.Millisecond

// overtakenGrace is long enough for a client that is still reading an answer to take a message.
const overtakenGrace = time.Second

var errOvertaken = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN,
	"the client stopped reading a step's answer, and the session has moved on; repeat the step with the same id")

// Guard ends a stream that is stuck or trickles. Only the return of the gRPC call unblocks a RecvMsg or SendMsg,
// so the handler runs on another goroutine, and the call returns without it when the guard trips.
type Guard struct {
	grpc.ServerStream
	ctx     context.Context
	timeout time.Duration
	minRate int64
	// sendStalled is the error for a client that has stopped reading.
	sendStalled error
	tripped     chan error

	mu                 sync.Mutex
	timer              *time.Timer
	armed, deadline    time.Time
	receiving, sending bool
	// allowance is how much longer the request may keep the server waiting. Values that move earn it back.
	allowance time.Duration
	// resting says that the next message begins a request, and so may take any time.
	resting  bool
	answered bool
	// overtaken says that the answer is of a state that a later step has replaced.
	overtaken bool
	stopping  bool
	// displaced fails the next receive. cause is set once the guard has tripped, and fails everything.
	displaced, cause error
}

type guardKey struct{}

// GuardOf returns the guard of a stream.
func GuardOf(ctx context.Context) *Guard { return ctx.Value(guardKey{}).(*Guard) }

func (g *Guard) Context() context.Context { return g.ctx }

// change alters the guard's state, and restarts its clock with the allowance that is left.
func (g *Guard) change(alter func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.deadline.IsZero() {
		g.allowance -= time.Since(g.armed)
	}
	alter()
	switch {
	case g.resting && g.receiving && g.stopping:
		g.trip(fault.ErrStopping)
	case g.receiving && g.displaced != nil:
		g.arm(min(displacedGrace, g.allowance))
	case g.overtaken && g.answered && (g.receiving || g.sending):
		g.arm(min(overtakenGrace, g.allowance))
	case g.receiving && !g.resting || g.sending:
		g.arm(g.allowance)
	default:
		g.deadline = time.Time{}
	}
}

func (g *Guard) arm(wait time.Duration) {
	g.armed = time.Now()
	g.deadline = g.armed.Add(wait)
	g.timer.Reset(wait)
}

func (g *Guard) expire() {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.deadline.IsZero() || time.Now().Before(g.deadline):
	case g.receiving && g.displaced != nil:
		g.trip(g.displaced)
	case g.receiving && !g.resting && !g.answered:
		g.trip(fault.Interrupted("the client sent nothing for %v, or less than %d bytes a second, "+
			"in the middle of a request, which was not applied", g.timeout, g.minRate))
	case g.overtaken && g.answered:
		g.trip(errOvertaken)
	default:
		g.trip(g.sendStalled)
	}
}

func (g *Guard) trip(cause error) {
	if g.cause == nil {
		g.cause = cause
		g.tripped <- cause
	}
}

// Rest says whether the stream is between requests.
func (g *Guard) Rest(resting bool) {
	g.change(func() {
		g.resting, g.allowance = resting, g.timeout
		g.displaced, g.answered, g.overtaken = nil, false, false
	})
}

// Answering says that the request can no longer fail, although more may be received for its answer.
func (g *Guard) Answering() {
	g.change(func() { g.resting, g.displaced, g.answered = false, nil, true })
}

// Displace tells the request that is being received to give way. If it stays silent, the stream ends with cause.
func (g *Guard) Displace(cause error) { g.change(func() { g.displaced = cause }) }

// Overtake ends the stream soon if its client is not reading an answer, which holds a copy of an old state.
func (g *Guard) Overtake() { g.change(func() { g.overtaken = true }) }

// Displaced returns why the request should give way, if it should.
func (g *Guard) Displaced() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.displaced
}

func (g *Guard) RecvMsg(message any) error {
	link := LinkOf(g.ctx)
	link.Want(1)
	defer link.Want(-1)
	return g.watch(&g.receiving, message, func() error { return g.ServerStream.RecvMsg(message) })
}

func (g *Guard) SendMsg(message any) error {
	return g.watch(&g.sending, message, func() error { return g.ServerStream.SendMsg(message) })
}

// watch fails if the guard has tripped by the time the transfer ends, so that a request that the client was
// told has failed is never completed.
func (g *Guard) watch(active *bool, message any, transfer func() error) (err error) {
	g.change(func() { *active, err = true, g.cause })
	if err == nil {
		err = transfer()
	}
	earned := earned(message, g.minRate)
	g.change(func() {
		g.allowance = min(g.allowance+earned, g.timeout)
		*active = false
		if g.cause != nil {
			err = g.cause
		}
	})
	return err
}

// Guards runs the handlers of streams, each under a Guard.
type Guards struct {
	StallTimeout    time.Duration
	MinTransferRate int64
	// Stopping is closed when the server begins to stop.
	Stopping <-chan struct{}
	handlers sync.WaitGroup
}

// Wait waits for the handlers that have outlived their calls.
func (s *Guards) Wait() { s.handlers.Wait() }

// Intercept is a stream interceptor.
func (s *Guards) Intercept(
	service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler,
) error {
	g := &Guard{ServerStream: stream, timeout: s.StallTimeout, tripped: make(chan error, 1)}
	g.allowance, g.minRate = g.timeout, s.MinTransferRate
	g.ctx = context.WithValue(stream.Context(), guardKey{}, g)
	g.sendStalled = fault.Interrupted("the client read nothing for %v, or less than %d bytes a second", g.timeout,
		g.minRate)
	if info.FullMethod == pb.OptimizerService_Save_FullMethodName {
		g.sendStalled = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN,
			"%v; repeat the save with the same id", g.sendStalled)
	}
	if info.FullMethod == pb.OptimizerService_Step_FullMethodName {
		g.sendStalled = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN,
			"%v; repeat the step with the same id", g.sendStalled)
	}
	g.timer = time.AfterFunc(g.timeout, g.expire)
	defer g.timer.Stop()
	// Health watches and reflection may rest at any point, and have nothing to finish.
	ours := IsOurs(info.FullMethod)
	g.resting = !ours

	done := make(chan error, 1)
	s.handlers.Go(func() { done <- handler(service, g) })
	for stopping := s.Stopping; ; {
		select {
		case err := <-done:
			return err
		case err := <-g.tripped:
			return err
		case <-stopping:
			if !ours {
				return fault.ErrStopping
			}
			stopping = nil
			g.change(func() { g.stopping = true })
		}
	}
}

// earned is the time that a message would take at the slowest rate allowed. Only values count, of which a
// request has a bounded number, so that padding buys nothing.
func earned(target any, bytesPerSecond int64) time.Duration {
	var chunks []*pb.Chunk
	bytes := 0
	switch m := wire.MessageOf(target).(type) {
	case interface{ GetChunks() []*pb.Chunk }:
		chunks = m.GetChunks()
	case interface{ GetState() *pb.State }:
		chunks = m.GetState().GetChunks()
		for _, extra := range m.GetState().GetWorkerExtra() {
			bytes += len(extra)
		}
	case interface{ GetData() []byte }:
		bytes = len(m.GetData())
	}
	for _, chunk := range chunks {
		bytes += len(chunk.GetData()) + 8*len(chunk.GetValues()) + int(min(chunk.GetShared().GetLength(),
			wire.MaxChunkBytes))
	}
	return time.Duration(bytes) * time.Second / time.Duration(bytesPerSecond)
}

// IsOurs reports whether a method is of the optimizer service, and not of health checks or reflection.
func IsOurs(method string) bool {
	return strings.HasPrefix(method, "/"+pb.OptimizerService_ServiceDesc.ServiceName+"/")
}

// Trip ends the stream at once.
func (g *Guard) Trip(cause error) { g.change(func() { g.trip(cause) }) }

type linkKey struct{}

// WithLink returns a context for the calls on a link.
func WithLink(ctx context.Context, link *Link) context.Context {
	return context.WithValue(ctx, linkKey{}, link)
}

// LinkOf returns nil for a call that does not come from the network.
func LinkOf(ctx context.Context) *Link {
	link, _ := ctx.Value(linkKey{}).(*Link)
	return link
}
