//go:build linux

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

// serveAsIs gives every call to serve, with our settings of the transport.
func serveAsIs(address string, serve func(grpc.ServerStream) error) error {
	listener, err := listen(address)
	if err != nil {
		return err
	}
	handler := grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error { return serve(stream) })
	return grpc.NewServer(append(wire.ServerOptions(), grpc.ForceServerCodecV2(asIs{}), handler)...).Serve(listener)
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

// callAsIs opens a stream on a connection of its own, which lasts as long as the process.
func callAsIs(ctx context.Context, address string) (grpc.ClientStream, error) {
	conn, err := grpc.NewClient(address, append(wire.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		return nil, err
	}
	return conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/bench/Call", grpc.ForceCodecV2(asIs{}))
}

// exchangeInline sends src in chunks while it fills dst with the answers.
func exchangeInline(stream grpc.ClientStream, dst, src []byte, chunkBytes int) (err error) {
	sent := make(chan error, 1)
	go func() {
		for part := range slices.Chunk(src, chunkBytes) {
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
