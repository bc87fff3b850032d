package api

import (
	"errors"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/stepio"
)

type stateCarrier interface {
	proto.Message
	GetState() *pb.State
	GetId() *pb.RequestId
}

// stateStream receives a State that comes in the messages of a CreateSession or UploadState call.
type stateStream[M stateCarrier] struct {
	stream grpc.ServerStream
	// first is the first message, without its chunks.
	first   M
	message wire.Borrowed[M]
	chunks  []*pb.Chunk
	print   stepio.Fingerprint
	ended   bool
}

var errNoRequest = fault.Invalid("the stream ended before its first message")

func receiveState[M stateCarrier](stream grpc.ServerStream, empty M) (*stateStream[M], error) {
	in := &stateStream[M]{stream: stream, first: empty, message: wire.Borrowed[M]{Message: empty}}
	if err := stream.RecvMsg(&in.message); errors.Is(err, io.EOF) {
		return nil, errNoRequest
	} else if err != nil {
		return nil, err
	}
	if in.first.GetState() == nil {
		return nil, fault.Invalid("the first message has no state")
	}
	in.chunks, in.first.GetState().Chunks = in.first.GetState().GetChunks(), nil
	in.print.AddMessage(in.first)
	return in, ledger.CheckID(in.first.GetId())
}

// consume reads the rest of the stream into an attempt, or only into the fingerprint if that is nil.
func (in *stateStream[M]) consume(attempt *state.Attempt) error {
	defer in.message.Release()
	for !in.ended {
		for _, chunk := range in.chunks {
			in.print.AddChunk(chunk)
			if attempt == nil {
				continue
			}
			if err := attempt.Decode(chunk, attempt.Apply); err != nil {
				return err
			}
		}
		in.message.Release()
		in.message.Message = in.first.ProtoReflect().New().Interface().(M)
		if err := in.stream.RecvMsg(&in.message); errors.Is(err, io.EOF) {
			in.ended = true
		} else if err != nil {
			return err
		}
		more := in.message.Message.GetState()
		in.chunks = more.GetChunks()
		if more.GetRule() != "" || len(more.GetTensors())+len(more.GetGroups())+len(more.GetExtra()) > 0 {
			return fault.Invalid("only the first message of a state may hold more than chunks and worker_extra")
		}
		if extra := more.GetWorkerExtra(); len(extra) > 0 {
			in.print.AddMessage(&pb.State{WorkerExtra: extra})
			if attempt == nil {
				continue
			}
			if err := attempt.AddWorkerExtra(extra); err != nil {
				return err
			}
		}
	}
	return nil
}

// load builds the state in a pool.
func (in *stateStream[M]) load(pool *state.Pool) (*state.State, error) {
	attempt, err := pool.Load(in.first.GetState(), false)
	if err != nil {
		return nil, err
	}
	defer attempt.Abort()
	if err := in.consume(attempt); err != nil {
		return nil, err
	}
	if _, err := attempt.Finish(); err != nil {
		return nil, err
	}
	return attempt.Commit(), nil
}

// request identifies the call, reading whatever has not been read.
func (in *stateStream[M]) request() (*ledger.Request, error) {
	err := in.consume(nil)
	return in.print.Request(in.first.GetId()), err
}

func (s *Service) UploadState(stream pb.OptimizerService_UploadStateServer) error {
	ctx := stream.Context()
	in, err := receiveState(stream, &pb.UploadStateRequest{})
	if err != nil {
		return err
	}
	described, err := with(ctx, s, in.first, func(entry *registry.Entry) (*pb.Session, error) {
		return describeChanged(ctx, entry, entry.Run.Receive(ctx, in.load, func(state *state.State) error {
			return entry.Run.Upload(ctx, in.print.Request(in.first.GetId()), state, in.first)
		}))
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.UploadStateResponse{Session: described})
}
