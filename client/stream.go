package client

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// inlineBytes is the most that a step sends before it starts to read. Past it there is time to gain from
// doing both at once, which takes a second goroutine.
const inlineBytes = defaultChunkBytes

// stepStream carries a session's steps, one after another, on one gRPC stream that it opens when needed.
type stepStream struct {
	api    pb.OptimizerServiceClient
	format *pb.Format
	stream grpc.ClientStream
	cancel context.CancelFunc
	// mayShare says that the server is behind a Unix socket, and asked that this stream has asked it for
	// shared memory. region is nil if there is none.
	mayShare, asked bool
	region          *shm.Region
}

func (t *stepStream) close() {
	if t.cancel != nil {
		t.cancel()
	}
	t.region.Close()
	t.stream, t.cancel, t.region, t.asked = nil, nil, nil, false
}

// exchange makes one try at a step. It hands the provisional answer to the mirror, and has finished with the
// request's memory when it returns.
func (t *stepStream) exchange(
	ctx context.Context, r *stepRequest, answer *mirror, onWait func(*Round),
) (commit *Commit, err error) {
	var streamCtx context.Context
	if t.stream == nil {
		// The stream outlives this call, whose context ends it only while the call lasts.
		streamCtx, t.cancel = context.WithCancel(context.WithoutCancel(ctx))
	}
	stop := context.AfterFunc(ctx, t.cancel)
	defer func() {
		if !stop() || commit == nil {
			t.close()
		}
	}()
	if t.stream == nil {
		t.stream, err = t.api.Step(streamCtx, about{session: r.header.GetSession()})
		if err != nil {
			return nil, err
		}
	}
	if t.mayShare && r.size() >= sharedBytes {
		if err := t.share(); err != nil {
			return nil, err
		} else if t.region != nil {
			return t.exchangeShared(r, answer, onWait)
		}
	}
	// A failure to send ends the stream, and receiving reports why.
	if r.size() <= inlineBytes {
		r.delivered = t.pack(r, nil) == nil
		return t.receive(r, answer, onWait)
	}
	delivered := make(chan bool, 1)
	go func() { delivered <- t.pack(r, nil) == nil }()
	defer func() {
		if commit == nil {
			t.cancel()
		}
		r.delivered = <-delivered
	}()
	return t.receive(r, answer, onWait)
}

func (r *stepRequest) size() (bytes int) {
	for i := range r.runs {
		bytes += len(r.runs[i].Data)
	}
	return bytes
}

// pack sends the request, in extents of shared memory if borrow is set.
func (t *stepStream) pack(r *stepRequest, borrow func() (*pb.Extent, error)) error {
	message := &pb.StepRequest{Header: r.header, More: true}
	var packer *wire.Packer
	send := func(chunks []*pb.Chunk) error {
		message.Chunks, message.Lend = chunks, packer.Extent()
		err := t.stream.SendMsg(packer.Request(message))
		message.Header = nil
		return err
	}
	packer = wire.NewPacker(t.format, send)
	if borrow != nil {
		packer.Share(t.region.Bytes, borrow)
	}
	for _, run := range r.runs {
		add := packer.Add
		if tensor.BlockBits(run.DType) > 0 {
			add = packer.AddBlocks
		}
		if err := add(run); err != nil {
			return err
		}
	}
	if err := r.edits.result(); err != nil {
		t.cancel()
		return err
	}
	message.More = false
	return packer.Finish(send)
}

func (t *stepStream) receive(r *stepRequest, answer *mirror, onWait func(*Round)) (*Commit, error) {
	for {
		if part, err := t.receivePart(r, answer, onWait); err != nil || part.GetCommit() != nil {
			return part.GetCommit(), err
		}
	}
}

// receivePart returns one message of an answer, having handed its chunks to the mirror.
func (t *stepStream) receivePart(r *stepRequest, answer *mirror, onWait func(*Round)) (*pb.StepResponse, error) {
	part := wire.Borrowed[*pb.StepResponse]{Message: &pb.StepResponse{}}
	defer part.Release()
	if err := t.stream.RecvMsg(&part); errors.Is(err, io.EOF) {
		return nil, status.Error(codes.Unavailable, "the stream ended before the step's commit")
	} else if err != nil {
		return nil, err
	}
	if part.Message.GetDiscard() && answer != nil {
		answer.begin()
	}
	for _, chunk := range part.Message.GetChunks() {
		if extent := chunk.GetShared(); extent != nil {
			data, inside := t.region.Slice(extent.GetOffset(), extent.GetLength())
			if !inside {
				return nil, badReply("a chunk of tensor %q lies outside the shared memory", chunk.GetTensor())
			}
			chunk.Data, chunk.Shared = data, nil
		}
		if err := answer.receive(chunk); err != nil {
			return nil, err
		}
	}
	if round := part.Message.GetWaiting(); round != nil {
		r.progressed = true
		if onWait != nil {
			onWait(round)
		}
	}
	return part.Message, nil
}
