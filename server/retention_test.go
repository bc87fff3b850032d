package server_test

import (
	"context"
	"io"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
)

func (h *harness) retain(name string, retention *pb.Retention) *pb.Session {
	h.t.Helper()
	response, err := h.UpdateSession(h.ctx, &pb.UpdateSessionRequest{Session: name, Retention: retention})
	require.NoError(h.t, err)
	return response.GetSession()
}

func TestKeptStatesThinOutTowardsTheStart(t *testing.T) {
	const budget, steps = 1 << 20, 400
	h := start(t, server.Config{SnapshotRecords: 4})
	state := counter()
	state.Extra = make([]byte, 50<<10) // So half of the budget holds eight or nine states.
	h.createWith("run", state, &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(budget))}})
	h.count("run", 0, steps)
	session := h.retain("run", &pb.Retention{})

	ranges := session.GetKept()
	sparse, dense := ranges[:len(ranges)-1], ranges[len(ranges)-1]
	require.LessOrEqual(t, session.GetStoredBytes(), uint64(budget))
	require.GreaterOrEqual(t, len(sparse), 7, kept(session))
	require.Greater(t, dense.GetLast()-dense.GetFirst(), uint64(12), kept(session))
	gap := func(i int) uint64 { return ranges[i+1].GetFirst() - ranges[i].GetFirst() }
	require.Greater(t, gap(0)+gap(1), 2*(gap(len(sparse)-1)+gap(len(sparse)-2)), kept(session))
	for i, r := range sparse {
		require.Less(t, gap(i), uint64(steps/3), kept(session))
		require.Equal(t, []float64{float64(r.GetFirst())}, h.w("run", atStep(r.GetFirst())))
	}
}

func TestAShortExcessOfLogDoesNotCostTheEarlyStates(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 10})
	h.createWith("run", counter(), &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(200 << 10))}})
	h.count("run", 0, 60)
	for range 12 {
		h.stepWith(&pb.StepHeader{Session: "run", Step: 60, Amend: true, Extra: make([]byte, 300<<10)})
	}
	h.retain("run", &pb.Retention{})
	require.Equal(t, []float64{10}, h.w("run", atStep(10)))
}

func TestKeepEveryKeepsItsMultiplesBeyondTheBudget(t *testing.T) {
	retention := &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1)), KeepEvery: new(uint64(10))}
	for _, durability := range durabilities {
		config := server.Config{SnapshotRecords: 7}
		for _, h := range []*harness{start(t, config), startOnS3(t, config)} {
			h.createWith("run", counter(), &pb.Settings{Durability: durability, Retention: retention})
			for step := range uint64(38) {
				h.mark(&pb.StepHeader{Step: step, Unfinished: true}, "stepped")
				h.mark(&pb.StepHeader{Step: step + 1, Amend: true}, "whole")
				h.mark(&pb.StepHeader{Step: step + 1, Amend: true}, "last")
			}
			h.restart()
			require.Regexp(t, `^\[0 0]\[10 10]\[20 20]\[30 30]\[3. 38]$`, kept(h.retain("run", &pb.Retention{})))
			require.Equal(t, "last@20", h.word("run", atStep(20)))

			left := h.rewind("run", atStep(10)).GetCheckpoints()[0]
			require.Equal(t, "[0 0][10 10]", kept(h.retain("run", &pb.Retention{})))
			h.rewind("run", atCheckpoint(left.GetName()))
			require.Equal(t, "last@30", h.word("run", atStep(30)), "undoing a rewind brings them back")
			require.Empty(t, h.verify("run").GetProblems())
		}
	}
}

func TestKeepEveryAppliesToTheStepsThatAreStillKept(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 100})
	h.create("run", counter())
	h.count("run", 0, 105)
	session := h.retain("run", &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1)), KeepEvery: new(uint64(40))})
	require.Equal(t, "[0 0][40 40][80 80][100 105]", kept(session))
	require.Equal(t, "[100 105]", kept(h.retain("run", &pb.Retention{KeepEvery: new(uint64(0))})))
}

func TestKeepEveryKeepsTheFirstSaveFromEachMultiple(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1)), KeepEvery: new(uint64(10))})
	for step := uint64(4); step <= 36; step += 4 {
		h.save("run", step, blobs{"w": blob(step, 100)})
	}
	require.Equal(t, []uint64{0, 12, 20, 32, 36}, h.keptSaves())
	h.requireSaved("run", atStep(12), blobs{"w": blob(12, 100)})
}

func TestKeepBestFollowsTheBestWholeState(t *testing.T) {
	best := map[string]string{"val_loss": "min", "accuracy": "max"}
	retention := &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1)), KeepBest: best}
	for _, durability := range durabilities {
		h := start(t, server.Config{SnapshotRecords: 3})
		h.createWith("run", counter(), &pb.Settings{Durability: durability, Retention: retention})
		for i, value := range []float64{5, math.NaN(), 2, math.Inf(-1), 2, 9, 3, 4, 4, 4, 4, 4} {
			step := uint64(i)
			h.mark(&pb.StepHeader{Step: step, Unfinished: true, Metrics: map[string]float64{"val_loss": value}}, "stepped")
			if i == 2 {
				h.restart()
			}
			h.mark(&pb.StepHeader{Step: step + 1, Amend: true, Metrics: map[string]float64{"accuracy": value}}, "whole")
		}
		h.restart()
		session := h.retain("run", &pb.Retention{KeepBest: map[string]string{"accuracy": "off"}})
		require.Equal(t, []string{"best.val_loss@3", "best.accuracy@6"}, checkpointNames(session))
		require.Equal(t, 2.0, session.GetCheckpoints()[0].GetValue())
		require.Equal(t, "whole@3", h.word("run", atCheckpoint("best.val_loss")))

		h.mark(&pb.StepHeader{Step: 12, Metrics: map[string]float64{"val_loss": 1, "accuracy": 99}}, "")
		require.Equal(t, []string{"best.accuracy@6", "best.val_loss@13"}, checkpointNames(h.show("run")))
		require.Empty(t, h.verify("run").GetProblems())
	}
}

func TestBadKeepBestIsRefused(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", counter())
	for words, best := range map[string]map[string]string{
		`give "min" or "max"`: {"loss": "lowest"}, "empty": {"": "min"}, "would share": {"a/b": "min", "a b": "max"},
	} {
		request := &pb.UpdateSessionRequest{Session: "run", Retention: &pb.Retention{KeepBest: best}}
		refused(t, second(h.UpdateSession(h.ctx, request)), "INVALID", words)
	}
}

func TestARewindThatChangesNothingCostsNothing(t *testing.T) {
	for _, to := range []*pb.Point{atStep(1), atCheckpoint("one")} {
		h := start(t, server.Config{})
		h.create("run", counter())
		h.count("run", 0, 1)
		h.checkpoint("run", "one")
		h.count("run", 1, 4)
		first := h.rewind("run", to)
		require.Equal(t, new(uint64(4)), first.GetLastReplacement().FromStep)
		for range 4 {
			require.Equal(t, first.String(), h.rewind("run", to).String())
			h.restart()
		}
		for range 4 { // So it is with a script that is killed in its first iteration, or uploads what is there.
			h.mark(&pb.StepHeader{Step: 1, Unfinished: true}, "")
			h.rewind("run", to)
			require.NoError(t, second(h.tryUpload(&pb.UploadStateRequest{Session: "run", State: h.state("run", nil)})))
		}
		require.Equal(t, checkpointNames(first), checkpointNames(h.show("run")))
		require.Equal(t, []float64{4}, h.w("run", atCheckpoint(first.GetCheckpoints()[1].GetName())))
	}
}

func TestAFrozenStepDoesNotBlockCheckpointsOrRetention(t *testing.T) {
	for name, change := range map[string]func(*harness){
		"checkpoint": func(h *harness) { h.checkpoint("run", "meanwhile") },
		"retention":  func(h *harness) { h.retain("run", nothingKept) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := start(t, server.Config{})
			state := counter()
			state.Tensors, state.Chunks = append(state.Tensors, &pb.Tensor{Name: "b"}), append(state.Chunks, values("b", 0))
			h.create("run", state)
			ctx, cancel := context.WithCancel(h.ctx)
			defer cancel()
			header := &pb.StepHeader{Session: "run", Id: id("a", 1)}
			frozen := h.open(ctx, &pb.StepRequest{Header: header, Chunks: []*pb.Chunk{values("w", -1)}, More: true})
			require.NoError(t, second(frozen.Recv()), "the step has begun")

			change(h)
			refused(t, second(readAnswer(frozen)), "INTERRUPTED", "fell silent")
			require.Equal(t, []float64{1}, h.stepWith(header, values("w", -1)).parameters("w"), "its retry goes through")
		})
	}
}

// slowBases holds a base of step 1, from when it tells of it until it is told to go on.
type slowBases struct {
	store.Store
	handshake chan struct{}
}

type slowBaseLog struct {
	store.Log
	handshake chan struct{}
}

func (s slowBases) Create(name string) (store.Log, error) {
	log, err := s.Store.Create(name)
	return slowBaseLog{log, s.handshake}, err
}

func (l slowBaseLog) Rebase(step uint64, summary []byte, write func(io.Writer) error) error {
	if step == 1 {
		l.handshake <- struct{}{}
		<-l.handshake
	}
	return l.Log.Rebase(step, summary, write)
}

func TestACheckpointBesideStepsSetsNeitherTimeNorReceiptsBack(t *testing.T) {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	handshake := make(chan struct{})
	h := start(t, server.Config{Store: slowBases{Store: files, handshake: handshake}})
	h.createWith("run", counter(), &pb.Settings{Durability: pb.Durability_DURABILITY_CHECKPOINT})
	h.count("run", 0, 1)
	checkpointed := make(chan error)
	go func() {
		checkpointed <- second(h.CreateCheckpoint(h.ctx, &pb.CreateCheckpointRequest{Session: "run", Name: "one", Id: id("a", 1)}))
	}()
	<-handshake
	header := &pb.StepHeader{Session: "run", Step: 1, Id: id("a", 2)}
	stepped := h.stepWith(header, values("w", -1))
	handshake <- struct{}{}
	require.NoError(t, <-checkpointed)

	require.Equal(t, stepped.GetSummary().GetTime().AsTime(), h.show("run").GetUpdateTime().AsTime())
	require.True(t, h.stepWith(header, values("w", -1)).GetRepeated())
	require.Equal(t, []float64{1}, h.w("run", atCheckpoint("one")))
}

func TestNoisedStepsAreNeverUncounted(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", counter())
	for step := range uint64(3) {
		h.mark(&pb.StepHeader{Step: step, Noised: true}, "")
	}
	require.EqualValues(t, 3, h.rewind("run", atStep(1)).GetNoisedSteps())
	require.NoError(t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "fork", At: atStep(0)})))
	require.NoError(t, second(h.tryImport(&pb.ImportRequest{Session: "copy"}, h.export("run", atStep(0)))))
	h.restart()
	for _, name := range []string{"run", "fork", "copy"} {
		require.EqualValues(t, 3, h.show(name).GetNoisedSteps(), name)
	}
}

func TestAForkResumesUnderItsOwnRateOrItsParents(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", counter())
	gentler := &pb.Changes{Hyperparameters: &pb.Hyperparameters{Lr: new(0.25)}}
	require.NoError(t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "fork", Changes: gentler})))
	resume := func(lr float64) (*pb.CreateSessionResponse, error) {
		return h.tryCreate(&pb.CreateSessionRequest{Session: "fork", State: vector("momentum", lr, 0, 0), Resume: true})
	}
	for _, lr := range []float64{1, 0.25} {
		resumed, err := resume(lr)
		require.NoError(t, err)
		require.Equal(t, 0.25, resumed.GetSession().GetGroups()[0].GetLr())
	}
	refused(t, second(resume(0.5)), "RESUME_MISMATCH")
}
