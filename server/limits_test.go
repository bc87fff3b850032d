package server_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

func (h *harness) metric(series string) float64 {
	families, err := h.server.Metrics().Gather()
	require.NoError(h.t, err)
	var text strings.Builder
	for _, family := range families {
		require.NoError(h.t, second(expfmt.MetricFamilyToText(&text, family)))
	}
	return servertest.Metric(h.t, text.String(), series)
}

func (h *harness) awaitMetric(series string, want float64) {
	h.t.Helper()
	require.Eventually(h.t, func() bool { return h.metric(series) == want }, servertest.Patience, 5*time.Millisecond, "%s = %v", series, want)
}

func (h *harness) list() error { return second(h.ListSessions(h.ctx, &pb.ListSessionsRequest{})) }

func TestOneClientGetsHalfOfTheStreams(t *testing.T) {
	h := startWithTokens(t, server.Config{MaxStreams: 4})
	greedy, other := h.as("greedy", access.Worker, ""), h.as("other", access.Worker, "")
	ctx, release := context.WithCancel(greedy.ctx)
	defer release()
	greedy.open(ctx)
	greedy.open(ctx)
	h.awaitMetric("optstate_open_streams", 2)
	err := second(greedy.open(ctx).Recv())
	refused(t, err, "BUSY", `token "greedy"`, "--max-streams")
	assert.Equal(t, codes.Unavailable, status.Code(err))
	refused(t, greedy.list(), "BUSY")
	require.NoError(t, other.list())

	other.open(other.ctx)
	other.open(other.ctx)
	h.awaitMetric("optstate_open_streams", 4)
	refused(t, h.list(), "BUSY", "the server has 4")
	require.NoError(t, second(healthpb.NewHealthClient(h.conn).Check(t.Context(), &healthpb.HealthCheckRequest{})))
	release()
	h.awaitMetric("optstate_open_streams", 2)
	require.NoError(t, greedy.list())
}

func TestTheRequestRateCountsCallsButNotSteps(t *testing.T) {
	h := startWithTokens(t, server.Config{MaxRequestRate: 3})
	token := servertest.Token(t, h.config.Tokens, "eager", access.Worker, "")
	eager := h.with(token)
	eager.create("run", vector("momentum", 0.5, 0.5, 4))
	stream := eager.open(eager.ctx)
	for step := range uint64(20) {
		require.NoError(t, stream.Send(&pb.StepRequest{Header: &pb.StepHeader{Session: "run", Step: step}, Chunks: []*pb.Chunk{values("w", 1)}}))
		require.NoError(t, second(readAnswer(stream)))
	}
	var err error
	for tries := 0; err == nil && tries < 1000; tries++ {
		err = eager.list()
	}
	refused(t, err, "BUSY", "3 calls a second")
	require.NoError(t, h.list())

	sessions, err := servertest.Connect(t, h.conn.Target(), client.WithToken(token)).Sessions(t.Context(), "")
	require.NoError(t, err, "our client waits its turn")
	assert.Len(t, sessions, 1)
}

func TestOneAddressGetsHalfOfTheConnections(t *testing.T) {
	h := start(t, server.Config{MaxConnections: 4})
	require.NoError(t, h.list())
	silent, err := net.Dial("tcp", h.conn.Target())
	require.NoError(t, err)
	defer silent.Close()
	h.awaitMetric("optstate_open_connections", 2)

	assert.ErrorIs(t, reach(t, h.conn.Target()), client.ErrUnavailable)
	assert.Positive(t, h.metric(`optstate_closed_connections_total{cause="connections"}`))
	require.NoError(t, h.list())
	silent.Close()
	h.awaitMetric("optstate_open_connections", 1)
	require.NoError(t, reach(t, h.conn.Target()))
}

func TestTheTensorsOfASessionAreLimited(t *testing.T) {
	h := start(t, server.Config{MaxTensors: 2})
	h.create("run", vector("momentum", 0.5, 0.5, 4))
	add := func(name string) error {
		return second(h.tryStep(&pb.StepHeader{Session: "run", Amend: true, AddTensors: []*pb.Tensor{{Name: name}}}, slotValues(name, pb.Slot_SLOT_PARAMETERS, 1)))
	}
	require.NoError(t, add("second"))
	refused(t, add("third"), "LIMIT", "3 tensors", "--max-tensors")
	three := vector("momentum", 0.5, 0.5, 4)
	three.Tensors = append(three.Tensors, &pb.Tensor{Name: "a"}, &pb.Tensor{Name: "b"})
	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "other", State: three})), "LIMIT", "--max-tensors")
	assert.Equal(t, []float64{3}, h.step("run", 0, 2))
}

func TestARequestOfVeryManyPartsIsNotParsed(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	request := &pb.ForkRequest{Changes: &pb.Changes{Groups: make([]*pb.Hyperparameters, 1<<20)}}
	assert.ErrorContains(t, second(h.Fork(t.Context(), request)), "more than 131072 parts")
	assert.ErrorContains(t, second(h.tryStep(&pb.StepHeader{Groups: request.GetChanges().GetGroups(), ReplyFormat: &pb.Format{}})), "more than 131072 parts")
}

func TestHarnessStateCountsAgainstTheMemoryBudget(t *testing.T) {
	h := start(t, server.Config{MemoryBudget: 4 << 20})
	extra := make([]byte, 1<<20)
	for i := range 8 {
		name := fmt.Sprint("run", i)
		h.create(name, vector("momentum", 0.5, 0.5, 4))
		h.stepWith(&pb.StepHeader{Session: name, Extra: extra}, values("w", 1))
	}
	assert.EqualValues(t, 3, h.metric("optstate_loaded_sessions"))
	assert.EqualValues(t, 5, h.metric("optstate_unloaded_sessions_total"))
	assert.Len(t, h.state("run0", nil).GetExtra(), 1<<20)

	h.createWith("round", vector("momentum", 0.5, 0.5, 4), &pb.Settings{Rounds: &pb.Rounds{Workers: 100}})
	contribute := func(worker int) error {
		header := &pb.StepHeader{Session: "round", Worker: fmt.Sprint(worker), Extra: extra}
		return second(h.open(h.ctx, &pb.StepRequest{Header: header, Chunks: []*pb.Chunk{values("w", 1)}}).Recv())
	}
	for worker := range 3 {
		require.NoError(t, contribute(worker))
	}
	refused(t, contribute(3), "LIMIT", "--memory-budget")
}

func TestAMessageThatIsTooLargeIsToldHowToSplit(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", counter())
	for _, size := range []int{4 << 20, 40 << 20} {
		chunks := []*pb.Chunk{{Tensor: "w", Data: make([]byte, size)}}
		refused(t, second(h.tryStep(&pb.StepHeader{Session: "run"}, chunks...)), "LIMIT", "4 MiB", "chunks", "`more`")
		refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "new", State: &pb.State{Chunks: chunks}})), "LIMIT", "chunks")
	}
	require.Equal(t, []float64{1}, h.step("run", 0, -1))
}

func TestAConnectionThatQueuesWhatNobodyReadsIsClosed(t *testing.T) {
	h := start(t, server.Config{TransferMemory: 24 << 20})
	h.createWith("round", vector("momentum", 0.5, 0.5, 4), &pb.Settings{Rounds: &pb.Rounds{Workers: 100}})
	twin := servertest.NewTwin(t, optimizer.Momentum, 1_000_000)
	good := servertest.Create(t, servertest.Connect(t, h.conn.Target(), client.WithRetryTimeout(0)), "good", twin.Start)
	servertest.Train(t, good, 10)
	assert.Less(t, h.metric("optstate_transfer_backlog_bytes"), 64e3, "an honest client owes nothing")

	// A worker that waits for its round is not read from.
	var streams []pb.OptimizerService_StepClient
	for worker := range 4 {
		streams = append(streams, h.open(h.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "round", Worker: fmt.Sprint(worker)}, Chunks: []*pb.Chunk{values("w", 1)}}))
	}
	for i := range 4 * 12 {
		_ = streams[i%4].Send(&pb.StepRequest{Chunks: []*pb.Chunk{{Data: make([]byte, 1<<20)}}})
	}
	assert.Equal(t, codes.Unavailable, status.Code(second(readAnswer(streams[0]))))
	h.awaitMetric(`optstate_closed_connections_total{cause="transfer_memory"}`, 1)
	servertest.Train(t, good, 2)
	twin.RequireSame(good, 12)
}

func TestMetricsFollowWhatHappens(t *testing.T) {
	h := start(t, server.Config{MemoryBudget: 1 << 30})
	h.create("run", vector("momentum", 0.5, 0.5, make([]float64, 1000)...))
	for step := range uint64(3) {
		h.step("run", step, make([]float64, 1000)...)
	}
	h.stepWith(&pb.StepHeader{Session: "run", Step: 3, Amend: true, Extra: []byte("x")})
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run"})), "STALE_STEP")
	for series, want := range map[string]float64{
		`optstate_step_seconds_count{kind="step"}`:         3,
		`optstate_step_seconds_count{kind="amendment"}`:    1,
		`optstate_step_seconds_count{kind="contribution"}`: 0,
		`optstate_sync_seconds_count`:                      4,
		`optstate_refusals_total{reason="STALE_STEP"}`:     1,
		`optstate_refusals_total{reason="LIMIT"}`:          0,
		`optstate_loaded_sessions`:                         1,
		`optstate_open_connections`:                        1,
		`optstate_memory_budget_bytes`:                     1 << 30,
		`optstate_session_memory_bytes`:                    2*16_000 + 128<<10,

		`grpc_server_handled_total{grpc_code="FailedPrecondition",grpc_method="Step",grpc_service="optstate.v1.OptimizerService",grpc_type="bidi_stream"}`: 1,
	} {
		h.awaitMetric(series, want)
	}
	assert.InDelta(t, 4*8000, h.metric("optstate_received_bytes_total"), 1000)
	assert.InDelta(t, 3*8000, h.metric("optstate_sent_bytes_total"), 2000)
	assert.Greater(t, h.metric("optstate_data_bytes"), 4*8000.0)
	assert.Positive(t, h.metric("optstate_disk_free_bytes"))
}

func TestReadinessEndsBeforeHealth(t *testing.T) {
	h := start(t, server.Config{})
	routes := h.server.Monitoring()
	ready, healthy := routes["GET /readyz"].ServeHTTP, routes["GET /healthz"].ServeHTTP
	assert.HTTPSuccess(t, ready, "GET", "/readyz", nil)
	require.NoError(t, os.Rename(h.config.Data, h.config.Data+".away"))
	assert.HTTPStatusCode(t, ready, "GET", "/readyz", nil, http.StatusServiceUnavailable)
	require.NoError(t, os.Rename(h.config.Data+".away", h.config.Data))
	assert.HTTPSuccess(t, ready, "GET", "/readyz", nil)
	h.stop()
	assert.HTTPStatusCode(t, ready, "GET", "/readyz", nil, http.StatusServiceUnavailable)
	assert.HTTPSuccess(t, healthy, "GET", "/healthz", nil)
}
