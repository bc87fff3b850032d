package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/internal/shm"
)

// layout is tensors of bytes, one after another in shared memory, at offsets that are not aligned.
type layout struct {
	tensors []*pb.SavedTensor
	size    int
}

func newLayout(sizes ...int) (l layout) {
	for i, size := range sizes {
		l.tensors = append(l.tensors, &pb.SavedTensor{
			Name: fmt.Sprint("t", i), Dtype: pb.DType_D_TYPE_UINT8, Shape: []uint64{uint64(size)}, Offset: uint64(l.size + 24),
		})
		l.size += 24 + size
	}
	return l
}

func (l layout) in(memory []byte, index int) []byte {
	return memory[l.tensors[index].GetOffset():][:l.tensors[index].GetShape()[0]]
}

// stamp marks each page of a tensor with its place and the step. Every third tensor never changes.
func stamp(data []byte, index int, step uint64) {
	if index%3 == 1 {
		step = 0
	}
	for offset := 0; offset+8 <= len(data); offset += 4096 {
		binary.LittleEndian.PutUint64(data[offset:], step<<44^uint64(index)<<36^uint64(offset))
	}
}

func requireStamped(t *testing.T, data []byte, index int, step uint64) {
	want := make([]byte, len(data))
	stamp(want, index, step)
	require.True(t, string(want) == string(data), "tensor %d is not that of step %d", index, step)
}

func serveOnSocket(t *testing.T, flags ...string) (*servertest.Process, pb.OptimizerServiceClient) {
	p := servertest.NewProcess(t, flags...)
	p.Address = "unix:" + filepath.Join(t.TempDir(), "s")
	p.Start()
	conn, err := grpc.NewClient(p.Address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: time.Millisecond, Multiplier: 2, MaxDelay: 20 * time.Millisecond},
			MinConnectTimeout: servertest.Patience,
		}))
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return p, pb.NewOptimizerServiceClient(conn)
}

// saveShared makes one try at a save through shared memory.
func (l layout) saveShared(ctx context.Context, api pb.OptimizerServiceClient, step uint64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := api.Save(ctx, grpc.WaitForReady(true))
	if err != nil {
		return err
	}
	_ = stream.Send(&pb.SaveRequest{Share: true})
	answer, err := stream.Recv()
	if err != nil {
		return err
	}
	region, err := shm.Lend(answer.GetSocket().GetName(), l.size)
	if err != nil {
		return status.Error(codes.Unavailable, err.Error())
	}
	defer region.Close()
	_ = stream.Send(&pb.SaveRequest{Header: &pb.SaveHeader{
		Session: "shared", After: &pb.Position{Step: step - 1}, Step: step, Id: &pb.RequestId{Writer: "w", Number: step}, Shared: true,
	}})
	for i := range l.tensors {
		stamp(l.in(region.Bytes, i), i, step)
		_ = stream.Send(&pb.SaveRequest{Tensors: l.tensors[i : i+1]})
	}
	_ = stream.Send(&pb.SaveRequest{Commit: &pb.SaveCommit{}})
	_, err = stream.Recv()
	return err
}

func (l layout) requireShared(t *testing.T, api pb.OptimizerServiceClient, step uint64) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stream, err := api.Load(ctx, grpc.WaitForReady(true))
	require.NoError(t, err)
	receive := func() *pb.LoadResponse {
		answer, err := stream.Recv()
		require.NoError(t, err)
		return answer
	}
	require.NoError(t, stream.Send(&pb.LoadRequest{Session: "shared", Share: true}))
	require.Equal(t, step, receive().GetPosition().GetStep())
	region, err := shm.Lend(receive().GetSocket().GetName(), l.size)
	require.NoError(t, err)
	defer region.Close()
	request := &pb.LoadRequest{Shared: true}
	for _, tensor := range l.tensors {
		request.Reads = append(request.Reads, &pb.Read{Tensor: tensor.GetName(), Offset: tensor.GetOffset()})
	}
	require.NoError(t, stream.Send(request))
	for checked := 0; checked < len(l.tensors); {
		for done := int(receive().GetDone()); checked < done; checked++ {
			requireStamped(t, l.in(region.Bytes, checked), checked, step)
		}
	}
}

// A lost save would make the next one stale, and a part that was collected too soon would fail the verification.
func TestSavesThroughKills(t *testing.T) {
	random := rand.New(rand.NewPCG(servertest.Seed(t), 0))
	p, api := serveOnSocket(t, "--snapshot-records", "5")
	c, l := servertest.Connect(t, p.Address), newLayout(300_001, 400_000, 13, 0, 70_000, 5000, 600_000)
	small := client.WithSettings(client.Settings{Retention: &client.Retention{Bytes: new(uint64(4 << 20))}})
	create(t, c, "shared", &client.State{Rule: client.NoRule}, small)
	streamed := create(t, c, "streamed", &client.State{Rule: client.NoRule}, small)

	var done atomic.Bool
	defer done.Store(true)
	var steps [2]atomic.Uint64
	savers, ctx := errgroup.WithContext(t.Context())
	savers.Go(func() error {
		for doubtful := false; !done.Load() || doubtful; {
			err := l.saveShared(ctx, api, steps[0].Load()+1)
			doubtful = status.Code(err) == codes.Unavailable
			if err == nil {
				steps[0].Add(1)
			} else if !doubtful {
				return err
			}
		}
		return nil
	})
	savers.Go(func() error {
		memory, tensors := make([]byte, l.size), client.Tensors{}
		for !done.Load() {
			for i, tensor := range l.tensors {
				stamp(l.in(memory, i), i, streamed.StepCount()+1)
				tensors[tensor.GetName()] = client.NewTensor(l.in(memory, i))
			}
			if _, err := streamed.Save(ctx, tensors, client.SaveOptions{}); err != nil {
				return err
			}
			steps[1].Add(1)
		}
		return nil
	})
	for range servertest.Scale(12, 300) {
		watched := &steps[random.IntN(len(steps))]
		before := watched.Load()
		require.Eventually(t, func() bool { return watched.Load() > before || ctx.Err() != nil }, servertest.Patience, time.Millisecond)
		time.Sleep(time.Duration(random.Int64N(int64(30 * time.Millisecond))))
		p.Crash()
	}
	done.Store(true)
	require.NoError(t, savers.Wait())
	p.Crash()

	l.requireShared(t, api, steps[0].Load())
	resumed := open(t, c, "streamed")
	require.Equal(t, steps[1].Load(), resumed.StepCount())
	for i, tensor := range l.tensors {
		requireStamped(t, resumed.Parameters()[tensor.GetName()].Data, i, resumed.StepCount())
	}
	assert.NotContains(t, through(t, p).ok("verify"), "damaged")
}

func TestASavedStateIsFarLargerThanTheServer(t *testing.T) {
	if servertest.Race() {
		t.Skip("the race detector has memory of its own")
	}
	p, api := serveOnSocket(t, "--memory-budget", "64MiB")
	size := servertest.Scale(160, 1600) << 20
	l := newLayout(size, 1000, size/2+1, size/2)
	session := create(t, servertest.Connect(t, p.Address), "shared", &client.State{Rule: client.NoRule})
	require.NoError(t, l.saveShared(t.Context(), api, 1))
	l.requireShared(t, api, 1)
	_, err := session.Fork(t.Context(), "fork", client.ForkOptions{})
	require.NoError(t, err)
	through(t, p).ok("verify", "fork")

	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	require.NoError(t, err)
	peak, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)[1]))
	require.NoError(t, err)
	t.Logf("the server peaked at %d MiB for a state of %d MiB", peak>>10, l.size>>20)
	assert.Less(t, peak>>10, 256)
}
