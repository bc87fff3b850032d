package round

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/round/aggregate"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// errWasted ends an attempt whose round goes on.
var errWasted = errors.New("the draft was given up")

// attempt carries out one plan, on a goroutine of its own.
type attempt struct {
	table *Table
	plan  *machine.Plan
	// all has the contribution of each part.
	all []*Contribution
	// extras is the change to the workers' harness states.
	extras map[string][]byte
	// draft ends when the attempt is to be given up. That has no effect once sealed is closed.
	draft  context.Context
	giveUp context.CancelFunc
	sealed chan struct{}
	done   chan struct{}

	// These are set before sealed is closed. entered is how many of the table's unstored records the note has.
	note    *ledger.Note
	entered int
}

// start needs mu.
func (t *Table) start(plan *machine.Plan) *attempt {
	a := &attempt{table: t, plan: plan, sealed: make(chan struct{}), done: make(chan struct{})}
	a.draft, a.giveUp = context.WithCancel(context.Background())
	a.extras = changedExtras(plan, t.observed)
	for _, part := range plan.Parts {
		c := t.open[part.Entry]
		c.holders.Add(1)
		a.all = append(a.all, c)
	}
	go a.run()
	return a
}

// seal needs the table's lock.
func (a *attempt) seal() {
	account := machine.NewAccount(a.table.machine.Session())
	a.entered = enter(account, a.table.unstored)
	a.note = &ledger.Note{Summary: account.Close(a.plan), Members: account.Changed}
	for i, c := range a.all {
		if !a.plan.Parts[i].Outlier {
			a.note.Requests = append(a.note.Requests, c.request)
		}
		c.poke()
	}
	close(a.sealed)
}

func (a *attempt) run() {
	t := a.table
	commit, err := a.step()
	for _, c := range a.all {
		c.release()
	}
	t.act(func(now time.Time) {
		t.attempt = nil
		switch {
		case errors.Is(err, errWasted):
			t.machine.Wasted()
		case err != nil:
			t.machine.Failed(now, err)
		default:
			t.unstored = slices.Delete(t.unstored, 0, a.entered)
			t.machine.Stored(now, commit.GetSummary())
			commit.Summary = ForWorkers(commit.GetSummary())
		}
		for _, c := range a.all {
			c.commit = commit
			if err != nil {
				c.show(nil)
			}
		}
	})
	a.giveUp()
	close(a.done)
}

// step computes and stores the round. An error of a draft is not the round's, since it may have come from a
// contribution that will never count.
func (a *attempt) step() (*pb.Commit, error) {
	step, err := a.compute()
	switch {
	case errors.Is(err, errWasted), errors.Is(err, context.Canceled), err != nil && a.retract():
		return nil, errWasted
	case fault.Has(err, pb.Reason_REASON_NOT_FINITE):
		return nil, fault.New(pb.Reason_REASON_ROUND_DISCARDED, "the round at step %d was discarded: %v",
			a.plan.From.GetStep(), err)
	case err != nil:
		return nil, err
	}
	a.note.Summary.Metrics = a.meanMetrics()
	stored, err := step.Commit(a.note)
	if err != nil {
		return nil, err
	}
	stored.State.Release() // The result holds it too.
	return &pb.Commit{Position: stored.Position, Summary: stored.Summary}, nil
}

// compute returns a step that has all of its pieces, once the plan is sealed.
func (a *attempt) compute() (_ *committer.Step, err error) {
	step, err := a.table.session.Begin(a.draft, a.claim())
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			step.Abort()
		}
	}()
	for _, c := range a.all {
		if err := c.values.check(step.Next()); err != nil {
			return nil, err
		}
	}
	result, err := a.newResult(step.Next())
	if err != nil {
		return nil, err
	}
	defer result.release()
	a.table.mu.Lock()
	for _, c := range a.all {
		c.show(result)
	}
	a.table.mu.Unlock()
	if err := a.combine(step, result); err != nil {
		return nil, err
	}
	return step, a.await(a.sealed)
}

// await waits for a token, unless the attempt is a draft that is given up. A sealed one has nothing to wait for.
func (a *attempt) await(token <-chan struct{}) error {
	select {
	case <-token:
	case <-a.sealed:
	case <-a.draft.Done():
	}
	return a.checkWanted()
}

func (a *attempt) checkWanted() error {
	if a.draft.Err() != nil && a.retract() {
		return errWasted
	}
	return nil
}

// retract hides the result of a draft, and reports false if it has been sealed. A worker that cannot discard what it
// was sent may have seen a sealed one, so that must end in a step or in an error.
func (a *attempt) retract() bool {
	a.table.mu.Lock()
	defer a.table.mu.Unlock()
	if isClosed(a.sealed) {
		return false
	}
	for _, c := range a.all {
		c.show(nil)
	}
	return true
}

func (a *attempt) claim() committer.Claim {
	first, rounds := a.plan.Parts[0].Entry.Header, a.plan.Rounds
	edit := &state.Edit{
		Hyperparameters: first.GetHyperparameters(), Groups: first.GetGroups(),
		WorkerExtra: a.extras, Wire: rounds.GetWire(),
	}
	return committer.Claim{
		From: a.plan.From, Edit: edit, Unfinished: (a.plan.From.GetStep()+1)%settings.Fragments(rounds) != 0,
		Interrupt: func(error) { a.giveUp() },
	}
}

// changedExtras returns the harness states that a plan stores. If there would be too many, it clears those of names
// that the session does not know. It clears no others, since a fork has such states for workers that have yet to join.
func changedExtras(plan *machine.Plan, view *committer.View) map[string][]byte {
	changed := map[string][]byte{}
	excess := len(view.State.WorkerExtra) - state.MaxWorkers
	for _, part := range plan.Parts {
		header := part.Entry.Header
		if header.Extra == nil || part.Outlier {
			continue
		}
		changed[header.GetWorker()] = header.GetExtra()
		if len(header.GetExtra()) > 0 && view.State.WorkerExtra[header.GetWorker()] == nil {
			excess++
		}
	}
	if excess <= 0 {
		return changed
	}
	for _, worker := range view.State.Workers() {
		if excess > 0 && view.Ledger.GetMembers()[worker] == nil {
			changed[worker] = nil
			excess--
		}
	}
	return changed
}

// meanMetrics returns the weighted mean of each metric over the contributions that count and have it.
func (a *attempt) meanMetrics() map[string]float64 {
	counted, weights, _ := a.counted()
	if len(counted) == 0 {
		return nil
	}
	sums, totals := map[string]float64{}, map[string]float64{}
	for i, weight := range aggregate.Normalize(weights) {
		for name, value := range counted[i].entry.Header.GetMetrics() {
			sums[name] += weight * value
			totals[name] += weight
		}
	}
	means := map[string]float64{}
	for _, name := range slices.Sorted(maps.Keys(sums))[:min(len(sums), ledger.MaxMetrics)] {
		means[name] = sums[name] / totals[name]
	}
	return means
}

func (a *attempt) counted() (counted []*Contribution, weights, scales []float64) {
	for i, part := range a.plan.Parts {
		if !part.Outlier {
			counted = append(counted, a.all[i])
			weights = append(weights, part.Weight)
			scales = append(scales, part.Scale)
		}
	}
	return counted, weights, scales
}

// ForWorkers returns a summary as each of the round's workers is sent it. Its records have no metrics. Those of a large
// round say only who counted, since the bytes that are sent grow with the square of the workers.
func ForWorkers(summary *pb.StepSummary) *pb.StepSummary {
	const mostFullRecords = 32
	summary = proto.CloneOf(summary)
	records := slices.Concat(summary.GetContributors(), summary.GetLeftOut())
	for _, record := range records {
		record.Metrics = nil
		if len(records) > mostFullRecords {
			record.Reason, record.InnerSteps, record.Norm, record.UsualNorm, record.Lateness = "", 0, 0, 0, nil
		}
	}
	return summary
}
