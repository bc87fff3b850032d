//go:build linux

package main

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/wire"
)

// echoMessages returns each message untouched.
func echoMessages(stream grpc.ServerStream) (err error) {
	for err == nil {
		var message mem.BufferSlice
		if err = stream.RecvMsg(&message); err == nil {
			err = stream.SendMsg(message)
		}
	}
	return err
}

// echoOverGRPC ends with the last gradient in place of the parameters. Each worker has a connection.
func echoOverGRPC(ctx context.Context, j *job) (*outcome, error) {
	gradients, lanes := j.gradients(), make([]lane, max(1, j.Workers))
	j.Workers = 0 // So that all end with the same gradient.
	for i := range lanes {
		stream, err := callAsIs(ctx, j.Address)
		if err != nil {
			return nil, err
		}
		echoed := j.initial()
		lanes[i] = lane{
			step: func(_ context.Context, turn int) error {
				return exchangeInline(stream, echoed[only].Data, gradients[turn][only].Data, wire.DefaultChunkBytes)
			},
			parameters: func() client.Tensors { return echoed },
		}
	}
	return race(ctx, j, lanes...)
}
