package server

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/limit"
	"github.com/optstate/optstate/server/internal/registry"
)

// oustGrace lets a displaced client that is still sending learn why, while one that is dead is not waited for.
const oustGrace = 100 * time.Millisecond

// guard ends a stream that is stuck or trickles. Only the return of the gRPC call unblocks a RecvMsg or SendMsg,
// so the handler runs on another goroutine, and the call returns without it when the guard trips.
type guard struct {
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
	// patience is how much longer the request may keep the server waiting. Values that move earn it back.
	patience time.Duration
	// resting says that the next message begins a request, and so may take any time.
	resting  bool
	answered bool
	stopping bool
	// ousted fails the next receive. cause is set once the guard has tripped, and fails everything.
	ousted, cause error
}

type guardKey struct{}

func guardOf(ctx context.Context) *guard { return ctx.Value(guardKey{}).(*guard) }

func (s *Server) guardStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	g := &guard{ServerStream: stream, timeout: s.config.StallTimeout, tripped: make(chan error, 1)}
	g.patience, g.minRate = g.timeout, s.config.MinTransferRate
	g.ctx = context.WithValue(stream.Context(), guardKey{}, g)
	g.sendStalled = fault.Interrupted("the client read nothing for %v, or less than %d bytes a second", g.timeout, g.minRate)
	if info.FullMethod == pb.OptimizerService_Step_FullMethodName {
		g.sendStalled = fault.New(pb.Reason_REASON_OUTCOME_UNKNOWN, "%v; repeat the step with the same id", g.sendStalled)
	}
	g.timer = time.AfterFunc(g.timeout, g.expire)
	defer g.timer.Stop()
	// Health watches and reflection may rest at any point, and have nothing to finish.
	ours := isOurs(info.FullMethod)
	g.resting = !ours

	done := make(chan error, 1)
	s.streams.Go(func() { done <- handler(service, g) })
	for stopping := s.stopping; ; {
		select {
		case err := <-done:
			return err
		case err := <-g.tripped:
			return err
		case <-stopping:
			if stopping = nil; !ours {
				return registry.ErrStopping
			}
			g.change(func() { g.stopping = true })
		}
	}
}

func (g *guard) Context() context.Context { return g.ctx }

// change alters the guard's state, and restarts its clock with the patience that is left.
func (g *guard) change(alter func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.deadline.IsZero() {
		g.patience -= time.Since(g.armed)
	}
	alter()
	switch {
	case g.resting && g.receiving && g.stopping:
		g.trip(registry.ErrStopping)
	case g.receiving && g.ousted != nil:
		g.arm(min(oustGrace, g.patience))
	case g.receiving && !g.resting || g.sending:
		g.arm(g.patience)
	default:
		g.deadline = time.Time{}
	}
}

func (g *guard) arm(wait time.Duration) {
	g.armed = time.Now()
	g.deadline = g.armed.Add(wait)
	g.timer.Reset(wait)
}

func (g *guard) expire() {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.deadline.IsZero() || time.Now().Before(g.deadline):
	case g.receiving && g.ousted != nil:
		g.trip(g.ousted)
	case g.receiving && !g.resting && !g.answered:
		g.trip(fault.Interrupted("the client sent nothing for %v, or less than %d bytes a second, in the middle of a request, which was not applied", g.timeout, g.minRate))
	default:
		g.trip(g.sendStalled)
	}
}

func (g *guard) trip(cause error) {
	if g.cause == nil {
		g.cause = cause
		g.tripped <- cause
	}
}

// rest says whether the stream is between requests.
func (g *guard) rest(resting bool) {
	g.change(func() { g.resting, g.ousted, g.answered, g.patience = resting, nil, false, g.timeout })
}

// answering says that the request can no longer fail, although more may be received for its answer.
func (g *guard) answering() { g.change(func() { g.resting, g.ousted, g.answered = false, nil, true }) }

// oust tells the request that is being received to give way. If it stays silent, the stream ends with cause.
func (g *guard) oust(cause error) { g.change(func() { g.ousted = cause }) }

// ousting returns why the request should give way, if it should.
func (g *guard) ousting() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.ousted
}

func (g *guard) RecvMsg(message any) error {
	link, _ := g.ctx.Value(linkKey{}).(*limit.Link)
	link.Want(1)
	defer link.Want(-1)
	return g.watch(&g.receiving, message, func() error { return g.ServerStream.RecvMsg(message) })
}

func (g *guard) SendMsg(message any) error {
	return g.watch(&g.sending, message, func() error { return g.ServerStream.SendMsg(message) })
}

// watch fails if the guard has tripped by the time the transfer ends, so that a request that the client was
// told has failed is never completed.
func (g *guard) watch(active *bool, message any, transfer func() error) (err error) {
	if g.change(func() { *active, err = true, g.cause }); err == nil {
		err = transfer()
	}
	earned := earned(message, g.minRate)
	g.change(func() {
		g.patience = min(g.patience+earned, g.timeout)
		if *active = false; g.cause != nil {
			err = g.cause
		}
	})
	return err
}
