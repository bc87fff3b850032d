package api

import (
	"errors"
	"io"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/stepio"
	"github.com/optstate/optstate/server/internal/transfer"
)

func (s *Service) Backup(request *pb.BackupRequest, stream pb.OptimizerService_BackupServer) error {
	out := wire.PieceWriter(func(data []byte) error { return stream.Send(&pb.BackupResponse{Data: data}) })
	_, err := with(stream.Context(), s, request, func(entry *registry.Entry) (struct{}, error) {
		return struct{}{}, entry.Run.Backup(stream.Context(), out, request.GetInventory())
	})
	return err
}

func (s *Service) Restore(stream pb.OptimizerService_RestoreServer) error {
	first, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return errNoRequest
	} else if err != nil {
		return err
	}
	ctx, name := stream.Context(), first.GetSession()
	in := &wire.PieceReader{Piece: first.GetData(), Next: func() ([]byte, error) {
		next, err := stream.Recv()
		return next.GetData(), err
	}}
	request := stepio.RequestOf(&pb.RestoreRequest{Session: name, Id: first.GetId()})
	described, _, err := s.create(ctx, creation{
		name: name, id: first.GetId(),
		request: func() (*ledger.Request, error) { return request, nil },
		store: func() (*registry.Entry, error) {
			from, err := transfer.Open(in)
			if err != nil {
				return nil, err
			}
			return s.sessions.Restore(ctx, name, request, from)
		},
	})
	if fault.Has(err, pb.Reason_REASON_SESSION_EXISTS) {
		return fault.New(pb.Reason_REASON_SESSION_EXISTS,
			"session %q exists, and a restore never replaces one; delete it first, or restore under another name", name)
	} else if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.RestoreResponse{Session: described})
}
