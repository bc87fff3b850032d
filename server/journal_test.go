package server_test

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

func (h *harness) tryAllSteps(name string) (all []*pb.StepSummary, err error) {
	request := &pb.ListStepsRequest{Session: name, FromStart: true}
	for {
		page, err := h.ListSteps(h.ctx, request)
		if len(page.GetSteps()) == 0 {
			return all, err
		}
		all = append(all, page.GetSteps()...)
		request.After = new(all[len(all)-1].GetPosition().GetStep())
	}
}

func (h *harness) allSteps(name string) []*pb.StepSummary {
	h.t.Helper()
	all, err := h.tryAllSteps(name)
	require.NoError(h.t, err)
	return all
}

// countWordily takes steps whose metrics have long new names, so that 16 of them fill a block of the journal.
func (h *harness) countWordily(name string, from, to uint64) (summaries []*pb.StepSummary) {
	for step := from; step < to; step++ {
		metrics := map[string]float64{"loss": 1 / float64(step+3)}
		for i := range 63 {
			metrics[fmt.Sprint(step, i, strings.Repeat("m", 120))] = float64(i)
		}
		header := &pb.StepHeader{Session: name, Step: step, Metrics: metrics}
		summaries = append(summaries, h.stepWith(header, values("w", -1)).GetSummary())
	}
	return summaries
}

func requireSummaries(t *testing.T, want, got []*pb.StepSummary) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		require.True(t, proto.Equal(want[i], got[i]), "step %d", want[i].GetPosition().GetStep())
	}
}

var nothingKept = &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))}

func TestSummariesOutliveTheirStatesAndFollowTheLineage(t *testing.T) {
	config := server.Config{SnapshotRecords: 5}
	for _, h := range []*harness{start(t, config), startOnS3(t, config)} {
		h.createWith("run", counter(), &pb.Settings{Retention: nothingKept})
		first := h.countWordily("run", 0, 20)
		h.checkpoint("run", "middle")
		first = append(first, h.countWordily("run", 20, 40)...)
		h.restart()
		refused(t, second(h.tryState("run", atStep(10))), "STEP_NOT_KEPT")
		requireSummaries(t, first, h.allSteps("run"))

		left := h.rewind("run", atCheckpoint("middle")).GetCheckpoints()[1]
		other := slices.Concat(first[:20], h.countWordily("run", 20, 38))
		requireSummaries(t, other, h.allSteps("run"))

		request := &pb.ForkRequest{Session: "run", NewSession: "fork", At: atCheckpoint(left.GetName())}
		fork, err := h.Fork(h.ctx, request)
		require.NoError(t, err)
		require.Equal(t, h.show("run").GetId(), fork.GetSession().GetParent().GetId())
		require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "run"})))
		h.restart()
		requireSummaries(t, first, h.allSteps("fork"))

		earlier := counter()
		earlier.Step = 7
		require.NoError(t, second(h.tryUpload(&pb.UploadStateRequest{Session: "fork", State: earlier})))
		requireSummaries(t, append(first[:7:7], h.countWordily("fork", 7, 9)...), h.allSteps("fork"))
		require.Empty(t, h.verify("fork").GetProblems())
	}
}

func TestDamagedSummariesAreReportedAndRecoveredAround(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 5})
	h.create("run", counter())
	all := h.countWordily("run", 0, 26)
	h.stop()
	blocks, err := filepath.Glob(filepath.Join(h.config.Data, "v1", "run", "steps-*"))
	require.NoError(t, err)
	require.Len(t, blocks, 1)
	contents, err := os.ReadFile(blocks[0])
	require.NoError(t, err)
	contents[len(contents)/2] ^= 1
	require.NoError(t, os.WriteFile(blocks[0], contents, 0o600))
	h.serve()

	refused(t, second(h.tryAllSteps("run")), "DAMAGED")
	refused(t, second(h.GetCurve(h.ctx, &pb.GetCurveRequest{Session: "run"})), "DAMAGED")
	require.Equal(t, []float64{26}, h.w("run", nil), "the state needs no summaries")
	require.Contains(t, strings.Join(h.verify("run").GetProblems(), "\n"), filepath.Base(blocks[0]))

	recovered, err := h.RecoverSession(h.ctx, &pb.RecoverSessionRequest{Session: "run", Step: 26})
	require.NoError(t, err)
	require.FileExists(t, filepath.Join(recovered.GetKeptIn(), filepath.Base(blocks[0])))
	require.Empty(t, h.verify("run").GetProblems())
	requireSummaries(t, all[16:], h.allSteps("run"))
}

func TestFormatOneKeepsTheSummariesThatItsLogStillHas(t *testing.T) {
	data := t.TempDir()
	require.NoError(t, os.CopyFS(data, os.DirFS("testdata/formats/1/data")))
	h := start(t, server.Config{Data: data})
	before := h.allSteps("Story")
	require.Len(t, before, 5, "four steps from before its rewind, and one since")

	require.NoError(t, second(h.UpdateSession(h.ctx, &pb.UpdateSessionRequest{Session: "Story", Retention: nothingKept})))
	h.restart()
	refused(t, second(h.tryState("Story", atStep(1))), "STEP_NOT_KEPT")
	requireSummaries(t, before, h.allSteps("Story"))
	h.rewind("Story", atCheckpoint("best"))
	requireSummaries(t, before[:2], h.allSteps("Story"))
}

func TestSavesRecordTheMetricsOfEachIteration(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", &pb.Retention{KeepBest: map[string]string{"val/loss": "min"}})
	series := func(name string, steps []uint64, values ...float64) *pb.SaveRequest {
		return &pb.SaveRequest{Metrics: []*pb.MetricSeries{{Name: name, Steps: steps, Values: values}}}
	}
	state := blobs{"w": blob(1, 10)}
	h.save("run", 3, state, series("loss", []uint64{1, 2, 3}, 9, 8, math.Inf(1)))
	h.save("run", 3, state, series("val/loss", []uint64{3}, 0.5))
	h.save("run", 1000, state, series("val/loss", []uint64{500, 1000}, 0.1, 0.7))
	h.restart()

	var listed []string
	for _, step := range h.allSteps("run") {
		listed = append(listed, fmt.Sprint(step.GetPosition().GetStep(), step.GetMetrics()))
	}
	require.Equal(t, []string{
		"1 map[loss:9]", "2 map[loss:8]", "3 map[loss:+Inf val/loss:0.5]", "500 map[val/loss:0.1]", "1000 map[val/loss:0.7]",
	}, listed)
	latest, err := h.ListSteps(h.ctx, &pb.ListStepsRequest{Session: "run", Limit: 3})
	require.NoError(t, err)
	requireSummaries(t, h.allSteps("run")[2:], latest.GetSteps())
	require.Equal(t, []string{"best.val_loss@3"}, checkpointNames(h.show("run")), "step 500 was not saved")

	curves, err := h.GetCurve(h.ctx, &pb.GetCurveRequest{Session: "run"})
	require.NoError(t, err)
	require.Len(t, curves.GetCurves(), 2, "the server knows no norms")
	require.EqualValues(t, 3, curves.GetCurves()[0].GetNotFinite()[0].GetFirstStep())
}
