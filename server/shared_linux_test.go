package server_test

import (
	"context"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/shm"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server"
)

// overSocket returns a client of the same server that goes through a Unix socket.
func (h *harness) overSocket() pb.OptimizerServiceClient {
	address := "unix:" + filepath.Join(h.t.TempDir(), "s")
	listener, err := server.Listen(address)
	require.NoError(h.t, err)
	go func() { _ = h.server.Serve(listener) }()
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(h.t, err)
	h.t.Cleanup(func() { conn.Close() })
	return pb.NewOptimizerServiceClient(conn)
}

func askToShare(t testing.TB, api pb.OptimizerServiceClient) (pb.OptimizerService_StepClient, string) {
	ctx, cancel := context.WithCancel(t.Context())
	t.Cleanup(cancel)
	stream, err := api.Step(ctx)
	require.NoError(t, err)
	require.NoError(t, stream.Send(&pb.StepRequest{Share: true}))
	response, err := stream.Recv()
	require.NoError(t, err)
	return stream, response.GetOffer().GetSocket()
}

func TestSharedMemoryIsOfferedOnceAndOnlyOverAUnixSocket(t *testing.T) {
	h := start(t, server.Config{})
	_, socket := askToShare(t, h)
	require.Empty(t, socket)

	_, socket = askToShare(t, h.overSocket())
	region, err := shm.Fetch(socket, 1<<20)
	require.NoError(t, err)
	region.Close()
	require.Error(t, second(shm.Fetch(socket, 1<<20)))
}

func TestExtentsOutsideTheSharedMemoryAreRefused(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", counter())
	api, good := h.overSocket(), &pb.Extent{Length: 4096}
	for _, extents := range [][2]*pb.Extent{
		{{Offset: 1<<32 - 1, Length: 4096}, {Length: 8}}, {{Length: 1 << 30}, {Length: 8}}, {{Length: 8}, {Length: 8}},
		{good, {Offset: 1<<32 - 4, Length: 8}}, {good, {Length: 2 << 20}}, {nil, {Length: 8}},
	} {
		stream, _ := askToShare(t, api)
		request := &pb.StepRequest{Header: &pb.StepHeader{Session: "run"}, Lend: extents[0], Chunks: []*pb.Chunk{{Tensor: "w", Shared: extents[1]}}}
		require.NoError(t, stream.Send(request))
		refused(t, second(stream.Recv()), "INVALID", "shared memory")
		refused(t, second(h.exchange(request)), "INVALID", "shared memory")
	}
	require.Equal(t, []float64{1}, h.step("run", 0, -1))
}

func TestAClientThatKeepsWritingCannotSplitTheLogFromTheState(t *testing.T) {
	const size = 100_000
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0.5, make([]float64, size)...))
	stream, socket := askToShare(t, h.overSocket())
	region, err := shm.Fetch(socket, 1<<20)
	require.NoError(t, err)
	defer region.Close()

	gradient := tensor.View[float64](region.Bytes)[:size]
	gradient[0] = 1
	ctx, stop := context.WithCancel(h.ctx)
	var scribbler sync.WaitGroup
	scribbler.Go(func() {
		for ctx.Err() == nil {
			gradient[rand.IntN(size)] = 1 + rand.Float64()
		}
	})
	for step := range uint64(20) {
		require.NoError(t, stream.Send(&pb.StepRequest{
			Header: &pb.StepHeader{Session: "run", Step: step}, Lend: &pb.Extent{Offset: 1 << 20, Length: 1 << 20},
			Chunks: []*pb.Chunk{{Tensor: "w", Shared: &pb.Extent{Length: 8 * size}}},
		}))
		require.NoError(t, second(readAnswer(stream)))
	}
	stop()
	scribbler.Wait()

	live := h.digest("run", nil)
	h.restart()
	require.Equal(t, live, h.digest("run", nil))
	require.Negative(t, h.w("run", nil)[0])
}

func TestAnExtentComesBackEvenIfTheAnswerHasNothingToPutInIt(t *testing.T) {
	h := start(t, server.Config{StallTimeout: time.Second})
	h.create("run", vector("momentum", 1, 0, 0, 0))
	stream, _ := askToShare(t, h.overSocket())
	loan := &pb.Extent{Offset: 4096, Length: 4096}
	require.NoError(t, stream.Send(&pb.StepRequest{
		Header: &pb.StepHeader{Session: "run", ReplySlots: []pb.Slot{pb.Slot_SLOT_PROBE}}, Lend: loan, Chunks: []*pb.Chunk{values("w", 1)}, More: true,
	}))
	response, err := stream.Recv()
	require.NoError(t, err)
	require.Equal(t, loan.GetOffset(), response.GetReturned().GetOffset())
}
