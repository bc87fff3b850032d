package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
)

// NoRule is the rule of a session that advances by [Session.Save]. The program keeps its own optimizer, and the
// server stores tensors of any type as they are.
const NoRule optimizer.Rule = "none"

const (
	// A message lists at most so many tensors, or about so many bytes of them. The server stores those while the
	// checksums of the next are taken.
	tensorsPerMessage = 1024
	bytesPerListing   = 256 << 20
	// seriesPerMessage is how many values of a metric go in one message.
	seriesPerMessage = 1 << 15
)

// Saved acknowledges a save.
type Saved = pb.Saved

// SaveOptions are what a save holds beside its tensors.
type SaveOptions struct {
	// Step is the step number of the saved state: the session's own or any higher one. If nil, it is the next.
	Step *uint64
	// Extra replaces the harness state with up to 1 MiB. If nil, that stays as it is.
	Extra []byte
	// Metrics are named numbers of the saved step. Earlier holds those of the steps since the last save.
	Metrics map[string]float64
	Earlier map[uint64]map[string]float64
	// Checkpoint, if set, names the saved state in the same commit. With ReplaceCheckpoint it may be in use.
	Checkpoint        string
	ReplaceCheckpoint bool
}

// Save replaces the whole state of a session that has [NoRule], all or nothing, and returns once that is durable.
// Names, shapes and types may differ from the last save's. Tensors whose values the server has are neither sent
// nor stored again. The caller may reuse its slices once Save returns, and [Session.Parameters] is then a copy of them.
//
// After [ErrOutcomeUnknown], the same save again is applied exactly once, as with [Session.Step].
func (s *Session) Save(ctx context.Context, tensors Tensors, options SaveOptions) (*Saved, error) {
	r, err := s.newSave(tensors, options)
	if err != nil {
		return nil, err
	}
	var saved *Saved
	a := attempt{unknown: s.inDoubt}
	err = s.client.retry(ctx, &a, func() (err error) {
		saved, err = r.try(ctx, s.client, &a)
		return err
	})
	if err != nil {
		s.inDoubt = errors.Is(err, ErrOutcomeUnknown)
		return nil, err
	}
	s.nextRequest()
	copied := tensors.Clone()
	for name, t := range copied {
		copied[name] = Tensor{DType: t.DType, Shape: t.Shape, Data: t.Data, Buffer: true}
	}
	s.adopt(&download{
		State: State{Rule: NoRule, Parameters: copied, Extra: r.commit.GetExtra()}, position: saved.GetPosition(),
	})
	return saved, nil
}

// saveRequest is one save. It stays the same through its tries.
type saveRequest struct {
	header  *pb.SaveHeader
	tensors []*pb.SavedTensor
	data    [][]byte
	series  []*pb.MetricSeries
	commit  *pb.SaveCommit
}

func (s *Session) newSave(tensors Tensors, options SaveOptions) (*saveRequest, error) {
	step := *cmp.Or(options.Step, new(s.StepCount()+1))
	r := &saveRequest{
		header: &pb.SaveHeader{Session: s.name, After: s.position, Step: step, Id: s.requestID()},
		commit: &pb.SaveCommit{Extra: s.extra}, series: seriesOf(step, options),
	}
	if options.Extra != nil {
		r.commit.Extra = slices.Clone(options.Extra)
	}
	if options.Checkpoint != "" {
		r.commit.Checkpoints = []*pb.NewCheckpoint{{Name: options.Checkpoint, Replace: options.ReplaceCheckpoint}}
	}
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		t, err := tensors[name].declare(name)
		if err != nil {
			return nil, err
		}
		r.tensors = append(r.tensors, &pb.SavedTensor{Name: name, Dtype: t.GetDtype(), Shape: t.GetShape()})
		r.data = append(r.data, tensors[name].Data)
	}
	return r, checkExtra(r.commit.GetExtra())
}

// seriesOf returns a save's metrics in pieces that each fit a message.
func seriesOf(last uint64, options SaveOptions) (pieces []*pb.MetricSeries) {
	open := map[string]*pb.MetricSeries{}
	add := func(step uint64, metrics map[string]float64) {
		for _, name := range slices.Sorted(maps.Keys(metrics)) {
			if series := open[name]; series == nil || len(series.GetSteps()) == seriesPerMessage {
				open[name] = &pb.MetricSeries{Name: name}
				pieces = append(pieces, open[name])
			}
			series := open[name]
			series.Steps, series.Values = append(series.Steps, step), append(series.Values, metrics[name])
		}
	}
	for _, step := range slices.Sorted(maps.Keys(options.Earlier)) {
		add(step, options.Earlier[step])
	}
	add(last, options.Metrics)
	return pieces
}

func (r *saveRequest) try(ctx context.Context, c *Client, a *attempt) (*Saved, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.api.Save(ctx, about{session: r.header.GetSession()})
	if err != nil {
		return nil, err
	}
	err = r.send(stream)
	if err != nil && !errors.Is(err, io.EOF) { // After a failed send, receiving reports why.
		return nil, err
	}
	a.delivered = err == nil
	answer, err := receiveAnswer(stream)
	if err == nil && answer.GetSaved().GetPosition() == nil {
		return nil, badReply("a save was answered with no position")
	}
	return answer.GetSaved(), err
}

func receiveAnswer(stream pb.OptimizerService_SaveClient) (*pb.SaveResponse, error) {
	answer, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return nil, status.Error(codes.Unavailable, "the stream ended before the save was answered")
	}
	return answer, err
}

func (r *saveRequest) send(stream pb.OptimizerService_SaveClient) error {
	if err := stream.Send(&pb.SaveRequest{Header: r.header}); err != nil {
		return err
	}
	for first := 0; first < len(r.tensors); {
		end := first
		for bytes := 0; end < min(len(r.tensors), first+tensorsPerMessage) && bytes < bytesPerListing; end++ {
			r.tensors[end].Checksums = wire.SavedChecksums(r.data[end])
			bytes += len(r.data[end])
		}
		if err := sendWanted(stream, r.tensors[first:end], r.data[first:end]); err != nil {
			return err
		}
		first = end
	}
	for _, series := range r.series {
		if err := stream.Send(&pb.SaveRequest{Metrics: []*pb.MetricSeries{series}}); err != nil {
			return err
		}
	}
	return stream.Send(&pb.SaveRequest{Commit: r.commit})
}

// sendWanted lists tensors, and sends the values of those that the server lacks.
func sendWanted(stream pb.OptimizerService_SaveClient, tensors []*pb.SavedTensor, data [][]byte) error {
	if err := stream.Send(&pb.SaveRequest{Tensors: tensors, Ask: true}); err != nil {
		return err
	}
	answer, err := receiveAnswer(stream)
	if err != nil {
		return err
	}
	for _, index := range answer.GetWanted().GetTensors() {
		if int(index) >= len(data) {
			return badReply("the server wants a tensor that was not listed")
		}
		for piece := range slices.Chunk(data[index], defaultChunkBytes) {
			if err := stream.Send(&pb.SaveRequest{Data: piece}); err != nil {
				return err
			}
		}
	}
	return nil
}
