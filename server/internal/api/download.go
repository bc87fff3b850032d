package api

import (
	"bufio"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/internal/stepio"
)

type pointRequest interface {
	GetSession() string
	GetAt() *pb.Point
}

// viewing runs use on the kept state that a request names.
func (s *Service) viewing(ctx context.Context, request pointRequest, use func(*history.View) error) error {
	_, err := with(ctx, s, request, func(entry *registry.Entry) (struct{}, error) {
		view, err := entry.Run.View(ctx, request.GetAt())
		if err != nil {
			return struct{}{}, err
		}
		defer view.State.Release()
		return struct{}{}, use(view)
	})
	return err
}

func (s *Service) GetDigest(ctx context.Context, request *pb.GetDigestRequest) (*pb.GetDigestResponse, error) {
	response := &pb.GetDigestResponse{}
	return response, s.viewing(ctx, request, func(view *history.View) (err error) {
		response.Position = view.Position
		response.Digest, err = view.State.Digest()
		return err
	})
}

func (s *Service) DownloadState(request *pb.DownloadStateRequest, stream pb.OptimizerService_DownloadStateServer) error {
	slots := request.GetSlots()
	if err := stepio.CheckReply(slots, request.GetFormat()); err != nil {
		return err
	}
	if request.GetOmitValues() {
		slots = nil
	} else if len(slots) == 0 {
		slots = state.StoredSlots[:]
	}
	return s.viewing(stream.Context(), request, func(view *history.View) error {
		state := view.State
		next := &pb.DownloadStateResponse{State: state.Describe(), Position: view.Position}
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
		for _, worker := range slices.DeleteFunc(state.Workers(), func(string) bool { return request.GetOmitWorkerExtra() }) {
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
	return s.viewing(stream.Context(), request, func(view *history.View) error {
		file, err := statefile.Export(view.State, view.Origin)
		if err != nil {
			return err
		}
		out := bufio.NewWriterSize(&exportWriter{stream, &pb.ExportResponse{TotalBytes: uint64(file.Size), Position: view.Position, Digest: file.Digest}}, wire.DefaultChunkBytes)
		if err := file.Write(out); err != nil {
			return err
		}
		return out.Flush()
	})
}

type exportWriter struct {
	stream pb.OptimizerService_ExportServer
	next   *pb.ExportResponse
}

func (w *exportWriter) Write(p []byte) (int, error) {
	for data := range slices.Chunk(p, wire.DefaultChunkBytes) {
		w.next.Data = data
		if err := w.stream.Send(w.next); err != nil {
			return 0, err
		}
		w.next = &pb.ExportResponse{}
	}
	return len(p), nil
}
