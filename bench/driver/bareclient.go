//go:build linux

package main

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// bareClient is the caller of a bare pipeline. contestants/floors.py has its twin.
type bareClient struct {
	*job
	stream        grpc.ClientStream
	region        *shm.Region
	shown, answer []byte
}

func stepBare(ctx context.Context, j *job) (*outcome, error) {
	initial, sent := j.initial()[only].Float32s(), j.gradientsOnHugePages()
	lanes := make([]lane, max(1, j.Workers))
	for i := range lanes {
		stream, err := callAsIs(ctx, j.Address)
		if err != nil {
			return nil, err
		}
		c := &bareClient{job: j, stream: stream, shown: tensor.Bytes(onHugePages(initial)), answer: tensor.Bytes(onHugePages(initial))}
		var socket mem.BufferSlice
		err = errors.Join(stream.SendMsg(mem.BufferSlice{mem.SliceBuffer{byte(i)}}), stream.RecvMsg(&socket))
		if err == nil && socket.Len() > 0 {
			c.region, err = shm.Fetch(string(socket.Materialize()), bareExtents*j.ChunkBytes)
		}
		if err != nil {
			return nil, err
		}
		lanes[i] = lane{
			step:       func(_ context.Context, turn int) error { return c.step(tensor.Bytes(sent[turn])) },
			parameters: func() client.Tensors { return client.Tensors{only: client.NewTensor(tensor.View[float32](c.shown))} },
		}
	}
	return race(ctx, j, lanes...)
}

func (c *bareClient) step(gradient []byte) (err error) {
	c.shown, c.answer = c.answer, c.shown
	switch {
	case c.Workers > 0:
		return errors.Join(c.cycle(nil, gradient), c.cycle(c.shown, nil))
	case c.region != nil:
		err = c.cycle(c.shown, gradient)
	default:
		err = exchangeInline(c.stream, c.shown, gradient, c.ChunkBytes)
	}
	if err == nil && c.Durable {
		err = c.stream.RecvMsg(new(mem.BufferSlice))
	}
	return err
}

// cycle fills the extents from src and empties them into dst. Either may be nil.
func (c *bareClient) cycle(dst, src []byte) error {
	ring := len(c.region.Bytes)
	for at := 0; at < len(c.shown)+ring; at += c.ChunkBytes {
		extent := c.region.Bytes[at%ring:][:c.ChunkBytes]
		if at >= ring {
			if err := c.stream.RecvMsg(new(mem.BufferSlice)); err != nil {
				return err
			}
			dst = dst[kernel.CopyPastCache(dst, extent):]
		}
		if at < len(c.shown) {
			src = src[kernel.Copy(extent, src):]
			if err := c.stream.SendMsg(mem.BufferSlice{}); err != nil {
				return err
			}
			wire.Hurry()
		}
	}
	return nil
}
