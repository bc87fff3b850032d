package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/wire"
)

// asIs is a codec that neither parses nor copies.
type asIs struct{}

func (asIs) Name() string { return "as-is" }

func (asIs) Marshal(message any) (mem.BufferSlice, error) { return message.(mem.BufferSlice), nil }

func (asIs) Unmarshal(data mem.BufferSlice, message any) error {
	data.Ref()
	*message.(*mem.BufferSlice) = data
	return nil
}

// serveGRPCEcho returns each message of any call, with our settings of the transport.
func serveGRPCEcho(address string) error {
	listener, err := listen(address)
	if err != nil {
		return err
	}
	echo := func(_ any, stream grpc.ServerStream) (err error) {
		for err == nil {
			var message mem.BufferSlice
			if err = stream.RecvMsg(&message); err == nil {
				err = stream.SendMsg(message)
			}
		}
		return err
	}
	return grpc.NewServer(append(wire.ServerOptions(), grpc.ForceServerCodecV2(asIs{}), grpc.UnknownServiceHandler(echo))...).Serve(listener)
}

func listen(address string) (net.Listener, error) {
	network, place := "tcp", address
	if path, isUnix := strings.CutPrefix(address, "unix:"); isUnix {
		network, place = "unix", path
	}
	listener, err := net.Listen(network, place)
	if err == nil && network == "tcp" {
		address = listener.Addr().String()
	}
	fmt.Println("listening on", address)
	return listener, err
}

// echoOverGRPC ends with the last gradient in place of the parameters. Each worker has a connection.
func echoOverGRPC(ctx context.Context, j *job) (*outcome, error) {
	gradients, lanes := j.gradients(), make([]lane, max(1, j.Workers))
	j.Workers = 0 // So that all end with the same gradient.
	for i := range lanes {
		conn, err := grpc.NewClient(j.Address, append(wire.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/bench/Echo", grpc.ForceCodecV2(asIs{}))
		if err != nil {
			return nil, err
		}
		echoed := j.initial()
		lanes[i] = lane{
			step: func(_ context.Context, turn int) error {
				return echo(stream, echoed[only].Data, gradients[turn][only].Data)
			},
			parameters: func() client.Tensors { return echoed },
		}
	}
	return race(ctx, j, lanes...)
}

func echo(stream grpc.ClientStream, dst, src []byte) (err error) {
	sent := make(chan error, 1)
	go func() {
		for part := range slices.Chunk(src, wire.DefaultChunkBytes) {
			if err := stream.SendMsg(mem.BufferSlice{mem.SliceBuffer(part)}); err != nil {
				sent <- err
				return
			}
		}
		sent <- nil
	}()
	for len(dst) > 0 && err == nil {
		var message mem.BufferSlice
		err = stream.RecvMsg(&message)
		dst = dst[message.CopyTo(dst):]
		message.Free()
	}
	return errors.Join(err, <-sent)
}
