package round

import (
	"context"
	"maps"
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// commit applies the mean of the contributions as one step. It needs mu.
func (t *Table) commit() (*pb.Commit, error) {
	var all []*Contribution
	for _, worker := range slices.Sorted(maps.Keys(t.in)) {
		all = append(all, t.in[worker])
	}
	edit := &state.Edit{Hyperparameters: all[0].header.GetHyperparameters(), Groups: all[0].header.GetGroups(), WorkerExtra: map[string][]byte{}}
	weights := scaledWeights(all)
	note := &ledger.Note{Summary: &pb.StepSummary{Metrics: meanMetrics(all, weights)}, Members: map[string]*storagev1.Member{}}
	for _, c := range all {
		worker := c.header.GetWorker()
		if c.header.Extra != nil {
			edit.WorkerExtra[worker] = c.header.GetExtra()
		}
		note.Requests = append(note.Requests, c.request)
		note.Members[worker] = &storagev1.Member{Writer: c.header.GetId().GetWriter(), CountedStep: t.from.GetStep() + 1}
		note.Summary.Contributors = append(note.Summary.Contributors, &pb.Contributor{Worker: worker, Weight: c.weight, Step: c.header.GetStep()})
	}
	step, err := t.run.Begin(context.Background(), committer.Claim{From: t.from, Edit: edit})
	if err != nil {
		return nil, err
	}
	defer step.Abort()
	if err := applyMean(step, all, weights); fault.Has(err, pb.Reason_REASON_NOT_FINITE) {
		return nil, fault.New(pb.Reason_REASON_ROUND_DISCARDED, "the round at step %d was discarded: %v", t.from.GetStep(), err)
	} else if err != nil {
		return nil, err
	}
	step.Finished = func([]int) {
		for _, c := range all {
			c.show(step.Next())
		}
	}
	result, err := step.Commit(note)
	if err != nil {
		return nil, err
	}
	result.State.Release() // The answers hold it too.
	return &pb.Commit{Position: result.Position, Summary: result.Summary}, nil
}

// scaledWeights divides the weights by a power of two. That changes no bit of a mean, but keeps huge and tiny
// weights from overflowing or vanishing.
func scaledWeights(all []*Contribution) []float64 {
	weights := make([]float64, len(all))
	for i, c := range all {
		weights[i] = c.weight
	}
	_, exponent := math.Frexp(slices.Max(weights))
	for i, weight := range weights {
		weights[i] = math.Ldexp(weight, -exponent)
	}
	return weights
}

func meanMetrics(all []*Contribution, weights []float64) map[string]float64 {
	sums, totals := map[string]float64{}, map[string]float64{}
	for i, c := range all {
		for name, value := range c.header.GetMetrics() {
			sums[name] += weights[i] * value
			totals[name] += weights[i]
		}
	}
	means := map[string]float64{}
	for _, name := range slices.Sorted(maps.Keys(sums))[:min(len(sums), ledger.MaxMetrics)] {
		means[name] = sums[name] / totals[name]
	}
	return means
}

func applyMean(step *committer.Step, all []*Contribution, weights []float64) error {
	tensors := slices.Clone(step.Next().Tensors) // Applying changes the step's own.
	for _, c := range all {
		if known := len(c.starts); known < len(tensors) {
			return fault.Invalid("tensor %q was added during the round; read the state again", tensors[known].Name)
		}
	}
	return eachMean(tensors, all, weights, step.Apply)
}
