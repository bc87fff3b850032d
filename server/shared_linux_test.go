package server_test

import (
	"context"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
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

// share returns a stream with its memory, as elements of the harness's tensors.
func (h *harness) share() (pb.OptimizerService_StepClient, []float64) {
	stream, socket := askToShare(h.t, h.overSocket())
	region, err := shm.Fetch(socket, 2<<20)
	require.NoError(h.t, err)
	h.t.Cleanup(region.Close)
	return stream, tensor.View[float64](region.Bytes)
}

func sharedGradient(offset, at, count int) *pb.Chunk {
	return &pb.Chunk{Tensor: "w", Slot: pb.Slot_SLOT_GRADIENT, Offset: uint64(offset), Shared: &pb.Extent{Offset: uint32(8 * at), Length: uint32(8 * count)}}
}

func TestAClientThatKeepsWritingCannotSplitTheLogFromTheState(t *testing.T) {
	const size = 50_003
	for name, loan := range map[string]*pb.Extent{"in place": {Length: 1 << 20}, "elsewhere": {Offset: 1 << 20, Length: 1 << 20}} {
		t.Run("answered "+name, func(t *testing.T) {
			h := start(t, server.Config{})
			h.create("run", vector("momentum", 0.5, 0.5, make([]float64, size)...))
			stream, memory := h.share()
			memory[0] = 1
			ctx, stop := context.WithCancel(h.ctx)
			var scribbler sync.WaitGroup
			scribbler.Go(func() {
				for ctx.Err() == nil {
					memory[rand.IntN(size)] = 1 + rand.Float64()
				}
			})
			defer scribbler.Wait()
			defer stop()
			for step := range uint64(40) {
				header := &pb.StepHeader{Session: "run", Step: step}
				require.NoError(t, stream.Send(&pb.StepRequest{Header: header, Lend: loan, Chunks: []*pb.Chunk{sharedGradient(0, 0, size)}}))
				require.NoError(t, second(readAnswer(stream)))
			}

			live := h.digest("run", nil)
			h.restart()
			require.Equal(t, live, h.digest("run", nil))
			require.NotZero(t, h.w("run", nil)[0])
		})
	}
}

func TestTheAnswerIsRightWhereverTheChunksLie(t *testing.T) {
	const size, room = 1000, 8192
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0, make([]float64, size)...))
	stream, memory := h.share()
	rng, want := rand.New(rand.NewPCG(1, 2)), make([]float64, size)
	for step := range uint64(200) {
		for i := range room {
			memory[i] = float64(rng.IntN(100))
		}
		request := &pb.StepRequest{Header: &pb.StepHeader{Session: "run", Step: step}, Lend: &pb.Extent{Offset: 8 * uint32(rng.IntN(3)), Length: 8 * room}}
		if rng.IntN(3) == 0 { // Some chunks are then too large to be answered whole.
			request.Header.ReplyFormat = &pb.Format{ChunkBytes: 2048}
		}
		// Chunks follow one another, with gaps, or else lie anywhere and may overlap.
		for offset, at, anywhere := 0, 0, rng.IntN(3) == 0; offset < size; {
			count := min(1+rng.IntN(400), size-offset)
			if at += rng.IntN(9); anywhere {
				at = rng.IntN(size)
			}
			chunk := sharedGradient(offset, at, count)
			if rng.IntN(8) == 0 {
				chunk.Shared, chunk.Data = nil, tensor.Bytes(slices.Clone(memory[at:at+count]))
			}
			for i, gradient := range memory[at : at+count] {
				want[offset+i] -= gradient / 2
			}
			request.Chunks, offset, at = append(request.Chunks, chunk), offset+count, at+count
		}
		require.NoError(t, stream.Send(request))
		a, err := readAnswer(stream)
		require.NoError(t, err)
		var got []float64
		for _, chunk := range a.chunks {
			require.EqualValues(t, len(got), chunk.GetOffset())
			got = append(got, memory[chunk.GetShared().GetOffset()/8:][:chunk.GetShared().GetLength()/8]...)
		}
		require.True(t, slices.Equal(want, got), "step %d", step)
	}
	h.restart()
	require.True(t, slices.Equal(want, h.w("run", nil)))
}

func TestTheAnswerTakesTheGradientsPlace(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0, 0, 0))
	stream, memory := h.share()
	copy(memory[64:], []float64{2, -4})
	require.NoError(t, stream.Send(&pb.StepRequest{
		Header: &pb.StepHeader{Session: "run"}, Lend: &pb.Extent{Length: 4096}, Chunks: []*pb.Chunk{sharedGradient(0, 64, 2)},
	}))
	require.NoError(t, second(readAnswer(stream)))
	require.Equal(t, []float64{-1, 2}, memory[64:66])
}

func TestALargeAnswerComesWhileTheDiskIsWaitedFor(t *testing.T) {
	const half = 100_000
	h, verdicts := startGated(t)
	h.create("run", vector("momentum", 0.5, 0, make([]float64, 2*half)...))
	stream, memory := h.share()
	memory[0], memory[2*half-1] = 2, -4
	require.NoError(t, stream.Send(&pb.StepRequest{
		Header: &pb.StepHeader{Session: "run", ReplyFormat: &pb.Format{ChunkBytes: 1 << 20}}, Lend: &pb.Extent{Length: 2 << 20},
		Chunks: []*pb.Chunk{sharedGradient(0, 0, half), sharedGradient(half, half, half)},
	}))
	early, err := stream.Recv()
	require.NoError(t, err)
	require.Nil(t, early.GetCommit())
	require.Len(t, early.GetChunks(), 2)
	require.Equal(t, []float64{-1, 2}, []float64{memory[0], memory[2*half-1]})

	verdicts <- nil
	require.EqualValues(t, 1, h.answered(stream).GetPosition().GetStep())
}

func TestABadGradientIsNamedAlthoughItsAnswerTookItsPlace(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0, make([]float64, 100)...))
	stream, memory := h.share()
	memory[3], memory[40] = 1, math.Inf(1)
	require.NoError(t, stream.Send(&pb.StepRequest{
		Header: &pb.StepHeader{Session: "run"}, Lend: &pb.Extent{Length: 4096}, Chunks: []*pb.Chunk{sharedGradient(0, 0, 100)},
	}))
	refused(t, second(stream.Recv()), "NOT_FINITE", "element 40 of the gradient is +Inf")
	require.Equal(t, make([]float64, 100), h.w("run", nil))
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
