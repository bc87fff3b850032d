package server_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// These tests speak to a real server through stock generated code, with no codec or retries of ours.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type harness struct {
	pb.OptimizerServiceClient
	t      testing.TB
	ctx    context.Context
	config server.Config
	server *server.Server
	conn   *grpc.ClientConn
}

func start(t testing.TB, config server.Config) *harness {
	if config.Data == "" {
		config.Data = t.TempDir()
	}
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	h := &harness{t: t, ctx: t.Context(), config: config}
	h.serve()
	t.Cleanup(h.stop)
	return h
}

func (h *harness) serve() {
	srv, err := server.New(h.config)
	require.NoError(h.t, err)
	listener, err := server.Listen("127.0.0.1:0")
	require.NoError(h.t, err)
	go func() { _ = srv.Serve(listener) }()
	// Windows this small make a client that does not read block the server soon.
	h.conn, err = grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(64<<10), grpc.WithStaticConnWindowSize(1<<20))
	require.NoError(h.t, err)
	h.server, h.OptimizerServiceClient = srv, pb.NewOptimizerServiceClient(h.conn)
}

func (h *harness) stop() {
	_ = h.conn.Close()
	require.NoError(h.t, h.server.Stop(context.Background()))
}

func (h *harness) restart() {
	h.stop()
	h.serve()
}

// vector is a state of one float64 tensor, "w".
func vector(rule string, lr, momentum float64, w ...float64) *pb.State {
	return &pb.State{
		Rule: rule, Groups: []*pb.Hyperparameters{{Lr: &lr, Momentum: &momentum}},
		Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{uint64(len(w))}}}, Chunks: []*pb.Chunk{values("w", w...)},
	}
}

func values(tensor string, values ...float64) *pb.Chunk {
	return &pb.Chunk{Tensor: tensor, Values: values}
}

func slotValues(tensor string, slot pb.Slot, values ...float64) *pb.Chunk {
	return &pb.Chunk{Tensor: tensor, Slot: slot, Values: values}
}

func id(writer string, number uint64) *pb.RequestId {
	return &pb.RequestId{Writer: writer, Number: number}
}

func atStep(step uint64) *pb.Point { return &pb.Point{Point: &pb.Point_Step{Step: step}} }

func atCheckpoint(name string) *pb.Point {
	return &pb.Point{Point: &pb.Point_Checkpoint{Checkpoint: name}}
}

func sendAll[Request, Response any](stream grpc.ClientStreamingClient[Request, Response], err error, requests ...*Request) (*Response, error) {
	if err != nil {
		return nil, err
	}
	for _, request := range requests {
		if stream.Send(request) != nil {
			break
		}
	}
	return stream.CloseAndRecv()
}

func (h *harness) tryCreate(requests ...*pb.CreateSessionRequest) (*pb.CreateSessionResponse, error) {
	stream, err := h.CreateSession(h.ctx)
	return sendAll(stream, err, requests...)
}

func (h *harness) create(name string, state *pb.State) *pb.Session {
	return h.createWith(name, state, nil)
}

func (h *harness) createWith(name string, state *pb.State, settings *pb.Settings) *pb.Session {
	h.t.Helper()
	response, err := h.tryCreate(&pb.CreateSessionRequest{Session: name, State: state, Settings: settings})
	require.NoError(h.t, err)
	return response.GetSession()
}

func (h *harness) tryUpload(request *pb.UploadStateRequest) (*pb.Session, error) {
	stream, err := h.UploadState(h.ctx)
	response, err := sendAll(stream, err, request)
	return response.GetSession(), err
}

// answer is all of the messages that answered one step.
type answer struct {
	*pb.Commit
	chunks  []*pb.Chunk
	waiting []*pb.Round
}

func gather(chunks []*pb.Chunk, tensor string, slot pb.Slot) (values []float64) {
	for _, chunk := range chunks {
		if chunk.GetTensor() == tensor && chunk.GetSlot() == slot {
			values = append(values, chunk.GetValues()...)
		}
	}
	return values
}

func (a answer) parameters(tensor string) []float64 {
	return gather(a.chunks, tensor, pb.Slot_SLOT_PARAMETERS)
}

func readAnswer(stream pb.OptimizerService_StepClient) (a answer, err error) {
	for a.Commit == nil {
		response, err := stream.Recv()
		if err != nil {
			return a, err
		}
		a.Commit, a.chunks = response.GetCommit(), append(a.chunks, response.GetChunks()...)
		if response.GetWaiting() != nil {
			a.waiting = append(a.waiting, response.GetWaiting())
		}
	}
	return a, nil
}

// open sends messages on a new stream, which it leaves open.
func (h *harness) open(ctx context.Context, requests ...*pb.StepRequest) pb.OptimizerService_StepClient {
	stream, err := h.Step(ctx)
	require.NoError(h.t, err)
	for _, request := range requests {
		if stream.Send(request) != nil {
			break
		}
	}
	return stream
}

func (h *harness) exchange(requests ...*pb.StepRequest) (answer, error) {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stream := h.open(ctx, requests...)
	_ = stream.CloseSend()
	return readAnswer(stream)
}

func (h *harness) tryStep(header *pb.StepHeader, chunks ...*pb.Chunk) (answer, error) {
	if header.GetReplyFormat() == nil {
		header = proto.CloneOf(header)
		header.ReplyFormat = &pb.Format{Values: true}
	}
	return h.exchange(&pb.StepRequest{Header: header, Chunks: chunks})
}

func (h *harness) stepWith(header *pb.StepHeader, chunks ...*pb.Chunk) answer {
	h.t.Helper()
	a, err := h.tryStep(header, chunks...)
	require.NoError(h.t, err)
	return a
}

// step gives tensor "w" a gradient.
func (h *harness) step(name string, from uint64, gradient ...float64) []float64 {
	h.t.Helper()
	return h.stepWith(&pb.StepHeader{Session: name, Step: from}, values("w", gradient...)).parameters("w")
}

func (h *harness) tryState(name string, at *pb.Point) (*pb.State, error) {
	stream, err := h.DownloadState(h.ctx, &pb.DownloadStateRequest{Session: name, At: at, Format: &pb.Format{Values: true}})
	state := &pb.State{}
	for err == nil {
		var response *pb.DownloadStateResponse
		response, err = stream.Recv()
		proto.Merge(state, response.GetState())
	}
	if errors.Is(err, io.EOF) {
		return state, nil
	}
	return nil, err
}

func (h *harness) state(name string, at *pb.Point) *pb.State {
	h.t.Helper()
	state, err := h.tryState(name, at)
	require.NoError(h.t, err)
	return state
}

func (h *harness) slot(name string, at *pb.Point, slot pb.Slot) []float64 {
	h.t.Helper()
	return gather(h.state(name, at).GetChunks(), "w", slot)
}

func (h *harness) w(name string, at *pb.Point) []float64 {
	h.t.Helper()
	return h.slot(name, at, pb.Slot_SLOT_PARAMETERS)
}

func (h *harness) digest(name string, at *pb.Point) string {
	h.t.Helper()
	response, err := h.GetDigest(h.ctx, &pb.GetDigestRequest{Session: name, At: at})
	require.NoError(h.t, err)
	return response.GetDigest()
}

func (h *harness) show(name string) *pb.Session {
	h.t.Helper()
	response, err := h.GetSession(h.ctx, &pb.GetSessionRequest{Session: name})
	require.NoError(h.t, err)
	return response.GetSession()
}

func (h *harness) checkpoint(name, checkpoint string) {
	h.t.Helper()
	_, err := h.CreateCheckpoint(h.ctx, &pb.CreateCheckpointRequest{Session: name, Name: checkpoint})
	require.NoError(h.t, err)
}

func (h *harness) rewind(name string, to *pb.Point) *pb.Session {
	h.t.Helper()
	response, err := h.Rewind(h.ctx, &pb.RewindRequest{Session: name, To: to})
	require.NoError(h.t, err)
	return response.GetSession()
}

func (h *harness) verify(name string) *pb.VerifySessionResponse {
	h.t.Helper()
	report, err := h.VerifySession(h.ctx, &pb.VerifySessionRequest{Session: name})
	require.NoError(h.t, err)
	return report
}

func errorInfo(err error) *errdetails.ErrorInfo {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info
		}
	}
	return nil
}

// refused checks an error's reason, and that its message says each of some words.
func refused(t testing.TB, err error, reason string, words ...string) map[string]string {
	t.Helper()
	require.Error(t, err)
	require.Equal(t, reason, errorInfo(err).GetReason(), "%v", err)
	for _, word := range words {
		require.Contains(t, status.Convert(err).Message(), word)
	}
	return errorInfo(err).GetMetadata()
}

func second[T any](_ T, err error) error { return err }
