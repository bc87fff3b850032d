package server_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
)

// partial starts a step by writer "a" of "run", whose tensor has two elements, and returns once the server is in it.
func (h *harness) partial() pb.OptimizerService_StepClient {
	stream := h.open(h.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "run", Id: id("a", 1)}, Chunks: []*pb.Chunk{values("w", 1)}, More: true})
	response, err := stream.Recv()
	require.NoError(h.t, err)
	require.Len(h.t, response.GetChunks(), 1, "a chunk is answered before the next is sent")
	return stream
}

var rest = &pb.StepRequest{Chunks: []*pb.Chunk{{Tensor: "w", Offset: 1, Values: []float64{1}}}}

func TestANewAttemptDisplacesTheOldOne(t *testing.T) {
	for writer, reason := range map[string]string{"a": "INTERRUPTED", "b": "DISPLACED"} {
		h := start(t, server.Config{})
		h.create("run", vector("momentum", 1, 0, 0, 0))
		old := h.partial()
		require.Equal(t, []float64{-5, -5}, h.stepWith(&pb.StepHeader{Session: "run", Id: id(writer, 1)}, values("w", 5, 5)).parameters("w"))
		refused(t, second(old.Recv()), reason)
	}
}

func TestReadersAndRefusedRequestsDisplaceNobody(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 1, 0, 0, 0))
	stream := h.partial()
	require.Equal(t, []float64{0, 0}, h.w("run", nil), "provisional results are not visible")
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 7}, values("w", 1, 1))), "STALE_STEP")
	refused(t, second(h.Rewind(h.ctx, &pb.RewindRequest{Session: "run", To: atStep(7)})), "STEP_NOT_KEPT")
	// A displaced step would fail at this message, since more are to come.
	require.NoError(t, stream.Send(&pb.StepRequest{More: true}))
	require.NoError(t, stream.Send(rest))
	require.NoError(t, second(readAnswer(stream)))
	require.Equal(t, []float64{-1, -1}, h.w("run", nil))
}

func TestAStalledStepTimesOutButARestingStreamDoesNot(t *testing.T) {
	h := start(t, server.Config{StallTimeout: 200 * time.Millisecond})
	h.create("run", vector("momentum", 1, 0, 0, 0))
	resting := h.open(h.ctx)
	refused(t, second(h.partial().Recv()), "INTERRUPTED", "sent nothing")
	require.NoError(t, resting.Send(&pb.StepRequest{Header: &pb.StepHeader{Session: "run"}, Chunks: []*pb.Chunk{values("w", 2, 2)}}))
	require.NoError(t, second(readAnswer(resting)))
	require.Equal(t, []float64{-2, -2}, h.w("run", nil))
}

const (
	pieceElements = 1 << 16
	largePieces   = 48 // 24 MiB, which is more than the windows of both sides together.
)

// largeChunks is a whole slot of "w" with one value.
func largeChunks(value float64) (chunks []*pb.Chunk) {
	data := tensor.Bytes(slices.Repeat([]float64{value}, pieceElements))
	for i := range uint64(largePieces) {
		chunks = append(chunks, &pb.Chunk{Tensor: "w", Offset: i * pieceElements, Data: data})
	}
	return chunks
}

func (h *harness) createLarge() {
	state := vector("momentum", 1, 0)
	state.Tensors[0].Shape, state.Chunks = []uint64{largePieces * pieceElements}, nil
	requests := []*pb.CreateSessionRequest{{Session: "run", State: state}}
	for _, chunk := range largeChunks(0) {
		requests = append(requests, &pb.CreateSessionRequest{State: &pb.State{Chunks: []*pb.Chunk{chunk}}})
	}
	require.NoError(h.t, second(h.tryCreate(requests...)))
}

func largeStep(from uint64) []*pb.StepRequest {
	requests := []*pb.StepRequest{{Header: &pb.StepHeader{Session: "run", Step: from}, More: true}}
	for i, chunk := range largeChunks(1) {
		requests = append(requests, &pb.StepRequest{Chunks: []*pb.Chunk{chunk}, More: i < largePieces-1})
	}
	return requests
}

func requireAll(t *testing.T, want float64, chunks []*pb.Chunk) {
	var got []float64
	for _, chunk := range chunks {
		got = append(got, tensor.View[float64](chunk.GetData())...)
	}
	require.Len(t, got, largePieces*pieceElements)
	require.Equal(t, []float64{want}, slices.Compact(got))
}

func TestAClientMaySendEverythingBeforeItReads(t *testing.T) {
	h := start(t, server.Config{})
	h.createLarge()
	a, err := h.exchange(largeStep(0)...)
	require.NoError(t, err)
	requireAll(t, -1, a.chunks)

	bad := largeStep(1)
	bad[8].Chunks[0].Tensor = "nope"
	refused(t, second(h.exchange(bad...)), "INVALID", "nope")
}

func TestSlowReadersEachGetTheStateTheyAskedFor(t *testing.T) {
	h := start(t, server.Config{})
	h.createLarge()
	var readers []func() []*pb.Chunk
	for step := range uint64(4) {
		stream, err := h.DownloadState(h.ctx, &pb.DownloadStateRequest{Session: "run", Slots: []pb.Slot{parameters}})
		require.NoError(t, err)
		first, err := stream.Recv()
		require.NoError(t, err)
		readers = append(readers, func() []*pb.Chunk {
			for chunks := first.GetState().GetChunks(); ; {
				response, err := stream.Recv()
				if errors.Is(err, io.EOF) {
					return chunks
				}
				require.NoError(t, err)
				chunks = append(chunks, response.GetState().GetChunks()...)
			}
		})
		require.NoError(t, second(h.exchange(largeStep(step)...)))
	}
	for step, read := range readers {
		requireAll(t, 0-float64(step), read())
	}
}

func TestAnAnswerThatNobodyReadsIsGivenUpOnceTheSessionMovesOn(t *testing.T) {
	h := start(t, server.Config{StallTimeout: time.Hour})
	h.createLarge()
	abandoned := h.open(h.ctx, largeStep(0)...)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.EqualValues(t, 1, h.show("run").GetPosition().GetStep())
	}, time.Minute, time.Millisecond)
	require.NoError(t, second(h.exchange(largeStep(1)...)))
	h.awaitMetric("optstate_open_streams", 0)
	refused(t, second(readAnswer(abandoned)), "OUTCOME_UNKNOWN", "moved on")
}

func TestOpenStreamsCannotBlockAStop(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 1, 0, 0, 0))
	h.create("other", vector("momentum", 1, 0, 0))
	resting := h.open(h.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "other"}, Chunks: []*pb.Chunk{values("w", 1)}})
	require.NoError(t, second(readAnswer(resting)))
	watch, err := healthpb.NewHealthClient(h.conn).Watch(h.ctx, &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	health, err := watch.Recv()
	require.NoError(t, err)
	require.Equal(t, healthpb.HealthCheckResponse_SERVING, health.GetStatus())
	inFlight := h.partial()

	stopped := make(chan error)
	go func() { stopped <- h.server.Stop(h.ctx) }()
	refused(t, second(resting.Recv()), "INTERRUPTED", "stopping")
	require.NoError(t, inFlight.Send(rest))
	require.NoError(t, second(readAnswer(inFlight)), "a step in flight may finish")
	require.NoError(t, <-stopped)

	h.restart()
	require.Equal(t, []float64{-1, -1}, h.w("run", nil))
	stuck := h.open(h.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "run", Step: 1}, Chunks: []*pb.Chunk{values("w", 1)}, More: true})
	require.NoError(t, second(stuck.Recv()))
	expired, cancel := context.WithCancel(h.ctx)
	cancel()
	require.NoError(t, h.server.Stop(expired))
	require.Error(t, second(stuck.Recv()))
}

type panickingStore struct{ store.Store }

func (panickingStore) Open(string) (store.Log, error) { panic("secret detail") }

type lockedBuffer struct {
	sync.Mutex
	bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.Buffer.Write(p)
}

func TestAPanicReachesTheLogAndNotTheClient(t *testing.T) {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	var log lockedBuffer
	h := start(t, server.Config{Store: panickingStore{files}, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for _, err := range []error{
		second(h.GetSession(h.ctx, &pb.GetSessionRequest{Session: "run"})),
		second(h.tryStep(&pb.StepHeader{Session: "run"})),
	} {
		refused(t, err, "INTERNAL")
		require.NotRegexp(t, `secret|goroutine|\.go:`, status.Convert(err).Proto().String())
	}
	h.stop()
	require.Regexp(t, `secret detail.*stream_test\.go`, log.String())
}
