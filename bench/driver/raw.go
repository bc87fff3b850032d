//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/tensor"
)

const echoBufferBytes = 256 << 10

// serveEcho returns one connection's bytes as they arrive.
func serveEcho(address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	conn, err := listener.Accept()
	if err != nil {
		return err
	}
	// The wrappers keep io.CopyBuffer from splicing, which a server that reads its input cannot do.
	_, err = io.CopyBuffer(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}, make([]byte, echoBufferBytes))
	return err
}

// echoGradients ends with the last gradient in place of the parameters.
func echoGradients(ctx context.Context, j *job) (*outcome, error) {
	conn, err := net.Dial("tcp", j.Address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	echoed, gradients := j.initial(), j.gradients()
	sent := make(chan error, 1)
	return race(ctx, j, lane{
		step: func(_ context.Context, turn int) error {
			go func() {
				_, err := conn.Write(tensor.Bytes(gradients[turn][only].Float32s()))
				sent <- err
			}()
			_, err := io.ReadFull(conn, tensor.Bytes(echoed[only].Float32s()))
			return errors.Join(err, <-sent)
		},
		parameters: func() client.Tensors { return echoed },
	})
}
