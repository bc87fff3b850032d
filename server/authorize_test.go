package server_test

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

// startWithTokens returns a harness that has an admin's token.
func startWithTokens(t *testing.T, config server.Config) *harness {
	config.Tokens = filepath.Join(t.TempDir(), "tokens")
	token := servertest.Token(t, config.Tokens, "root", access.Admin, "")
	return start(t, config).with(token)
}

func (h *harness) with(token string) *harness {
	other := *h
	if other.ctx = h.t.Context(); token != "" {
		other.ctx = metadata.AppendToOutgoingContext(other.ctx, "authorization", "Bearer "+token)
	}
	return &other
}

func (h *harness) as(name string, role access.Role, prefix string) *harness {
	return h.with(servertest.Token(h.t, h.config.Tokens, name, role, prefix))
}

// call sends one message to a method of any kind, and returns how the first answer went.
func (h *harness) call(method string, request proto.Message) error {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stream, err := h.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	require.NoError(h.t, err)
	_, _ = stream.SendMsg(request), stream.CloseSend()
	if err := stream.RecvMsg(&emptypb.Empty{}); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// methods asks the server itself what it serves.
func (h *harness) methods() (methods []string) {
	stream, err := reflectionpb.NewServerReflectionClient(h.conn).ServerReflectionInfo(h.ctx)
	require.NoError(h.t, err)
	require.NoError(h.t, stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	listing, err := stream.Recv()
	require.NoError(h.t, err)
	for _, service := range listing.GetListServicesResponse().GetService() {
		described, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service.GetName()))
		require.NoError(h.t, err)
		for all, i := described.(protoreflect.ServiceDescriptor).Methods(), 0; i < all.Len(); i++ {
			methods = append(methods, "/"+service.GetName()+"/"+string(all.Get(i).Name()))
		}
	}
	return methods
}

func TestEveryCallChecksItsToken(t *testing.T) {
	const ours, run = "/optstate.v1.OptimizerService/", "team.run"
	state, probe := vector("momentum", 0.5, 0.5, 4), "/grpc.health.v1.Health/Check"
	table := map[string]struct {
		role    access.Role
		request proto.Message
	}{
		ours + "GetSession":       {access.Read, &pb.GetSessionRequest{Session: run}},
		ours + "ListSessions":     {access.Read, &pb.ListSessionsRequest{Prefix: run}},
		ours + "LocateSession":    {access.Read, &pb.LocateSessionRequest{Session: run}},
		ours + "DownloadState":    {access.Read, &pb.DownloadStateRequest{Session: run}},
		ours + "Load":             {access.Read, &pb.LoadRequest{Session: "team.saved"}},
		ours + "GetTicket":        {access.Read, &pb.GetTicketRequest{Session: "team.saved"}},
		ours + "Save":             {access.Worker, &pb.SaveRequest{Header: &pb.SaveHeader{Session: "team.saved"}, Commit: &pb.SaveCommit{}}},
		ours + "GetDigest":        {access.Read, &pb.GetDigestRequest{Session: run}},
		ours + "ListCheckpoints":  {access.Read, &pb.ListCheckpointsRequest{Session: run}},
		ours + "Export":           {access.Read, &pb.ExportRequest{Session: run}},
		ours + "ListSteps":        {access.Read, &pb.ListStepsRequest{Session: run}},
		ours + "GetCurve":         {access.Read, &pb.GetCurveRequest{Session: run}},
		ours + "InspectStep":      {access.Read, &pb.InspectStepRequest{Session: run, Step: 1}},
		ours + "VerifySession":    {access.Read, &pb.VerifySessionRequest{Session: run}},
		ours + "CreateSession":    {access.Worker, &pb.CreateSessionRequest{Session: "team.new", State: state}},
		ours + "Step":             {access.Worker, &pb.StepRequest{Header: &pb.StepHeader{Session: run, Step: 1}, Chunks: []*pb.Chunk{values("w", 1)}}},
		ours + "UploadState":      {access.Worker, &pb.UploadStateRequest{Session: run, State: state}},
		ours + "CreateCheckpoint": {access.Worker, &pb.CreateCheckpointRequest{Session: run, Name: "new"}},
		ours + "Rewind":           {access.Worker, &pb.RewindRequest{Session: run, To: atStep(0)}},
		ours + "Fork":             {access.Worker, &pb.ForkRequest{Session: run, NewSession: "team.new"}},
		ours + "Import":           {access.Worker, &pb.ImportRequest{Session: "team.new", Changes: &pb.Changes{Rule: "sgd", ZeroVelocity: true, Hyperparameters: &pb.Hyperparameters{Lr: new(0.1)}}, Data: oneWeight}},
		ours + "Join":             {access.Worker, &pb.JoinRequest{Session: "team.round", Worker: "b"}},
		ours + "Leave":            {access.Worker, &pb.LeaveRequest{Session: "team.round", Worker: "a"}},
		ours + "Heartbeat":        {access.Worker, &pb.HeartbeatRequest{Session: "team.round", Worker: "a"}},
		ours + "ListWorkers":      {access.Read, &pb.ListWorkersRequest{Session: "team.round"}},
		ours + "UpdateSession":    {access.Admin, &pb.UpdateSessionRequest{Session: run, Retention: &pb.Retention{Bytes: new(uint64(1))}}},
		ours + "DeleteSession":    {access.Admin, &pb.DeleteSessionRequest{Session: run}},
		ours + "DeleteCheckpoint": {access.Admin, &pb.DeleteCheckpointRequest{Session: run, Name: "kept"}},
		ours + "Backup":           {access.Read, &pb.BackupRequest{Session: run}},
		ours + "Restore":          {access.Admin, &pb.RestoreRequest{Session: "team.new", Data: smallBackup(t)}},
		ours + "RecoverSession":   {access.Admin, &pb.RecoverSessionRequest{Session: run, Step: 1}},

		probe:                          {access.Read, &healthpb.HealthCheckRequest{}},
		"/grpc.health.v1.Health/List":  {access.Read, &healthpb.HealthListRequest{}},
		"/grpc.health.v1.Health/Watch": {access.Read, &healthpb.HealthCheckRequest{}},

		"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo":      {access.Read, &reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}},
		"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": {access.Read, &reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}},
	}
	require.ElementsMatch(t, startWithTokens(t, server.Config{}).methods(), slices.Collect(maps.Keys(table)), "each method needs a row")

	for method, row := range table {
		t.Run(method[1:], func(t *testing.T) {
			h := startWithTokens(t, server.Config{})
			h.create(run, state)
			h.step(run, 0, 4)
			h.checkpoint(run, "kept")
			h.create("team.saved", &pb.State{Rule: "none"})
			h.createWith("team.round", state, &pb.Settings{Rounds: &pb.Rounds{Workers: 2}})
			require.NoError(t, second(h.Join(h.ctx, &pb.JoinRequest{Session: "team.round", Worker: "a"})))
			everything := func() string {
				listing, err := h.ListSessions(h.ctx, &pb.ListSessionsRequest{})
				require.NoError(t, err)
				return listing.String() + h.show(run).String() + h.show("team.round").String()
			}
			before := everything()

			if err := h.with("").call(method, row.request); method == probe {
				require.NoError(t, err)
			} else {
				refused(t, err, "UNAUTHENTICATED", "none was sent")
			}
			wrong := h.with("optstate_aaaaaaaaaaaaaaaaaaaaaaaaaa").call(method, row.request)
			refused(t, wrong, "UNAUTHENTICATED", "mistyped")
			assert.Equal(t, codes.Unauthenticated, status.Code(wrong))
			if strings.HasPrefix(method, ours) {
				err := h.as("neighbour", access.Admin, "other.").call(method, row.request)
				refused(t, err, "FORBIDDEN", `"neighbour"`, `"other."`)
				assert.Equal(t, codes.PermissionDenied, status.Code(err))
			}
			for role := access.Read; role < row.role; role++ {
				refused(t, h.as(role.String(), role, "").call(method, row.request), "FORBIDDEN", "needs "+row.role.String())
			}
			assert.Equal(t, before, everything(), "a refused call changes nothing")
			assert.NoError(t, h.as("right", row.role, "team.").call(method, row.request))
		})
	}
}

// oneWeight is a safetensors file with w = [1].
var oneWeight = []byte("\x36\x00\x00\x00\x00\x00\x00\x00" + `{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}` + "\x00\x00\x80\x3f")

func TestScopeCoversEverySessionThatACallNames(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	for _, name := range []string{"a.1", "a.2", "ab", "b.1"} {
		h.create(name, vector("momentum", 0.5, 0.5, 4))
	}
	worker := h.as("a", access.Worker, "a.")

	stream := worker.open(worker.ctx,
		&pb.StepRequest{Header: &pb.StepHeader{Session: "a.1"}, Chunks: []*pb.Chunk{values("w", 1)}},
		&pb.StepRequest{Header: &pb.StepHeader{Session: "b.1"}, Chunks: []*pb.Chunk{values("w", 1)}})
	require.NoError(t, second(readAnswer(stream)))
	refused(t, second(readAnswer(stream)), "FORBIDDEN", `"b.1"`)
	assert.Equal(t, []float64{4}, h.w("b.1", nil))

	refused(t, second(worker.Fork(worker.ctx, &pb.ForkRequest{Session: "b.1", NewSession: "a.3"})), "FORBIDDEN", `"b.1"`)
	refused(t, second(worker.Fork(worker.ctx, &pb.ForkRequest{Session: "a.1", NewSession: "b.2"})), "FORBIDDEN", `"b.2"`)
	refused(t, second(worker.GetSession(worker.ctx, &pb.GetSessionRequest{Session: "b.absent"})), "FORBIDDEN")

	created, err := worker.tryCreate(&pb.CreateSessionRequest{Session: "a.3", State: vector("momentum", 0.5, 0.5, 4)}, &pb.CreateSessionRequest{Session: "b.3"})
	require.NoError(t, err)
	assert.Equal(t, "a.3", created.GetSession().GetName(), "a later message cannot name another session")

	for prefix, want := range map[string][]string{"": {"a.1", "a.2", "a.3"}, "a": {"a.1", "a.2", "a.3"}, "a.2": {"a.2"}} {
		var names []string
		for request := (&pb.ListSessionsRequest{Prefix: prefix, PageSize: 2, PageToken: "0"}); request.GetPageToken() != ""; {
			page, err := worker.ListSessions(worker.ctx, request)
			require.NoError(t, err)
			for _, session := range page.GetSessions() {
				names = append(names, session.GetName())
			}
			request.PageToken = page.GetNextPageToken()
		}
		assert.Equal(t, want, names, "prefix %q", prefix)
	}
}

func TestAWorkerMovesOnlyCheckpointsThatAreMeantToMove(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	worker := h.as("w", access.Worker, "")
	worker.create("run", vector("momentum", 0.5, 0.5, 4))
	replace := func(who *harness, name string) error {
		return second(who.CreateCheckpoint(who.ctx, &pb.CreateCheckpointRequest{Session: "run", Name: name, Replace: true}))
	}
	worker.checkpoint("run", "paper")
	worker.step("run", 0, 2)
	for _, name := range []string{"best", "best", "last", "latest.2", "best-loss"} {
		require.NoError(t, replace(worker, name))
	}
	for _, name := range []string{"paper", "bestiary"} {
		refused(t, replace(worker, name), "FORBIDDEN", `"best"`)
	}
	assert.Equal(t, []float64{4}, h.w("run", atCheckpoint("paper")))
	require.NoError(t, replace(h, "paper"))
	assert.Equal(t, []float64{3}, h.w("run", atCheckpoint("paper")))
}

func TestRevokingATokenEndsItsStreams(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	for _, name := range []string{"resting", "halfway", "other"} {
		h.create(name, vector("momentum", 0.5, 0.5, 4, 4))
	}
	h.createWith("waiting", vector("momentum", 0.5, 0.5, 4, 4), &pb.Settings{Rounds: &pb.Rounds{Workers: 2}})
	step := func(name string, from uint64) *pb.StepRequest {
		return &pb.StepRequest{Header: &pb.StepHeader{Session: name, Step: from}, Chunks: []*pb.Chunk{values("w", 1, 1)}}
	}
	contribution := step("waiting", 0)
	contribution.Header.Worker = "a"
	worker := h.as("laptop", access.Worker, "")
	streams := []pb.OptimizerService_StepClient{
		worker.open(worker.ctx, step("resting", 0)),
		worker.open(worker.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "halfway"}, Chunks: []*pb.Chunk{values("w", 1)}, More: true}),
		worker.open(worker.ctx, contribution),
	}
	bystander := h.open(h.ctx, step("other", 0))
	for _, stream := range append(streams, bystander) {
		require.NoError(t, second(stream.Recv()))
	}

	require.NoError(t, access.Revoke(h.config.Tokens, "laptop"))
	for _, stream := range streams {
		refused(t, second(readAnswer(stream)), "REVOKED", `"laptop"`)
	}
	refused(t, second(worker.tryState("resting", nil)), "UNAUTHENTICATED")
	assert.Equal(t, []float64{4, 4}, h.w("halfway", nil))
	require.NoError(t, bystander.Send(step("other", 1)))
	require.NoError(t, second(readAnswer(bystander)))
}

func TestChangingAGrantMakesItsStreamsAskAgain(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	worker := h.as("laptop", access.Worker, "")
	worker.create("run", vector("momentum", 0.5, 0.5, 4))
	stream := worker.open(worker.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: "run"}, Chunks: []*pb.Chunk{values("w", 2)}})
	require.NoError(t, second(readAnswer(stream)))

	contents, err := os.ReadFile(h.config.Tokens)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(h.config.Tokens, []byte(strings.Replace(string(contents), "worker", "read", 1)), 0o600))
	assert.Equal(t, codes.Unavailable, status.Code(second(readAnswer(stream))))
	refused(t, second(worker.tryStep(&pb.StepHeader{Session: "run", Step: 1}, values("w", 1))), "FORBIDDEN")
	assert.Equal(t, []float64{3}, worker.w("run", nil))
}

func TestTheInProcessConnectionNeedsATokenToo(t *testing.T) {
	h := startWithTokens(t, server.Config{TLS: serverFiles(servertest.NewAuthority(t).Issue(t))})
	conn, err := h.server.Connect()
	require.NoError(t, err)
	defer conn.Close()
	api := pb.NewOptimizerServiceClient(conn)
	require.NoError(t, second(api.ListSessions(h.ctx, &pb.ListSessionsRequest{})))
	refused(t, second(api.ListSessions(t.Context(), &pb.ListSessionsRequest{})), "UNAUTHENTICATED")

	assert.NoError(t, h.server.Authenticate(servertest.Token(t, h.config.Tokens, "page", access.Read, "a")))
	refused(t, h.server.Authenticate(""), "UNAUTHENTICATED")
	assert.NoError(t, start(t, server.Config{}).server.Authenticate("anything"))
}

func TestDataFilesArePrivate(t *testing.T) {
	h := startWithTokens(t, server.Config{Data: filepath.Join(t.TempDir(), "new", "data"), SnapshotRecords: 1})
	h.create("run", vector("momentum", 0.5, 0.5, 4))
	h.step("run", 0, 1)
	h.stop()
	seen := 0
	for _, root := range []string{h.config.Data, h.config.Tokens} {
		require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
			require.NoError(t, err)
			assert.Zero(t, info.Mode().Perm()&0o077, path)
			seen++
			return nil
		}))
	}
	assert.GreaterOrEqual(t, seen, 7)
}
