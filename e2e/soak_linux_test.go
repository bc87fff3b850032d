package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/stat"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/access"
)

// rudeClients each misbehave once, until the server ends it, on a session of their own name.
var rudeClients = map[string]func(context.Context, pb.OptimizerServiceClient) error{
	"stalled": func(ctx context.Context, api pb.OptimizerServiceClient) error {
		return stepUntilEnded(ctx, api, &pb.StepRequest{Header: &pb.StepHeader{Session: "rude.stalled"}, More: true}, nil)
	},
	"trickling": func(ctx context.Context, api pb.OptimizerServiceClient) error {
		return stepUntilEnded(ctx, api, &pb.StepRequest{Header: &pb.StepHeader{Session: "rude.trickling"}, More: true}, func(i int) *pb.StepRequest {
			time.Sleep(100 * time.Millisecond)
			return &pb.StepRequest{Chunks: []*pb.Chunk{{Tensor: "w", Offset: uint64(i), Values: []float64{1}}}, More: true}
		})
	},
	"deaf": func(ctx context.Context, api pb.OptimizerServiceClient) error {
		stream, err := api.DownloadState(ctx, &pb.DownloadStateRequest{Session: "rude.deaf"})
		for time.Sleep(1500 * time.Millisecond); err == nil; {
			_, err = stream.Recv()
		}
		return err
	},
	"huge-message": func(ctx context.Context, api pb.OptimizerServiceClient) error {
		return stepUntilEnded(ctx, api, &pb.StepRequest{Chunks: []*pb.Chunk{{Data: make([]byte, 5<<20)}}}, nil)
	},
	"huge-model": func(ctx context.Context, api pb.OptimizerServiceClient) error {
		header := &pb.StepHeader{Session: "rude.huge-model", AddTensors: []*pb.Tensor{{Name: "huge", Shape: []uint64{1 << 36}}}}
		return stepUntilEnded(ctx, api, &pb.StepRequest{Header: header}, nil)
	},
	// Unchecked, these streams would queue 1 GiB while they wait for a round that never closes.
	"flooding": func(ctx context.Context, api pb.OptimizerServiceClient) (err error) {
		junk, ended := &pb.StepRequest{Chunks: []*pb.Chunk{{Data: make([]byte, 1<<20)}}}, make(chan error)
		for worker := range 64 {
			header := &pb.StepHeader{Session: "rude.round", Worker: fmt.Sprint(worker)}
			first := &pb.StepRequest{Header: header, Chunks: []*pb.Chunk{{Tensor: "w", Values: []float64{1}}}}
			go func() { ended <- stepUntilEnded(ctx, api, first, func(int) *pb.StepRequest { return junk }) }()
		}
		for range 64 {
			err = <-ended
		}
		return err
	},
	"hoarding": func(ctx context.Context, api pb.OptimizerServiceClient) (err error) {
		for err == nil {
			if _, err = api.Step(ctx); err == nil {
				_, err = api.ListSessions(ctx, &pb.ListSessionsRequest{Prefix: "rude.none"})
			}
		}
		return err
	},
	// Together these sessions are several times the memory budget.
	"sprawling": func(ctx context.Context, api pb.OptimizerServiceClient) (err error) {
		for i := 0; i < 12 && err == nil; i++ {
			name := fmt.Sprint("rude.copy", i)
			_, _ = api.Fork(ctx, &pb.ForkRequest{Session: "rude.sprawling", NewSession: name}) // Only the first time does it succeed.
			_, err = api.GetSession(ctx, &pb.GetSessionRequest{Session: name})
		}
		return err
	},
}

func stepUntilEnded(ctx context.Context, api pb.OptimizerServiceClient, first *pb.StepRequest, next func(int) *pb.StepRequest) error {
	stream, err := api.Step(ctx)
	for i, request := 0, first; err == nil && stream.Send(request) == nil && next != nil; i++ {
		request = next(i)
	}
	for err == nil {
		_, err = stream.Recv()
	}
	return err
}

func TestSoakBesideRudeClients(t *testing.T) {
	const memoryCap = 768 << 20
	duration := time.Duration(servertest.Scale(9, 300)) * time.Second
	tokens, data := filepath.Join(t.TempDir(), "tokens"), t.TempDir()
	admin := servertest.Token(t, tokens, "admin", access.Admin, "")
	s := startSite(t, append(words("--memory-budget 64MiB --transfer-memory 32MiB --stall-timeout 1s --max-streams 400"), "--tokens", tokens, "--data", data)...)
	if !servertest.Race() { // The detector's own memory is far more.
		require.NoError(t, unix.Prlimit(s.pid, unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))
	}
	metric := func(series string) float64 {
		_, body := s.get("/metrics", admin)
		return servertest.Metric(t, body, series)
	}
	idleGoroutines := metric("go_goroutines")
	setup := servertest.Connect(t, s.address, client.WithToken(admin))
	create(t, setup, "rude.round", servertest.NewTwin(t, optimizer.Momentum, 1).Start, client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 100}})).Close()
	for name := range rudeClients {
		create(t, setup, "rude."+name, servertest.NewTwin(t, optimizer.Momentum, 500_000).Start).Close()
	}

	ctx, stop := context.WithTimeout(t.Context(), duration)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	var mu sync.Mutex
	refusals := map[string]string{}
	for name, misbehave := range rudeClients {
		ctx := metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+servertest.Token(t, tokens, name, access.Worker, "rude."))
		conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10))
		require.NoError(t, err)
		running.Go(func() {
			defer conn.Close()
			for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
				once, cancel := context.WithCancel(ctx)
				err := misbehave(once, pb.NewOptimizerServiceClient(conn))
				cancel()
				mu.Lock()
				refusals[name] = fmt.Sprintf("%.4000s\n%v", refusals[name], err)
				mu.Unlock()
			}
		})
	}
	rules := []optimizer.Rule{optimizer.Nesterov, optimizer.Adam, optimizer.SGD}
	twins, acknowledged := make([]*servertest.Twin, len(rules)), make([]uint64, len(rules))
	for i, rule := range rules {
		c := servertest.Connect(t, s.address, client.WithToken(servertest.Token(t, tokens, string(rule), access.Worker, "good.")))
		twins[i] = servertest.NewTwin(t, rule, 50_000)
		session := create(t, c, "good."+string(rule), twins[i].Start, client.WithSettings(client.Settings{Retention: &client.Retention{Bytes: new(uint64(16 << 20))}}))
		running.Go(func() {
			defer c.Close()
			for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				if _, err := session.Step(t.Context(), servertest.NextGradient(session)); !assert.NoError(t, err) {
					return
				}
				acknowledged[i]++
			}
		})
	}

	var resident []float64
	for ; ctx.Err() == nil; time.Sleep(duration / 60) {
		resident = append(resident, metric("process_resident_memory_bytes")/(1<<20))
	}
	running.Wait()
	third := len(resident) / 3
	middle, last := stat.Mean(resident[third:2*third], nil), stat.Mean(resident[2*third:], nil)
	t.Logf("resident MiB: %.0f in the middle third, %.0f in the last, %.0f at most; steps: %v", middle, last, slices.Max(resident), acknowledged)
	// A third of the short run is about one flood, which fills the transfer memory and leaves as much garbage.
	assert.Less(t, last, middle+float64(servertest.Scale(64, 24)), "memory levels off")

	for name, want := range map[string]string{
		"stalled": "sent nothing", "trickling": "bytes a second", "deaf": "read nothing",
		"huge-message": "the limit is 4 MiB", "huge-model": "--max-session-bytes", "hoarding": "--max-streams",
	} {
		assert.Contains(t, refusals[name], want, name)
	}
	assert.Positive(t, metric(`optstate_closed_connections_total{cause="transfer_memory"}`))
	assert.Positive(t, metric("optstate_unloaded_sessions_total"))
	setup.Close()
	assert.Eventually(t, func() bool {
		return metric("optstate_open_streams")+metric("optstate_transfer_backlog_bytes") == 0 && metric("go_goroutines") <= idleGoroutines+8
	}, servertest.Patience, 50*time.Millisecond, "nothing is left behind")

	s.stop()
	after := servertest.Connect(t, startSite(t, "--data", data).address)
	for i, rule := range rules {
		assert.Greater(t, acknowledged[i], uint64(10))
		twins[i].RequireSame(open(t, after, "good."+string(rule)), acknowledged[i])
	}
	for name := range rudeClients {
		assert.Zero(t, open(t, after, "rude."+name).StepCount(), name)
	}
}
