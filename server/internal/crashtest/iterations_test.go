package crashtest

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/ledger"
)

// An iteration is this many steps.
const iteration = 3

func (r run) lastWhole() point { return r.past[r.now().Step-r.now().Step%iteration] }

// iterate takes a step whose summary fills a third of a block of the journal. The one that ends an iteration sets a
// new best.
func iterate(name string) action {
	plain := step(name)
	return action{"iterate " + name, func(p process, before model, request *ledger.Request) error {
		now := before[name].now()
		return p.with(name, func(s *committer.Session) error {
			claim := committer.Claim{From: &pb.Position{Step: now.Step}, Unfinished: (now.Step+1)%iteration != 0}
			summary := &pb.StepSummary{
				Metrics:      map[string]float64{"score": float64(request.GetId().GetNumber())},
				Contributors: []*pb.Contributor{{Reason: strings.Repeat("x", 45<<10)}},
			}
			return stepWith(s, claim, summary, request, numbers(request.GetId().GetNumber(), len(now.X)))
		})
	}, func(before model, number uint64) model {
		r := plain.effect(before, number)[name]
		r.iterates = true
		if r.now().Step%iteration == 0 {
			r = r.withCheckpoint("best.score", new(r.now()))
		}
		return before.with(name, &r)
	}}
}

func checkpointWhole(name, label string) action {
	a := checkpoint(name, label)
	a.effect = edit(name, func(r run, _ uint64) run { return r.withCheckpoint(label, new(r.lastWhole())) })
	return a
}

// iterations covers unfinished steps, blocks of the journal, keep_best and keep_every under the least retention.
func iterations(size int) []action {
	steps := func(count int) []action { return slices.Repeat([]action{iterate("a")}, count) }
	keep := retain(&pb.Retention{
		Snapshots: new(uint32(1)), KeepEvery: new(uint64(iteration)), KeepBest: map[string]string{"score": "max"},
	})
	toWhole := goBack("a", func(r run) (*pb.Point, uint64) { return committer.Whole, r.lastWhole().Step })
	return slices.Concat(
		[]action{create("a", size, pb.Durability_DURABILITY_STEP), keep}, steps(7),
		[]action{checkpointWhole("a", "whole"), fork("a", "whole", "b")}, steps(4), []action{toWhole}, steps(1),
	)
}

func TestWholeStatesAndSummariesSurviveAFaultAtAnyOperation(t *testing.T) {
	all, _ := trialsOf(t, trial{Size: 3, Workload: iterations})
	for i, one := range all {
		if long || i%13 == 0 {
			_, err := one.run()
			require.NoError(t, err, "%+v", one)
		}
	}
}
