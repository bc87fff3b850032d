package bench_test

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
)

const lr, momentum = 0.01, 0.9

// BenchmarkStep times one Nesterov SGD step, with client and server in one process so that a profile shows both.
// TMPDIR must be on a real disk.
func BenchmarkStep(b *testing.B) {
	for _, size := range []struct {
		name     string
		elements int
	}{{"1k", 1_000}, {"1M", 1_000_000}, {"25M", 25_000_000}} {
		gradient := servertest.Normal[float32](rand.New(rand.NewPCG(1, 2)), size.elements)
		b.Run(size.name+"/plain-grpc", func(b *testing.B) { measure(b, plainStep(b, gradient)) })
		b.Run(size.name+"/durable", func(b *testing.B) { measure(b, ourStep(b, gradient, "127.0.0.1:0", 1, pb.Durability_DURABILITY_STEP)) })
		b.Run(size.name+"/durable-1000-tensors", func(b *testing.B) {
			measure(b, ourStep(b, gradient, "127.0.0.1:0", 1000, pb.Durability_DURABILITY_STEP))
		})
		for name, durability := range map[string]pb.Durability{"durable": pb.Durability_DURABILITY_STEP, "checkpoint": pb.Durability_DURABILITY_CHECKPOINT} {
			b.Run(size.name+"/shared-"+name, func(b *testing.B) {
				measure(b, ourStep(b, gradient, "unix:"+filepath.Join(b.TempDir(), "s"), 1, durability))
			})
		}
	}
}

func measure(b *testing.B, step func() error) {
	for range 3 {
		require.NoError(b, step())
	}
	var times []time.Duration
	b.ReportAllocs()
	for b.Loop() {
		began := time.Now()
		if err := step(); err != nil {
			b.Fatal(err)
		}
		times = append(times, time.Since(began))
	}
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2]), "p50-ns")
	b.ReportMetric(float64(times[len(times)*99/100]), "p99-ns")
}

func ourStep(b *testing.B, gradient []float32, address string, tensors int, durability pb.Durability) func() error {
	srv, err := server.New(server.Config{Data: b.TempDir(), Logger: slog.New(slog.DiscardHandler)})
	require.NoError(b, err)
	listener, err := server.Listen(address)
	require.NoError(b, err)
	go func() { _ = srv.Serve(listener) }()
	b.Cleanup(func() { require.NoError(b, srv.Stop(context.Background())) })
	if listener.Addr().Network() == "tcp" {
		address = listener.Addr().String()
	}
	gradients := client.Tensors{}
	for part := range slices.Chunk(gradient, len(gradient)/tensors) {
		gradients[fmt.Sprint("layer.", len(gradients))] = client.NewTensor(part)
	}
	state := &client.State{Rule: optimizer.SGD, Parameters: gradients, Groups: []*client.Hyperparameters{{Lr: new(lr), Momentum: new(momentum), Nesterov: new(true)}}}
	s := servertest.Create(b, servertest.Connect(b, address), "run", state, client.WithSettings(client.Settings{Durability: durability}))
	b.Cleanup(s.Close)
	return func() error {
		_, err := s.Step(b.Context(), gradients)
		return err
	}
}

// plainServer is what one would write first: grpc-go's defaults, one message each way, and nothing stored.
type plainServer struct {
	pb.UnimplementedOptimizerServiceServer
	x, v []float32
}

func (s *plainServer) Step(stream pb.OptimizerService_StepServer) error {
	for {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		for i, g := range tensor.View[float32](request.GetChunks()[0].GetData()) {
			s.v[i] = momentum*s.v[i] + g
			s.x[i] -= lr * (g + momentum*s.v[i])
		}
		if err := stream.Send(&pb.StepResponse{Chunks: []*pb.Chunk{{Data: tensor.Bytes(s.x)}}}); err != nil {
			return err
		}
	}
}

func plainStep(b *testing.B, gradient []float32) func() error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(b, err)
	srv := grpc.NewServer(grpc.MaxRecvMsgSize(math.MaxInt32))
	pb.RegisterOptimizerServiceServer(srv, &plainServer{x: slices.Clone(gradient), v: make([]float32, len(gradient))})
	go func() { _ = srv.Serve(listener) }()
	b.Cleanup(srv.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	require.NoError(b, err)
	b.Cleanup(func() { conn.Close() })
	stream, err := pb.NewOptimizerServiceClient(conn).Step(b.Context())
	require.NoError(b, err)
	return func() error {
		if err := stream.Send(&pb.StepRequest{Chunks: []*pb.Chunk{{Data: tensor.Bytes(gradient)}}}); err != nil {
			return err
		}
		_, err := stream.Recv()
		return err
	}
}
