package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
	// maxHops is how often a try is sent on to another node before that counts as an outage.
	maxHops = 4
)

// attempt is what the tries of one request have learned.
type attempt struct {
	// delivered is set by a try once the whole of a change may have reached the server.
	delivered bool
	// progressed is set by a try that shows an outage to be over, so that the next gets the full timeout.
	progressed bool
	// unknown says that some try may have been applied.
	unknown bool
}

func (c *Client) retry(ctx context.Context, a *attempt, try func() error) error {
	return c.retryFor(ctx, c.retryTimeout, a, try)
}

// retryFor calls try until it succeeds, fails for good, or has found the server unavailable for too long.
func (c *Client) retryFor(ctx context.Context, timeout time.Duration, a *attempt, try func() error) error {
	var outage time.Time
	var pause time.Duration
	for hops := 0; ; {
		a.delivered, a.progressed = false, false
		err := status.FromContextError(ctx.Err()).Err()
		if err == nil {
			err = c.fleet.watched(ctx, try)
		}
		if err == nil {
			c.token.accepted.Store(true)
			return nil
		}
		e := c.describe(ctx, err)
		a.unknown = !reasons[e.reason].final && (a.unknown || a.delivered && !e.refused())
		e.OutcomeUnknown = a.unknown
		if e.reason == pb.Reason_REASON_NOT_OWNER && hops < maxHops {
			hops++
			continue
		}
		limit := timeout
		if e.code == codes.Unauthenticated && c.token.mayBeRotating() {
			limit = min(limit, rotationGrace)
		} else if e.code != codes.Unavailable {
			return e
		}
		if limit <= 0 {
			return e
		}
		// A server that takes a request and then refuses it, as with a failing disk, has not recovered.
		if outage.IsZero() || a.progressed && !e.refused() {
			outage, pause = time.Now(), 0
			if c.onRetry != nil {
				c.onRetry(e)
			}
		}
		left := limit - time.Since(outage)
		if left <= 0 {
			e.Message = fmt.Sprintf("gave up after %v: %s", limit, e.Message)
			return e
		}
		c.fleet.pause(ctx, min(pause, left))
		pause = min(max(2*pause, firstPause), longestPause)
	}
}

type unary[Request, Response any] = func(context.Context, Request, ...grpc.CallOption) (Response, error)

// read makes a call that changes nothing.
func read[Request, Response any](
	ctx context.Context, c *Client, call unary[Request, Response], request Request,
) (response Response, err error) {
	err = c.retry(ctx, &attempt{}, func() (err error) {
		response, err = call(ctx, request)
		return err
	})
	return response, err
}

// change makes a call that the server can tell from its own repeat.
func change[Request, Response any](
	ctx context.Context, c *Client, call unary[Request, Response], request Request,
) (response Response, err error) {
	var a attempt
	err = c.retry(ctx, &a, func() (err error) {
		var reached peer.Peer
		response, err = call(ctx, request, grpc.Peer(&reached))
		a.delivered = reached.Addr != nil
		return err
	})
	return response, err
}

type upload[Request, Response any] = func(
	context.Context, ...grpc.CallOption,
) (grpc.ClientStreamingClient[Request, Response], error)

// changeByStream is change for a request of many messages, which write sends anew for each try.
func changeByStream[Request, Response any](
	ctx context.Context, c *Client, session string, open upload[Request, Response],
	write func(send func(*Request) error) error,
) (response *Response, err error) {
	var a attempt
	err = c.retry(ctx, &a, func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := open(ctx, about{session: session})
		if err != nil {
			return err
		}
		ended := false // The server has answered early, or the stream broke. Receiving tells which.
		err = write(func(request *Request) error {
			err := stream.Send(request)
			ended = errors.Is(err, io.EOF)
			return err
		})
		if err != nil && !ended {
			return err
		}
		a.delivered = !ended
		response, err = stream.CloseAndRecv()
		return err
	})
	return response, err
}
