package limit

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
)

// client takes a fixed time, on the test's own clock, over each message of so many values.
type client struct {
	grpc.ServerStream
	delay  time.Duration
	values int
}

func (client) Context() context.Context { return context.Background() }

func (c client) RecvMsg(message any) error {
	<-time.After(c.delay)
	message.(*pb.StepRequest).Chunks = []*pb.Chunk{{Values: make([]float64, c.values)}}
	return nil
}

func (c client) SendMsg(any) error {
	<-time.After(c.delay)
	return nil
}

// guarded runs a handler of a step under a timeout of a minute and a rate of 1 KiB a second.
func guarded(t *testing.T, c client, handler func(*Guard) error) (took time.Duration, err error) {
	synctest.Test(t, func(*testing.T) {
		guards, began := &Guards{StallTimeout: time.Minute, MinTransferRate: 1 << 10}, time.Now()
		info := &grpc.StreamServerInfo{FullMethod: pb.OptimizerService_Step_FullMethodName}
		err = guards.Intercept(nil, c, info, func(_ any, stream grpc.ServerStream) error {
			return handler(GuardOf(stream.Context()))
		})
		took = time.Since(began)
		guards.Wait()
	})
	return took, err
}

func receiveMany(g *Guard) (err error) {
	for i := 0; i < 100 && err == nil; i++ {
		err = g.RecvMsg(&pb.StepRequest{})
	}
	return err
}

func TestATricklingRequestIsEndedButASlowOneIsNot(t *testing.T) {
	took, err := guarded(t, client{delay: 8 * time.Second, values: 1}, receiveMany)
	require.ErrorContains(t, err, "less than 1024 bytes a second")
	require.InDelta(t, 60, took.Seconds(), 1)

	took, err = guarded(t, client{delay: 8 * time.Second, values: 1024}, receiveMany)
	require.NoError(t, err)
	require.Equal(t, 800*time.Second, took)
}

func TestAStreamMayRestForAnyTime(t *testing.T) {
	_, err := guarded(t, client{delay: 1000 * time.Hour}, func(g *Guard) error {
		g.Rest(true)
		return g.RecvMsg(&pb.StepRequest{})
	})
	require.NoError(t, err)
}

func TestOnlyAnAnswerThatIsNotBeingReadIsOvertaken(t *testing.T) {
	answer := func(g *Guard) error {
		g.Answering()
		g.Overtake()
		return g.SendMsg(&pb.StepResponse{})
	}
	took, err := guarded(t, client{delay: 30 * time.Second}, answer)
	require.True(t, fault.Has(err, pb.Reason_REASON_OUTCOME_UNKNOWN))
	require.Equal(t, time.Second, took)

	_, err = guarded(t, client{delay: 500 * time.Millisecond}, answer)
	require.NoError(t, err)
}
