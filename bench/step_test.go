package bench_test

import (
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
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
)

const (
	lr, momentum = 0.01, 0.9
	// plainVariable turns the test binary into the plain server.
	plainVariable = "OPTSTATE_BENCH_PLAIN_SERVER"
)

func TestMain(m *testing.M) {
	if os.Getenv(plainVariable) == "" {
		servertest.Main(m)
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(listener.Addr())
	srv := grpc.NewServer(grpc.MaxRecvMsgSize(math.MaxInt32))
	pb.RegisterOptimizerServiceServer(srv, &plainServer{})
	log.Fatal(srv.Serve(listener))
}

// BenchmarkStep times one Nesterov SGD step, with the server in a process of its own. TMPDIR must be on a real
// disk.
func BenchmarkStep(b *testing.B) {
	for _, size := range []struct {
		name     string
		elements int
	}{{"1k", 1_000}, {"1M", 1_000_000}, {"25M", 25_000_000}} {
		gradient := servertest.Normal[float32](rand.New(rand.NewPCG(1, 2)), size.elements)
		b.Run(size.name+"/plain-grpc", func(b *testing.B) { measure(b, plainStep(b, gradient)) })
		b.Run(size.name+"/durable", func(b *testing.B) {
			measure(b, ourStep(b, gradient, "127.0.0.1:0", 1, pb.Durability_DURABILITY_STEP))
		})
		b.Run(size.name+"/durable-1000-tensors", func(b *testing.B) {
			measure(b, ourStep(b, gradient, "127.0.0.1:0", 1000, pb.Durability_DURABILITY_STEP))
		})
		for name, durability := range map[string]pb.Durability{
			"durable": pb.Durability_DURABILITY_STEP, "checkpoint": pb.Durability_DURABILITY_CHECKPOINT,
		} {
			b.Run(size.name+"/shared-"+name, func(b *testing.B) {
				measure(b, ourStep(b, gradient, "unix:"+filepath.Join(b.TempDir(), "s"), 1, durability))
			})
		}
	}
}

func measure(b *testing.B, step func() error) {
	// Long enough for a large session to fill its retention, as in any real run.
	for began := time.Now(); time.Since(began) < 3*time.Second; {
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
	process := servertest.NewProcess(b)
	process.Address = address
	process.Start()
	gradients := client.Tensors{}
	for part := range slices.Chunk(gradient, len(gradient)/tensors) {
		gradients[fmt.Sprint("layer.", len(gradients))] = client.NewTensor(part)
	}
	state := &client.State{
		Rule: optimizer.SGD, Parameters: gradients, Groups: []*client.Hyperparameters{
			{Lr: new(lr), Momentum: new(momentum), Nesterov: new(true)},
		},
	}
	s := servertest.Create(b, servertest.Connect(b, process.Address), "run", state,
		client.WithSettings(client.Settings{Durability: durability}))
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
		gradient := tensor.View[float32](request.GetChunks()[0].GetData())
		if s.x == nil {
			s.x, s.v = slices.Clone(gradient), make([]float32, len(gradient))
		}
		for i, g := range gradient {
			s.v[i] = momentum*s.v[i] + g
			s.x[i] -= lr * (g + momentum*s.v[i])
		}
		if err := stream.Send(&pb.StepResponse{Chunks: []*pb.Chunk{{Data: tensor.Bytes(s.x)}}}); err != nil {
			return err
		}
	}
}

func plainStep(b *testing.B, gradient []float32) func() error {
	child := exec.CommandContext(b.Context(), os.Args[0])
	child.Env = append(os.Environ(), plainVariable+"=1")
	output, err := child.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, child.Start())
	b.Cleanup(func() { _ = child.Wait() })
	var address string
	_, err = fmt.Fscanln(output, &address)
	require.NoError(b, err)
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()),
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
