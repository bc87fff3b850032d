package server_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// count takes steps that each add one to a session made by counter.
func (h *harness) count(name string, from, to uint64) {
	for step := from; step < to; step++ {
		h.step(name, step, -1)
	}
}

func counter() *pb.State { return vector("momentum", 1, 0, 0) }

func kept(session *pb.Session) (ranges string) {
	for _, r := range session.GetKept() {
		ranges += fmt.Sprintf("[%d %d]", r.GetFirst(), r.GetLast())
	}
	return ranges
}

func checkpointNames(session *pb.Session) (names []string) {
	for _, checkpoint := range session.GetCheckpoints() {
		names = append(names, fmt.Sprint(checkpoint.GetName(), "@", checkpoint.GetStep()))
	}
	return names
}

func TestRewindKeepsThePastAndWhatItLeaves(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 4})
	created := h.create("run", counter())
	h.count("run", 0, 10)
	request := &pb.RewindRequest{Session: "run", To: atStep(3), Id: id("a", 1)}
	require.NoError(t, second(h.Rewind(h.ctx, request)))
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 3, Timeline: created.GetPosition().GetTimeline()}, values("w", 1))),
		"TIMELINE_CHANGED", "rewind to step 3")
	h.step("run", 3, -100)
	h.step("run", 4, -100)
	h.restart()

	again, err := h.Rewind(h.ctx, request)
	require.NoError(t, err)
	require.EqualValues(t, 5, again.GetSession().GetPosition().GetStep(), "a repeat does not rewind again")
	require.Equal(t, "[0 5]", kept(again.GetSession()))
	for step, want := range []float64{0, 1, 2, 3, 103, 203} {
		require.Equal(t, []float64{want}, h.w("run", atStep(uint64(step))))
	}
	require.Equal(t, "5", refused(t, second(h.tryState("run", atStep(7))), "STEP_NOT_KEPT", "not been reached")["nearest"])

	left := again.GetSession().GetCheckpoints()[0]
	require.True(t, left.GetAutomatic())
	require.Equal(t, "[0 10]", kept(h.rewind("run", atCheckpoint(left.GetName()))))
	require.Equal(t, []float64{5}, h.w("run", atStep(5)), "a restored checkpoint brings its own past")

	for _, step := range []uint64{3, 2, 1} {
		h.rewind("run", atStep(step))
	}
	var steps []uint64
	for _, checkpoint := range h.show("run").GetCheckpoints() {
		steps = append(steps, checkpoint.GetStep())
	}
	require.Equal(t, []uint64{10, 3, 2}, steps, "the last three stay")
	require.Empty(t, h.verify("run").GetProblems())
}

func TestUploadContinuesFromAHarnessCheckpoint(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("heavy-ball", 1, 0.5, 0))
	h.step("run", 0, 2)
	saved := h.state("run", nil)
	same, err := h.tryUpload(&pb.UploadStateRequest{Session: "run", State: saved, IfDifferent: true})
	require.NoError(t, err)
	require.Equal(t, "creation", same.GetTimelineCause())

	h.step("run", 1, 50)
	uploaded, err := h.tryUpload(&pb.UploadStateRequest{Session: "run", State: saved, IfDifferent: true})
	require.NoError(t, err)
	require.NotEqual(t, same.GetPosition().GetTimeline(), uploaded.GetPosition().GetTimeline())
	h.restart()
	require.Equal(t, []float64{-3}, h.step("run", 1, 0), "the velocity is the checkpoint's")
	require.Equal(t, []float64{-53}, h.w("run", atCheckpoint(uploaded.GetCheckpoints()[0].GetName())))
}

func TestPruningSparesCheckpointsAndDiskUseLevelsOff(t *testing.T) {
	h := start(t, server.Config{})
	h.createWith("run", counter(), &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(400 << 10))}})
	h.count("run", 0, 5)
	h.checkpoint("run", "early")
	refused(t, second(h.CreateCheckpoint(h.ctx, &pb.CreateCheckpointRequest{Session: "run", Name: "early"})), "CHECKPOINT_EXISTS", "step 5")
	h.count("run", 5, 600)
	h.restart()

	session := h.show("run")
	dense := session.GetKept()[len(session.GetKept())-1]
	oldest := dense.GetFirst()
	require.EqualValues(t, 600, dense.GetLast())
	require.InDelta(t, 500, oldest, 75)
	require.Less(t, session.GetStoredBytes(), uint64(800<<10))
	require.Equal(t, []float64{5}, h.w("run", atCheckpoint("early")))
	require.Equal(t, []float64{float64(oldest)}, h.w("run", atStep(oldest)))
	require.Equal(t, fmt.Sprint(oldest), refused(t, second(h.tryState("run", atStep(oldest-1))), "STEP_NOT_KEPT", "no longer kept")["nearest"])

	require.NoError(t, second(h.CreateCheckpoint(h.ctx, &pb.CreateCheckpointRequest{Session: "run", Name: "early", Replace: true})))
	require.NoError(t, second(h.UpdateSession(h.ctx, &pb.UpdateSessionRequest{Session: "run", Retention: &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))}})))
	h.restart()
	require.Equal(t, []string{"early@600"}, checkpointNames(h.show("run")))
	snapshots, err := filepath.Glob(filepath.Join(h.config.Data, "v1", "run", "*.safetensors"))
	require.NoError(t, err)
	require.Len(t, snapshots, 1)
}

func TestAForkOutlivesItsParent(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.5, 0.5, 0))
	h.step("run", 0, 4) // x = −2, and the sum of gradients is 4.
	h.step("run", 1, 100)
	fork := func(name string, changes *pb.Changes) error {
		return second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", At: atStep(1), NewSession: name, Changes: changes, Id: id("a", 1)}))
	}
	require.NoError(t, fork("same", nil))
	require.Equal(t, h.digest("run", atStep(1)), h.digest("same", nil))
	require.NoError(t, fork("slower", &pb.Changes{Hyperparameters: &pb.Hyperparameters{Lr: new(0.25)}}))
	require.NoError(t, fork("converted", &pb.Changes{Rule: "heavy-ball", ConvertVelocity: true}))
	require.NoError(t, fork("afresh", &pb.Changes{Rule: "heavy-ball", ZeroVelocity: true}))
	refused(t, fork("unasked", &pb.Changes{Rule: "heavy-ball"}), "INVALID", "means something else")
	refused(t, fork("adam", &pb.Changes{Rule: "adam", ConvertVelocity: true}), "INVALID", "only between")
	refused(t, fork("run", nil), "SESSION_EXISTS")

	require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "run"})))
	h.restart()
	require.NoError(t, fork("same", nil), "a repeat needs no parent")
	require.Equal(t, []float64{-2}, h.slot("converted", nil, velocity), "v = −ηb")
	for name, want := range map[string]float64{"same": -4, "converted": -4, "slower": -3, "afresh": -3} {
		require.Equal(t, []float64{want}, h.step(name, 1, 2), name)
	}
	require.Equal(t, "run", h.show("same").GetParent().GetSession())
}

func TestTheInspectorShowsAWorkedStep(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 0.25, 0.8, 2, 1))
	h.step("run", 0, 2, 4)
	h.step("run", 1, 1.5, 0)
	h.step("run", 2, 9, 9)
	seen, err := h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 2})
	require.NoError(t, err)
	for name, pair := range map[string][2][]float64{
		"previous parameters": {{1.5, 0}, seen.GetPreviousParameters()},
		"previous velocity":   {{2, 4}, seen.GetPreviousVelocity()},
		"gradient":            {{1.5, 0}, seen.GetGradient()},
		"carry":               {{1.6, 3.2}, seen.GetCarry()},
		"velocity":            {{3.1, 3.2}, seen.GetVelocity()},
		"displacement":        {{-31.0 / 40, -0.8}, seen.GetDisplacement()},
		"parameters":          {{29.0 / 40, -0.8}, seen.GetParameters()},
		"η and β":             {{0.25, 0.8}, {seen.GetHyperparameters().GetLr(), seen.GetMomentum()}},
	} {
		require.Len(t, pair[1], 2, name)
		require.InDeltaSlice(t, pair[0], pair[1], 1e-15, name)
	}

	seen, err = h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 1, Tensor: "w", Offset: 1, Count: 5})
	require.NoError(t, err)
	require.Equal(t, []float64{4}, seen.GetGradient())
	refused(t, second(h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 1, Offset: 2})), "INVALID", "offset 2")
	refused(t, second(h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 1, Tensor: "u"})), "INVALID", `"u"`)
	require.Equal(t, "3", refused(t, second(h.InspectStep(h.ctx, &pb.InspectStepRequest{Session: "run", Step: 4})), "STEP_NOT_KEPT")["nearest"])
}

func TestStepsAreListedAlongTheCurrentLine(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 3})
	h.create("run", counter())
	take := func(from, to uint64, line float64) {
		for step := from; step < to; step++ {
			h.stepWith(&pb.StepHeader{Session: "run", Step: step, Metrics: map[string]float64{"m": line + float64(step+1)}}, values("w", 1))
		}
	}
	list := func(after *uint64, limit uint32) (metrics []float64) {
		response, err := h.ListSteps(h.ctx, &pb.ListStepsRequest{Session: "run", After: after, Limit: limit})
		require.NoError(t, err)
		for _, summary := range response.GetSteps() {
			metrics = append(metrics, summary.GetMetrics()["m"])
		}
		return metrics
	}
	take(0, 8, 0)
	h.rewind("run", atStep(5))
	take(5, 9, 100)
	for range 2 {
		require.Equal(t, []float64{1, 2, 3, 4, 5, 106, 107, 108, 109}, list(nil, 0))
		require.Equal(t, []float64{108, 109}, list(nil, 2))
		require.Equal(t, []float64{4, 5, 106}, list(new(uint64(3)), 3))
		require.Empty(t, list(new(uint64(9)), 0))
		h.restart()
	}
}

func TestADamagedSessionIsOutOfServiceUntilRecovered(t *testing.T) {
	h := start(t, server.Config{})
	h.create("other", counter())
	h.create("run", counter())
	h.count("run", 0, 5)
	before := h.show("run").GetPosition()
	h.stop()
	segment := filepath.Join(h.config.Data, "v1", "run", "0000000000000002.log")
	contents, err := os.ReadFile(segment)
	require.NoError(t, err)
	contents[(2+3)*4096+20] ^= 1 // Two seals, then a block for each step.
	require.NoError(t, os.WriteFile(segment, contents, 0o600))
	h.serve()

	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 5}, values("w", 1))), "DAMAGED", segment, "offset 20480", "optstate verify run")
	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: counter(), Resume: true})), "DAMAGED")
	require.Contains(t, h.show("run").GetDamage(), segment)
	h.count("other", 0, 1)

	report := h.verify("run")
	require.Len(t, report.GetProblems(), 1)
	require.EqualValues(t, 3, report.GetLastGoodStep())
	require.False(t, report.GetCurrent())
	refused(t, second(h.RecoverSession(h.ctx, &pb.RecoverSessionRequest{Session: "run", Step: 5})), "INVALID", "last good step", "is 3")
	recovered, err := h.RecoverSession(h.ctx, &pb.RecoverSessionRequest{Session: "run", Step: 3})
	require.NoError(t, err)
	keptFile, err := os.ReadFile(filepath.Join(recovered.GetKeptIn(), filepath.Base(segment)))
	require.NoError(t, err)
	require.Equal(t, contents, keptFile)

	h.restart()
	refused(t, second(h.tryStep(&pb.StepHeader{Session: "run", Step: 5, Timeline: before.GetTimeline()}, values("w", 1))), "TIMELINE_CHANGED", "lost what came after step 3")
	require.Equal(t, []float64{4}, h.step("run", 3, -1))
	require.Empty(t, h.verify("run").GetProblems())
}

func TestALogOfNotesAloneIsPrunedToo(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 4})
	h.createWith("run", counter(), &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(0))}})
	h.count("run", 0, 1)
	for range 10 {
		for range 10 {
			require.NoError(t, second(h.CreateCheckpoint(h.ctx, &pb.CreateCheckpointRequest{Session: "run", Name: "last", Replace: true})))
		}
		h.restart()
	}
	require.Less(t, h.show("run").GetStoredBytes(), uint64(50*4096))
	require.Equal(t, []float64{1}, h.w("run", atCheckpoint("last")))
}
