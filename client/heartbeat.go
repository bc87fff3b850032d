package client

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// heartbeatTimeout is how long one heartbeat may take. On a full link it waits behind the round's values.
	heartbeatTimeout = 30 * time.Second
	// heartbeatRetry is the longest pause after one that failed, so that a restarted server soon hears the worker.
	heartbeatRetry = 500 * time.Millisecond
)

// heartbeats tell the server that a worker is alive, whatever its caller is busy with.
type heartbeats struct {
	// running ends when they stop, which they also do by themselves once the name is lost or the client is closed.
	running context.Context
	stop    context.CancelFunc
}

func (s *Session) startHeartbeats() {
	interval := s.joined.GetHeartbeatInterval().AsDuration()
	if interval <= 0 || s.heartbeats.running != nil && s.heartbeats.running.Err() == nil {
		return
	}
	running, stop := context.WithCancel(s.client.fleet.living)
	s.heartbeats = heartbeats{running, stop}
	request := &pb.HeartbeatRequest{Session: s.name, Worker: s.config.worker, Writer: s.writer}
	go func() {
		defer stop()
		s.client.sendHeartbeats(running, request, interval)
	}()
}

func (s *Session) stopHeartbeats() {
	if s.heartbeats.stop != nil {
		s.heartbeats.stop()
	}
}

func (c *Client) sendHeartbeats(ctx context.Context, request *pb.HeartbeatRequest, interval time.Duration) {
	for pause := min(interval, heartbeatRetry); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		response, err := c.sendHeartbeat(ctx, request)
		if response.GetInterval() != nil {
			interval = response.GetInterval().AsDuration()
		}
		switch e, _ := errors.AsType[*Error](err); {
		case err == nil:
			pause = interval
		case errors.Is(err, ErrDisplaced):
			return
		case e.code == codes.Unavailable:
			pause = min(interval, heartbeatRetry)
		default: // Such as a token that is being rotated. The worker's next step reports what lasts.
			pause = interval
		}
	}
}

func (c *Client) sendHeartbeat(ctx context.Context, request *pb.HeartbeatRequest) (*pb.HeartbeatResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, heartbeatTimeout)
	defer cancel()
	var response *pb.HeartbeatResponse
	err := c.retryFor(ctx, 0, &attempt{}, func() (err error) {
		response, err = c.api.Heartbeat(ctx, request)
		return err
	})
	return response, err
}
