package client

import (
	"context"
	"crypto/rand"
	"errors"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

// Handle is a session by name: its settings, checkpoints and history, without a copy of its parameters.
// It is safe for concurrent use, also while a [Session] steps.
type Handle struct {
	client *Client
	name   string
	// turn holds the id of the handle's last change, except while one is under way: the server refuses a
	// writer's requests if they come out of order.
	turn chan *pb.RequestId
}

// Handle returns a handle on the named session. It does not ask whether the session exists.
func (c *Client) Handle(name string) *Handle {
	h := &Handle{client: c, name: name, turn: make(chan *pb.RequestId, 1)}
	h.turn <- &pb.RequestId{Writer: rand.Text()}
	return h
}

// withID runs one change under the handle's next request id.
func (h *Handle) withID(ctx context.Context, run func(*pb.RequestId) error) error {
	select {
	case <-ctx.Done():
		return interrupted(ctx.Err(), 0)
	case last := <-h.turn:
		id := &pb.RequestId{Writer: last.GetWriter(), Number: last.GetNumber() + 1}
		defer func() { h.turn <- id }()
		return run(id)
	}
}

// changeWithID is change for a request that has a field for its id.
func changeWithID[Request, Response any](
	ctx context.Context, h *Handle, call unary[Request, Response], request Request, field **pb.RequestId,
) (response Response, err error) {
	err = h.withID(ctx, func(id *pb.RequestId) (err error) {
		*field = id
		response, err = change(ctx, h.client, call, request)
		return err
	})
	return response, err
}

// Name returns the session's name.
func (h *Handle) Name() string { return h.name }

// Info describes the session as it is now.
func (h *Handle) Info(ctx context.Context) (*Info, error) {
	response, err := read(ctx, h.client, h.client.api.GetSession, &pb.GetSessionRequest{Session: h.name})
	return response.GetSession(), err
}

// State downloads the current state or a kept one, in full precision.
func (h *Handle) State(ctx context.Context, at Point) (*State, error) {
	d, err := h.download(ctx, &pb.DownloadStateRequest{Session: h.name, At: at.message})
	if err != nil {
		return nil, err
	}
	return &d.State, nil
}

func (h *Handle) download(ctx context.Context, request *pb.DownloadStateRequest) (d *download, err error) {
	err = h.client.retry(ctx, &attempt{}, func() (err error) {
		d, err = h.client.download(ctx, request)
		return err
	})
	return d, err
}

// Digest returns the SHA-256 of a state's names, types, shapes, values and counts, in hexadecimal.
func (h *Handle) Digest(ctx context.Context, at Point) (string, error) {
	response, err := read(ctx, h.client, h.client.api.GetDigest, &pb.GetDigestRequest{Session: h.name, At: at.message})
	return response.GetDigest(), err
}

// Upload replaces the session's state, on a new timeline, and keeps the old one as an automatic checkpoint.
// If the session already has this state, it is left alone.
func (h *Handle) Upload(ctx context.Context, state *State) (info *Info, err error) {
	err = h.withID(ctx, func(id *pb.RequestId) error {
		type sender = func(*pb.UploadStateRequest) error
		response, err := changeByStream(ctx, h.client, h.name, h.client.api.UploadState, func(send sender) error {
			return state.write(0, func(part *pb.State, first bool) error {
				if first {
					return send(&pb.UploadStateRequest{Session: h.name, State: part, Id: id, IfDifferent: true})
				}
				return send(&pb.UploadStateRequest{State: part})
			})
		})
		info = response.GetSession()
		return err
	})
	return info, err
}

// SetRetention changes how much history the session keeps.
func (h *Handle) SetRetention(ctx context.Context, retention *Retention) (*Info, error) {
	return h.update(ctx, &pb.UpdateSessionRequest{Session: h.name, Retention: retention})
}

func (h *Handle) update(ctx context.Context, request *pb.UpdateSessionRequest) (*Info, error) {
	response, err := changeWithID(ctx, h, h.client.api.UpdateSession, request, &request.Id)
	return response.GetSession(), err
}

// Delete removes the session with its history and checkpoints.
func (h *Handle) Delete(ctx context.Context) error {
	// The id keeps a retry from deleting a newer session of the same name.
	info, err := h.Info(ctx)
	if err != nil && !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrLimit) { // Those cannot be loaded.
		return err
	}
	_, err = change(ctx, h.client, h.client.api.DeleteSession, &pb.DeleteSessionRequest{
		Session: h.name, SessionId: info.GetId(),
	})
	if errors.Is(err, ErrNotFound) { // A try whose answer was lost has deleted it.
		return nil
	}
	return err
}
