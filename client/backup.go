package client

import (
	"context"
	"errors"
	"io"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

// Backup hands receive a stream of all that the session has stored, without what an inventory says that an earlier
// backup holds. Both are in the server's storage format: package server/backup makes use of them. After a broken
// connection, receive is called again from the start.
func (h *Handle) Backup(ctx context.Context, inventory []byte, receive func(io.Reader) error) error {
	return h.client.retry(ctx, &attempt{}, func() error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		request := &pb.BackupRequest{Session: h.name, Inventory: inventory}
		stream, err := h.client.api.Backup(ctx, request, about{session: h.name})
		if err != nil {
			return err
		}
		in := &wire.PieceReader{Next: func() ([]byte, error) {
			next, err := stream.Recv()
			return next.GetData(), err
		}}
		err = receive(in)
		if err != nil && in.Err != nil && !errors.Is(in.Err, io.EOF) {
			return in.Err
		}
		return err
	})
}

// Restore starts a session from the stream of a backup, which send writes anew for each try.
func (c *Client) Restore(ctx context.Context, name string, send func(io.Writer) error) (info *Info, err error) {
	err = c.Handle(name).withID(ctx, func(id *pb.RequestId) error {
		response, err := changeByStream(ctx, c, name, c.api.Restore, func(next func(*pb.RestoreRequest) error) error {
			if err := next(&pb.RestoreRequest{Session: name, Id: id}); err != nil {
				return err
			}
			return send(wire.PieceWriter(func(data []byte) error { return next(&pb.RestoreRequest{Data: data}) }))
		})
		info = response.GetSession()
		return err
	})
	return info, err
}
