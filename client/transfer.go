package client

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

// Progress is told how many bytes of a transfer are done. The total is -1 if it is not known.
type Progress func(done, total int64)

func (p Progress) report(done, total int64) {
	if p != nil {
		p(done, total)
	}
}

// ExportOptions say what to export. The zero value exports the last whole state.
type ExportOptions struct {
	At Point
	// Weights, if set, asks for a plain file of one attached module's weights, as its state_dict() has them. In a
	// session that describes no modules, "model" stands for all tensors.
	Weights  string
	Progress Progress
}

// Exported describes the state that an export holds.
type Exported struct {
	Position *Position
	// Digest is empty for weights.
	Digest string
	Bytes  int64
	// Excluded counts the module's tensors that the session does not store, so that a file of weights lacks them.
	Excluded int
}

// Export writes a state as one self-describing safetensors file. After a broken connection it goes on
// where it was, so w sees each byte once. After an error, discard what was written.
func (h *Handle) Export(ctx context.Context, w io.Writer, options ExportOptions) (*Exported, error) {
	request := &pb.ExportRequest{Session: h.name, At: options.At.message, Weights: options.Weights}
	e := export{w: w, progress: options.Progress, request: request}
	if err := h.client.retry(ctx, &e.attempt, func() error { return e.try(ctx, h.client.api) }); err != nil {
		return nil, err
	}
	return e.file, nil
}

type export struct {
	attempt
	w        io.Writer
	progress Progress
	request  *pb.ExportRequest
	file     *Exported
	// What has been written, which a later try must find again.
	written  int64
	checksum uint32
}

var errExportChanged = errors.New("the export was interrupted, and its state changed before it could go on; " +
	"export it again")

func (e *export) try(ctx context.Context, api pb.OptimizerServiceClient) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := api.Export(ctx, e.request, about{session: e.request.GetSession()})
	if err != nil {
		return err
	}
	skip, skippedChecksum := e.written, uint32(0)
	for first := true; ; first = false {
		part, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			if first || skip > 0 || e.written != e.file.Bytes {
				return badReply("an export ended after %d bytes", e.written)
			}
			return nil
		} else if err != nil {
			return err
		}
		if first && !e.begin(part) {
			return errExportChanged
		}
		data := part.GetData()
		if skip > 0 {
			n := min(skip, int64(len(data)))
			skippedChecksum = crc32.Update(skippedChecksum, crc32.IEEETable, data[:n])
			skip, data = skip-n, data[n:]
			if skip == 0 && skippedChecksum != e.checksum {
				return errExportChanged
			}
		}
		if err := e.write(data); err != nil {
			return err
		}
	}
}

// begin reports whether head starts the same file as earlier tries did, and holds later ones to its step.
func (e *export) begin(head *pb.ExportResponse) bool {
	if e.file == nil {
		e.file = &Exported{Position: head.GetPosition(), Digest: head.GetDigest(), Bytes: int64(head.GetTotalBytes())}
		e.file.Excluded = int(head.GetExcluded())
	}
	if e.request.GetAt() == nil {
		e.request.At = AtStep(head.GetPosition().GetStep()).message
	}
	// Weights have no digest, but they change only with the position.
	samePosition := e.file.Digest != "" || proto.Equal(head.GetPosition(), e.file.Position)
	return samePosition && head.GetDigest() == e.file.Digest && int64(head.GetTotalBytes()) == e.file.Bytes
}

func (e *export) write(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	if _, err := e.w.Write(data); err != nil {
		return fmt.Errorf("writing the export: %w", err)
	}
	e.written += int64(len(data))
	e.checksum, e.progressed = crc32.Update(e.checksum, crc32.IEEETable, data), true
	e.progress.report(e.written, e.file.Bytes)
	return nil
}

// ImportOptions say how a file becomes a session. The zero value continues an exported run as it was.
type ImportOptions struct {
	// Changes must give a rule and ask for zero velocity if the file holds plain weights.
	Changes  *Changes
	Settings *Settings
	// Buffers holds patterns, in which * stands for any text, for tensors of plain weights that are buffers.
	Buffers  []string
	Progress Progress
}

// Import starts a session from an exported file or from a safetensors file of plain weights.
// [Client.Open] opens it. It can retry after a broken connection only if r can seek.
func (c *Client) Import(ctx context.Context, name string, r io.Reader, options ImportOptions) (info *Info, err error) {
	if err := checkWhole(r); err != nil {
		return nil, err
	}
	file, err := newImportSource(r)
	if err != nil {
		return nil, err
	}
	err = c.Handle(name).withID(ctx, func(id *pb.RequestId) error {
		response, err := changeByStream(ctx, c, name, c.api.Import, func(send func(*pb.ImportRequest) error) error {
			return file.write(send, options.Progress, &pb.ImportRequest{
				Session: name, Id: id, Changes: options.Changes,
				Settings: options.Settings.message(), Buffers: options.Buffers,
			})
		})
		info = response.GetSession()
		return err
	})
	return info, err
}

type importSource struct {
	reader io.Reader
	// seeker is nil, and size is -1, for a pipe.
	seeker      io.Seeker
	start, size int64
	sent        int64
}

func newImportSource(r io.Reader) (*importSource, error) {
	if seeker, ok := r.(io.Seeker); ok {
		if start, err := seeker.Seek(0, io.SeekCurrent); err == nil {
			end, err := seeker.Seek(0, io.SeekEnd)
			if err != nil {
				return nil, fmt.Errorf("measuring the file to import: %w", err)
			}
			return &importSource{reader: r, seeker: seeker, start: start, size: end - start}, nil
		}
	}
	return &importSource{reader: r, size: -1}, nil
}

// write sends the file from its start, with its first bytes in request.
func (s *importSource) write(send func(*pb.ImportRequest) error, progress Progress, request *pb.ImportRequest) error {
	if s.seeker != nil {
		if _, err := s.seeker.Seek(s.start, io.SeekStart); err != nil {
			return fmt.Errorf("rewinding the file to import: %w", err)
		}
	} else if s.sent > 0 {
		return &Error{
			Message: "the connection broke during the import, and a pipe cannot be read again", cause: ErrUnavailable,
		}
	}
	buffer := make([]byte, wire.DefaultChunkBytes)
	for s.sent = 0; ; request = (&pb.ImportRequest{}) {
		n, err := io.ReadFull(s.reader, buffer)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return fmt.Errorf("reading the file to import: %w", err)
		}
		request.Data, s.sent = buffer[:n], s.sent+int64(n)
		if err := send(request); err != nil {
			return err
		}
		progress.report(s.sent, s.size)
		if n < len(buffer) {
			return nil
		}
	}
}
