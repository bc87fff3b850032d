package server_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

func TestCreatingASessionThatExists(t *testing.T) {
	h := start(t, server.Config{})
	request := &pb.CreateSessionRequest{Session: "run", State: vector("momentum", 1, 0, 5), Id: id("a", 1)}
	created, err := h.tryCreate(request)
	require.NoError(t, err)
	h.restart()

	again, err := h.tryCreate(request)
	require.NoError(t, err, "a repeat is not a second creation")
	require.Equal(t, created.GetSession().GetId(), again.GetSession().GetId())
	require.False(t, again.GetResumed())
	h.step("run", 0, 1)
	again, err = h.tryCreate(request)
	require.NoError(t, err)
	require.True(t, again.GetResumed(), "the values that it sent are no longer the session's")

	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: vector("momentum", 1, 0, 6), Id: id("a", 1)})), "REQUEST_REUSED")
	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: vector("momentum", 1, 0, 5)})), "SESSION_EXISTS", "resume")
	require.Equal(t, []float64{4}, h.w("run", nil))
}

func TestResumeComparesWithTheCreation(t *testing.T) {
	h := start(t, server.Config{})
	pair := func(first, second string) *pb.State {
		state := vector("momentum", 1, 0.5)
		state.Tensors, state.Chunks = []*pb.Tensor{{Name: first}, {Name: second}}, []*pb.Chunk{values(first, 0), values(second, 0)}
		return state
	}
	resume := func(state *pb.State, override bool) (*pb.CreateSessionResponse, error) {
		return h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: state, Resume: true, Override: override})
	}
	created, err := resume(pair("u", "w"), false)
	require.NoError(t, err)
	require.False(t, created.GetResumed())
	h.stepWith(&pb.StepHeader{Session: "run", Hyperparameters: &pb.Hyperparameters{Lr: new(0.25)}}, values("w", 4))

	resumed, err := resume(pair("w", "u"), false)
	require.NoError(t, err, "neither the order of tensors nor a schedule matters")
	require.True(t, resumed.GetResumed())
	require.Equal(t, 0.25, resumed.GetSession().GetGroups()[0].GetLr())

	for words, change := range map[string]func(*pb.State){
		"rule is momentum, not heavy-ball": func(s *pb.State) { s.Rule = "heavy-ball" },
		"lr was 1 and is now 2":            func(s *pb.State) { s.Groups[0].Lr = new(2.0) },
		`"u" is missing`:                   func(s *pb.State) { s.Tensors[0].Name = "renamed" },
		`"w" is a float64 tensor of shape`: func(s *pb.State) { s.Tensors[1].Shape = []uint64{1} },
	} {
		state := pair("u", "w")
		change(state)
		refused(t, second(resume(state, false)), "RESUME_MISMATCH", words, "override")
	}

	other := pair("new", "w")
	other.Groups[0].Momentum = new(0.75)
	_, err = resume(other, true)
	require.NoError(t, err)
	require.Equal(t, []float64{-1 - 0.25*0.75*4}, h.step("run", 1, 0), "the values and the scheduled rate stay, under the new momentum")
	again, err := resume(other, false)
	require.NoError(t, err)
	require.EqualValues(t, 2, again.GetSession().GetPosition().GetStep())
}

func TestListingPagesAndNeedsNoLoading(t *testing.T) {
	h := start(t, server.Config{})
	long := strings.Repeat("Z", 120)
	for _, name := range []string{"b", "a", "Run", "run", "run.2", long} {
		h.create(name, vector("momentum", 1, 0, make([]float64, 1000)...))
	}
	h.step("run", 0, make([]float64, 1000)...)
	h.config.MaxSessionBytes = 100 // No session could be loaded.
	h.restart()

	var seen []string
	for request := (&pb.ListSessionsRequest{PageSize: 4}); ; {
		page, err := h.ListSessions(h.ctx, request)
		require.NoError(t, err)
		for _, s := range page.GetSessions() {
			seen = append(seen, fmt.Sprint(s.GetName(), " ", s.GetPosition().GetStep(), " ", s.GetStateBytes(), s.GetDamage()))
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	require.Equal(t, []string{"Run 0 8000", long + " 0 8000", "a 0 8000", "b 0 8000", "run 1 16000", "run.2 0 8000"}, seen)
	page, err := h.ListSessions(h.ctx, &pb.ListSessionsRequest{Prefix: "run"})
	require.NoError(t, err)
	require.Len(t, page.GetSessions(), 2)
}

func TestAnAbandonedListingHidesNothingFromTheNext(t *testing.T) {
	h := start(t, server.Config{})
	list := func(request *pb.ListSessionsRequest) (names []string) {
		page, err := h.ListSessions(h.ctx, request)
		require.NoError(t, err)
		for _, s := range page.GetSessions() {
			names = append(names, s.GetName())
		}
		return names
	}
	for _, name := range []string{"a", "b1", "c"} {
		h.create(name, counter())
	}
	require.Equal(t, []string{"a"}, list(&pb.ListSessionsRequest{PageSize: 1}))
	require.Equal(t, []string{"b1"}, list(&pb.ListSessionsRequest{Prefix: "b", PageToken: "a"}))
	require.Equal(t, []string{"a"}, list(&pb.ListSessionsRequest{PageSize: 1}))
	h.create("b2", counter())
	require.Equal(t, []string{"a", "b1", "b2", "c"}, list(&pb.ListSessionsRequest{}))
}

func TestARetriedDeleteSparesANewSessionOfTheSameName(t *testing.T) {
	h := start(t, server.Config{})
	request := &pb.DeleteSessionRequest{Session: "run", SessionId: h.create("run", vector("momentum", 1, 0, 1)).GetId()}
	require.NoError(t, second(h.DeleteSession(h.ctx, request)))
	refused(t, second(h.GetSession(h.ctx, &pb.GetSessionRequest{Session: "run"})), "SESSION_NOT_FOUND")
	h.create("run", vector("momentum", 1, 0, 2))
	for range 2 {
		refused(t, second(h.DeleteSession(h.ctx, request)), "SESSION_NOT_FOUND")
		h.restart()
	}
	require.Equal(t, []float64{2}, h.w("run", nil))
}

func TestIdleSessionsAreUnloadedWithoutLoss(t *testing.T) {
	const size = 50_000 // A session takes 1.6 MB of the budget.
	h := start(t, server.Config{MemoryBudget: 4 << 20, StallTimeout: 6 * time.Second})
	ones := make([]float64, size)
	for i := range ones {
		ones[i] = 1
	}
	names := []string{"a", "b", "c", "d", "e"}
	timelines := map[string]string{}
	for i, name := range names {
		created := h.createWith(name, vector("momentum", 1, 0, ones...), &pb.Settings{Durability: pb.Durability(1 + i%2)})
		timelines[name] = created.GetPosition().GetTimeline()
	}
	for step := range uint64(3) {
		for _, name := range names {
			a := h.stepWith(&pb.StepHeader{Session: name, Step: step, Timeline: timelines[name]}, values("w", ones...))
			require.Equal(t, -float64(step), a.parameters("w")[size-1])
		}
	}

	for _, name := range names[:2] {
		stream := h.open(h.ctx, &pb.StepRequest{Header: &pb.StepHeader{Session: name, Step: 3}, Chunks: []*pb.Chunk{values("w", 1)}, More: true})
		require.NoError(t, second(stream.Recv()))
	}
	refused(t, second(h.tryState("c", nil)), "BUSY", "sessions in use")
}

func TestSaveStoresUnsavedStepsWithoutStopping(t *testing.T) {
	h := start(t, server.Config{})
	h.createWith("run", vector("momentum", 1, 0, 0), &pb.Settings{Durability: pb.Durability_DURABILITY_CHECKPOINT})
	h.step("run", 0, -3)
	h.server.Save()
	crashed := t.TempDir()
	require.NoError(t, os.CopyFS(crashed, os.DirFS(h.config.Data)))
	require.Equal(t, []float64{3}, start(t, server.Config{Data: crashed}).w("run", nil))
	require.Equal(t, []float64{4}, h.step("run", 1, -1))
}

func TestADataDirectoryServesOneServerOfItsFormat(t *testing.T) {
	h := start(t, server.Config{})
	require.ErrorContains(t, second(server.New(h.config)), "in use")

	newer := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(newer, "v3"), 0o700))
	require.ErrorContains(t, second(server.New(server.Config{Data: newer})), "upgrade")
}
