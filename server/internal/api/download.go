package api

import (
	"bufio"
	"context"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/internal/stepio"
)

// found is a state that is being read, and its session as that is now.
type found struct {
	*committer.Kept
	session *committer.Session
	now     *ledger.Ledger
}

// reading runs use on the state at a point of a request's session.
func (s *Service) reading(
	ctx context.Context, request interface{ GetSession() string }, at *pb.Point, use func(found) error,
) error {
	_, err := with(ctx, s, request, func(entry *registry.Entry) (struct{}, error) {
		kept, err := entry.Run.Read(ctx, at)
		if err != nil {
			return struct{}{}, err
		}
		defer kept.State.Release()
		if at.GetPoint() == nil {
			return struct{}{}, use(found{kept, entry.Run, kept.Ledger})
		}
		view, err := entry.Run.View(ctx)
		if err != nil {
			return struct{}{}, err
		}
		return struct{}{}, use(found{kept, entry.Run, view.Ledger})
	})
	return err
}

func (s *Service) GetDigest(ctx context.Context, request *pb.GetDigestRequest) (*pb.GetDigestResponse, error) {
	response := &pb.GetDigestResponse{}
	return response, s.reading(ctx, request, request.GetAt(), func(kept found) (err error) {
		response.Position = kept.Position()
		response.Digest, err = kept.State.Digest()
		return err
	})
}

func (s *Service) DownloadState(
	request *pb.DownloadStateRequest, stream pb.OptimizerService_DownloadStateServer,
) error {
	slots := request.GetSlots()
	if err := stepio.CheckReply(slots, request.GetFormat()); err != nil {
		return err
	}
	if request.GetOmitValues() {
		slots = nil
	} else if len(slots) == 0 {
		slots = state.StoredSlots[:]
	}
	return s.reading(stream.Context(), request, request.GetAt(), func(kept found) error {
		state := kept.State
		next := &pb.DownloadStateResponse{State: state.Describe(), Position: kept.Position(),
			WholeStep: kept.now.WholeStep()}
		for i := range state.Tensors {
			for _, slot := range slots {
				if state.Has(&state.Tensors[i], slot) {
					next.TotalBytes += uint64(state.Tensors[i].Bytes())
				}
			}
		}
		send := func(chunks []*pb.Chunk) error {
			message := next
			message.State.Chunks, next = chunks, &pb.DownloadStateResponse{State: &pb.State{}}
			return stream.Send(message)
		}
		sendIfLarge := func() error {
			if proto.Size(next) < wire.MaxChunkBytes/4 {
				return nil
			}
			return send(nil)
		}
		for _, worker := range slices.DeleteFunc(state.Workers(),
			func(string) bool { return request.GetOmitWorkerExtra() }) {
			if err := sendIfLarge(); err != nil {
				return err
			}
			proto.Merge(next.GetState(), &pb.State{WorkerExtra: map[string][]byte{worker: state.WorkerExtra[worker]}})
		}
		if err := sendIfLarge(); err != nil {
			return err
		}
		packer := wire.NewPacker(request.GetFormat(), send)
		if err := stepio.PackWhole(packer, state, slots); err != nil {
			return err
		}
		return packer.Finish(send)
	})
}

func (s *Service) Export(request *pb.ExportRequest, stream pb.OptimizerService_ExportServer) error {
	at := committer.OrWhole(request.GetAt())
	return s.reading(stream.Context(), request, at, func(kept found) error {
		if request.GetWeights() != "" {
			return exportWeights(stream, kept, request.GetWeights())
		}
		origin := proto.CloneOf(kept.Ledger.GetOrigin())
		origin.NoisedSteps = kept.now.GetNoisedSteps()
		file, err := statefile.Export(kept.State, origin, kept.now.GetSettings().GetRounds())
		if err != nil {
			return err
		}
		first := &pb.ExportResponse{TotalBytes: uint64(file.Size), Position: kept.Position(), Digest: file.Digest}
		return sendFile(stream, first, file.Write)
	})
}

func exportWeights(stream pb.OptimizerService_ExportServer, kept found, module string) error {
	file, err := statefile.Weights(kept.State, module)
	if err != nil {
		return err
	}
	first := &pb.ExportResponse{TotalBytes: uint64(file.Size), Position: kept.Position(),
		Excluded: uint32(file.Excluded)}
	return sendFile(stream, first, file.Write)
}

func sendFile(stream pb.OptimizerService_ExportServer, first *pb.ExportResponse, write func(io.Writer) error) error {
	next := first
	out := bufio.NewWriterSize(wire.PieceWriter(func(data []byte) error {
		message := next
		message.Data, next = data, &pb.ExportResponse{}
		return stream.Send(message)
	}), wire.DefaultChunkBytes)
	if err := write(out); err != nil {
		return err
	}
	return out.Flush()
}
