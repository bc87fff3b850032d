package server_test

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

const service = "/optstate.v1.OptimizerService/"

func TestAContributorIsOneWorkerAndNothingElse(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	start, rounds := vector("momentum", 1, 0, 4), &pb.Settings{Rounds: &pb.Rounds{Workers: 1}}
	h.createWith("fed", start, rounds)
	h.createWith("other", start, rounds)
	h.stepWith(&pb.StepHeader{Session: "fed", Worker: "south", Extra: []byte("south's own")}, values("w", 1))
	north := h.as("north", access.Contributor, "fed")
	before := h.digest("fed", nil)

	step := func(header *pb.StepHeader) proto.Message {
		header.Session, header.Step = "fed", 1
		return &pb.StepRequest{Header: header, Chunks: []*pb.Chunk{values("w", 1)}}
	}
	allowed := map[string][]proto.Message{
		"LocateSession": {&pb.LocateSessionRequest{Session: "other"}},
		"GetSession":    {&pb.GetSessionRequest{Session: "other"}},
		"DownloadState": {&pb.DownloadStateRequest{Session: "fed", At: atStep(0)}},
		"GetDigest":     {&pb.GetDigestRequest{Session: "fed", At: atCheckpoint("best")}},
		"Join":          {&pb.JoinRequest{Session: "fed", Worker: "south"}},
		"Heartbeat":     {&pb.HeartbeatRequest{Session: "fed", Worker: "south"}},
		"Leave": {
			&pb.LeaveRequest{Session: "fed", Worker: "south"}, &pb.LeaveRequest{Session: "fed", Worker: "north", Force: true},
		},
		"CreateSession": {
			&pb.CreateSessionRequest{Session: "fed.new", State: start},
			&pb.CreateSessionRequest{Session: "fed.new", State: start, Resume: true},
			&pb.CreateSessionRequest{Session: "fed", State: vector("momentum", 2, 0, 4), Resume: true, Override: true},
		},
		"Step": {
			step(&pb.StepHeader{}), step(&pb.StepHeader{Worker: "south"}), step(&pb.StepHeader{Worker: "north", Amend: true}),
			step(&pb.StepHeader{Worker: "north", Hyperparameters: &pb.Hyperparameters{Lr: new(1e6)}}),
			step(&pb.StepHeader{Worker: "north", Groups: []*pb.Hyperparameters{{Lr: new(1e6)}}}),
		},
	}
	for _, method := range h.methods() {
		name, ours := strings.CutPrefix(method, service)
		if ours && allowed[name] == nil {
			refused(t, north.call(method, &pb.GetSessionRequest{}), "FORBIDDEN", "role contributor")
		}
		for _, overreach := range allowed[name] {
			refused(t, north.call(method, overreach), "FORBIDDEN", `"north"`)
		}
	}
	assert.Equal(t, before, h.digest("fed", nil))

	require.NoError(t, second(north.tryCreate(&pb.CreateSessionRequest{Session: "fed", State: start, Settings: rounds, Resume: true})))
	assert.Contains(t, h.state("fed", nil).GetWorkerExtra(), "south")
	assert.Empty(t, north.state("fed", nil).GetWorkerExtra())
	require.NoError(t, second(h.Leave(h.ctx, &pb.LeaveRequest{Session: "fed", Worker: "south", Force: true})))
	require.NoError(t, second(north.Join(north.ctx, &pb.JoinRequest{Session: "fed", Worker: "north"})))
	north = h.granted(access.Grant{Name: "rotated", Role: access.Contributor, Worker: "north"})
	answer := north.stepWith(&pb.StepHeader{Session: "fed", Step: 1, Worker: "north"}, values("w", 1))
	assert.Equal(t, []float64{2}, answer.parameters("w"))
	require.NoError(t, second(north.Leave(north.ctx, &pb.LeaveRequest{Session: "fed", Worker: "north"})))
}

func TestTheLogNamesTheTokenOfEachChangeThatIsNotAStep(t *testing.T) {
	var log lockedBuffer
	h := startWithTokens(t, server.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	ann := h.as("ann", access.Worker, "")
	ann.create("run", counter())
	require.NoError(t, second(ann.tryCreate(&pb.CreateSessionRequest{Session: "run", State: counter(), Resume: true})))
	ann.step("run", 0, 1)
	ann.stepWith(&pb.StepHeader{Session: "run", Step: 1, Amend: true, Hyperparameters: &pb.Hyperparameters{Lr: new(0.1)}})
	ann.checkpoint("run", "good")
	ann.rewind("run", atStep(0))
	require.Error(t, second(ann.Rewind(ann.ctx, &pb.RewindRequest{Session: "run", To: atStep(9)})))
	require.Error(t, second(ann.DeleteSession(ann.ctx, &pb.DeleteSessionRequest{Session: "run"})))
	require.NoError(t, second(ann.Fork(ann.ctx, &pb.ForkRequest{Session: "run", NewSession: "copy"})))
	require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "run"})))
	h.stop()

	var changes []string
	for _, line := range regexp.MustCompile(`was made" change=(.*) peer=\S+ (.*)`).FindAllStringSubmatch(log.String(), -1) {
		changes = append(changes, line[1]+" "+line[2])
	}
	assert.ElementsMatch(t, []string{
		"CreateSession token=ann session=run", "Amend token=ann session=run step=1",
		"CreateCheckpoint token=ann session=run name=good", "Rewind token=ann session=run",
		"Fork token=ann session=run new_session=copy", "DeleteSession token=root session=run",
	}, changes)
}

func TestOnlyAdminsAndTheLogLearnWhereDataIsStored(t *testing.T) {
	var log lockedBuffer
	data := filepath.Join(t.TempDir(), `the "secret" place: secret; secret`)
	h := startWithTokens(t, server.Config{Data: data, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for _, name := range []string{"damaged", "unreadable"} {
		h.create(name, counter())
	}
	h.stop()
	snapshots, err := filepath.Glob(filepath.Join(data, "v*", "*", "*.safetensors"))
	require.NoError(t, err)
	require.Len(t, snapshots, 2)
	require.NoError(t, os.WriteFile(snapshots[0], []byte("not what it was"), 0o600))
	require.NoError(t, os.Remove(snapshots[1]))
	require.NoError(t, os.Symlink(snapshots[1], snapshots[1]))
	h.serve()
	t.Cleanup(h.stop)

	told := func(h *harness) (answers []string) {
		note := func(answer any, err error) { answers = append(answers, fmt.Sprint(answer, err)) }
		for _, name := range []string{"damaged", "unreadable"} {
			note(h.GetSession(h.ctx, &pb.GetSessionRequest{Session: name}))
			note(h.VerifySession(h.ctx, &pb.VerifySessionRequest{Session: name}))
			note(h.tryState(name, nil))
			note(h.GetDigest(h.ctx, &pb.GetDigestRequest{Session: name}))
		}
		note(h.ListSessions(h.ctx, &pb.ListSessionsRequest{}))
		return answers
	}
	reveals := regexp.MustCompile(`secret|safetensors|/tmp`).MatchString
	for _, answer := range told(h) {
		assert.True(t, reveals(answer), answer)
	}
	for _, role := range []access.Role{access.Read, access.Worker} {
		answers := told(h.as(role.String(), role, ""))
		assert.False(t, slices.ContainsFunc(answers, reveals), "%q", answers)
		assert.Contains(t, answers[2], "is damaged: a stored file")
	}
	h.stop()
	assert.Contains(t, log.String(), "secret")
}
