package server_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/store/s3"
)

var lastWhole = &pb.Point{Point: &pb.Point_Whole{Whole: true}}

var durabilities = []pb.Durability{pb.Durability_DURABILITY_STEP, pb.Durability_DURABILITY_CHECKPOINT}

// startOnS3 starts a server whose store is a new prefix of a fake bucket.
func startOnS3(t *testing.T, config server.Config) *harness {
	clustertest.StartFakeS3(t).SetEnv(t)
	shared, err := s3.Open(t.Context(), clustertest.NewLocation())
	require.NoError(t, err)
	config.Store = shared
	return start(t, config)
}

// mark takes a step of a counter, or amends it, and leaves a word as its harness state.
func (h *harness) mark(header *pb.StepHeader, word string) {
	h.t.Helper()
	header.Session, header.Extra = "run", []byte(word)
	if header.GetAmend() {
		h.stepWith(header)
	} else {
		h.stepWith(header, values("w", -1))
	}
}

func (h *harness) word(name string, at *pb.Point) string {
	h.t.Helper()
	state := h.state(name, at)
	return fmt.Sprintf("%s@%d", state.GetExtra(), state.GetStep())
}

func TestCopiesOfAnUnfinishedRunNameTheEndOfAnIteration(t *testing.T) {
	for _, durability := range durabilities {
		h := start(t, server.Config{})
		h.createWith("run", counter(), &pb.Settings{Durability: durability})
		h.mark(&pb.StepHeader{Step: 0, Unfinished: true}, "stepped")
		h.mark(&pb.StepHeader{Step: 1, Amend: true}, "whole")
		h.mark(&pb.StepHeader{Step: 1, Amend: true, Unfinished: true}, "begun")
		h.mark(&pb.StepHeader{Step: 1, Unfinished: true}, "half")

		for _, name := range []string{"live", "restarted"} {
			require.Equal(t, "half@2", h.word("run", nil))
			require.Equal(t, new(uint64(1)), h.show("run").WholeStep)
			require.Equal(t, "whole@1", h.word("run", atStep(1)))
			nearest := refused(t, second(h.tryState("run", atStep(2))), "STEP_NOT_KEPT", "middle of an iteration")["nearest"]
			require.Equal(t, "1", nearest)

			require.NoError(t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: "fork-" + name})))
			require.Equal(t, "whole@1", h.word("fork-"+name, nil))
			require.NoError(t, second(h.tryImport(&pb.ImportRequest{Session: "copy-" + name}, h.export("run", nil))))
			require.Equal(t, "whole@1", h.word("copy-"+name, nil))
			h.checkpoint("run", name)
			require.Equal(t, "whole@1", h.word("run", atCheckpoint(name)))
			h.restart()
		}

		back := h.rewind("run", lastWhole)
		require.Nil(t, back.WholeStep)
		require.Equal(t, []string{"live@1", "restarted@1"}, checkpointNames(back), "nothing whole was left behind")
		require.Equal(t, "whole@1", h.word("run", nil))
	}
}

func TestAStepInsideAnIterationIsRefusedWithTheNearestThatEndsOne(t *testing.T) {
	h := start(t, server.Config{SnapshotRecords: 3})
	h.create("run", counter())
	for step := range uint64(15) {
		h.mark(&pb.StepHeader{Step: step, Unfinished: step%5 != 4}, "")
	}
	for step, nearest := range map[uint64]string{1: "0", 4: "5", 6: "5", 7: "5", 8: "10", 14: "15"} {
		_, err := h.Rewind(h.ctx, &pb.RewindRequest{Session: "run", To: atStep(step)})
		require.Equal(t, nearest, refused(t, err, "STEP_NOT_KEPT", "middle of an iteration")["nearest"], step)
	}
}

func TestGoingBackKeepsManyUnfinishedSteps(t *testing.T) {
	for _, durability := range durabilities {
		h := start(t, server.Config{SnapshotRecords: 2})
		h.createWith("run", counter(), &pb.Settings{Durability: durability, Retention: nothingKept})
		h.count("run", 0, 1)
		h.checkpoint("run", "one")
		h.count("run", 1, 2)
		h.rewind("run", atCheckpoint("one"))
		for steps := uint64(6); steps <= 9; steps++ {
			for step := uint64(1); step < steps; step++ {
				h.mark(&pb.StepHeader{Step: step, Unfinished: true}, "uncommitted")
			}
			h.rewind("run", lastWhole)
		}
		h.restart()

		var steps []uint64
		left := h.retain("run", &pb.Retention{}).GetCheckpoints()
		for _, checkpoint := range left {
			steps = append(steps, checkpoint.GetStep())
		}
		require.Equal(t, []uint64{1, 2, 7, 8, 9}, steps, "they evict only each other")
		require.Contains(t, left[4].GetName(), "unfinished")
		h.rewind("run", atCheckpoint(left[4].GetName()))
		require.Equal(t, []float64{9}, h.w("run", nil))
		require.Len(t, h.allSteps("run"), 9)
		require.Empty(t, h.verify("run").GetProblems())
	}
}

// moment is a state of a counter. Its word is its harness state, and a metric of the change that made it.
type moment struct {
	step  uint64
	word  string
	whole bool
}

// story is the states that led to the current one, which is last.
type story []moment

func (s story) now() moment { return s[len(s)-1] }

// lastWhole returns the story up to its last whole state that matches, or nil.
func (s story) lastWhole(matches func(moment) bool) story {
	for i, m := range slices.Backward(s) {
		if m.whole && matches(m) {
			return slices.Clip(s[:i+1])
		}
	}
	return nil
}

func (s story) whole() story { return s.lastWhole(func(moment) bool { return true }) }

// requireStory checks a state and, if it is the current one, the step summaries that lead to it.
func (h *harness) requireStory(name string, at *pb.Point, s story) {
	h.t.Helper()
	require.Equal(h.t, fmt.Sprintf("%s@%d", s.now().word, s.now().step), h.word(name, at))
	require.Equal(h.t, []float64{float64(s.now().step)}, h.w(name, at))
	if at != nil {
		return
	}
	want, got := map[uint64]string{}, map[uint64]string{}
	for _, m := range s[1:] {
		want[m.step] = m.word
	}
	for _, summary := range h.allSteps(name) {
		got[summary.GetPosition().GetStep()] = fmt.Sprint(summary.GetMetrics()["word"])
	}
	require.Equal(h.t, want, got)
}

func TestRandomRunsKeepTheirLastWholeStateAndTheirHistory(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			launch := func(t *testing.T, config server.Config) *harness { return start(t, config) }
			if seed >= 4 {
				launch = startOnS3
			}
			h := launch(t, server.Config{SnapshotRecords: 2})
			retention := &pb.Retention{Bytes: new(seed / 2 % 2 << 20), Snapshots: new(uint32(1))}
			h.createWith("run", counter(), &pb.Settings{Durability: durabilities[seed%2], Retention: retention})
			tellRandomStory(h, rand.New(rand.NewPCG(seed, 1)))
			require.Empty(t, h.verify("run").GetProblems())
		})
	}
}

func tellRandomStory(h *harness, random *rand.Rand) {
	s, named := story{{whole: true}}, story(nil)
	for number := range 80 {
		switch choice := random.IntN(20); {
		case choice < 13:
			next := moment{step: s.now().step, word: fmt.Sprint(number), whole: random.IntN(3) == 0}
			header := &pb.StepHeader{Step: next.step, Amend: choice < 4, Unfinished: !next.whole}
			header.Metrics = map[string]float64{"word": float64(number)}
			h.mark(header, next.word)
			if !header.GetAmend() {
				next.step++
			}
			s = append(s, next)
		case choice == 13:
			request := &pb.CreateCheckpointRequest{Session: "run", Name: "named", Replace: true}
			require.NoError(h.t, second(h.CreateCheckpoint(h.ctx, request)))
			named = s.whole()
		case choice == 14 && named != nil:
			h.rewind("run", atCheckpoint("named"))
			s = named
		case choice == 15:
			h.rewind("run", lastWhole)
			s = s.whole()
		case choice == 16:
			step := random.Uint64N(s.now().step + 1)
			target := s.lastWhole(func(m moment) bool { return m.step == step })
			if _, err := h.Rewind(h.ctx, &pb.RewindRequest{Session: "run", To: atStep(step)}); err != nil {
				refused(h.t, err, "STEP_NOT_KEPT")
			} else {
				require.NotNil(h.t, target, "step %d ends no iteration", step)
				s = target
			}
		case choice == 17:
			fork := fmt.Sprint("fork", number)
			require.NoError(h.t, second(h.Fork(h.ctx, &pb.ForkRequest{Session: "run", NewSession: fork})))
			h.requireStory(fork, nil, s.whole())
		case choice == 18:
			h.restart()
		}
		h.requireStory("run", nil, s)
		h.requireStory("run", lastWhole, s.whole())
	}
}
