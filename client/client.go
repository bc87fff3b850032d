package client

import (
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// DefaultAddress is where a server listens unless it is told otherwise.
	DefaultAddress = "127.0.0.1:7420"
	// DefaultRetryTimeout is how long a call waits for a server that has gone away.
	DefaultRetryTimeout = 10 * time.Minute

	dialTimeout = 5 * time.Second
	// The description of a session with very many tensors outgrows gRPC's default limit.
	maxReplyBytes = 64 << 20
)

// Client is a connection to a server, or to a fleet of them. It is safe for concurrent use.
type Client struct {
	address      string
	fleet        *fleet
	api          pb.OptimizerServiceClient
	token        tokenSource
	tls          *tls.Config
	dialOptions  []grpc.DialOption
	startupWait  time.Duration
	retryTimeout time.Duration
	onRetry      func(error)
}

// Option configures [Connect].
type Option func(*Client)

// WithRetryTimeout sets how long a call goes on trying after its first failure. With 0 it tries once.
func WithRetryTimeout(timeout time.Duration) Option {
	return func(c *Client) { c.retryTimeout = timeout }
}

// WithStartupWait lets [Connect] wait for a server that is not up yet.
func WithStartupWait(timeout time.Duration) Option {
	return func(c *Client) { c.startupWait = timeout }
}

// OnRetry reports the failure that makes a call start retrying, once for each outage that the call meets.
func OnRetry(report func(error)) Option {
	return func(c *Client) { c.onRetry = report }
}

// WithDialOptions adds gRPC options, which override the client's own.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(c *Client) { c.dialOptions = append(c.dialOptions, options...) }
}

// Connect reaches the server at "HOST:PORT" or "unix:PATH". Any node of a fleet will do, and so will several
// with commas between, of which one must be up. If none answers, it fails at once with
// [ErrUnavailable]. The context bounds only this call.
func Connect(ctx context.Context, address string, options ...Option) (*Client, error) {
	c := &Client{address: address, retryTimeout: DefaultRetryTimeout}
	c.token.set("", "")
	for _, option := range options {
		option(c)
	}
	_, err := c.token.read()
	if err != nil {
		return nil, err
	}
	c.fleet, err = newFleet(splitAddresses(address), c.dial)
	if err != nil {
		return nil, err
	}
	c.api = pb.NewOptimizerServiceClient(c.fleet)
	if err := c.reach(ctx); err != nil {
		_ = c.fleet.close() // The first error is the one to report.
		return nil, err
	}
	return c, nil
}

func (c *Client) reach(ctx context.Context) error {
	return c.retryFor(ctx, c.startupWait, &attempt{}, func() error {
		_, err := c.fleet.locate(ctx, "")
		if status.Code(err) == codes.Unauthenticated && !c.token.given() || isBusy(err) {
			// It is there, and a call will say more.
			return nil
		}
		return err
	})
}

func splitAddresses(list string) []string {
	if strings.HasPrefix(list, "unix:") || !strings.Contains(list, ",") {
		return []string{list}
	}
	addresses := strings.Split(strings.TrimRight(list, ", "), ",")
	for i := range addresses {
		addresses[i] = strings.TrimSpace(addresses[i])
	}
	return addresses
}

// Close ends the connection and every call on it. The sessions stay on the server.
func (c *Client) Close() error {
	if err := c.fleet.close(); err != nil {
		return fmt.Errorf("closing the connection to %s: %w", c.address, err)
	}
	return nil
}

// Sessions lists the sessions whose names begin with prefix, in name order, without their tensors and history.
func (c *Client) Sessions(ctx context.Context, prefix string) ([]*Info, error) {
	var sessions []*Info
	for request := (&pb.ListSessionsRequest{Prefix: prefix}); ; {
		page, err := read(ctx, c, c.api.ListSessions, request)
		if err != nil {
			return nil, err
		}
		sessions = append(sessions, page.GetSessions()...)
		request.PageToken = page.GetNextPageToken()
		if request.PageToken == "" {
			return sessions, nil
		}
	}
}
