// Package round turns the contributions of several workers into one step.
//
// A contribution is not stored durably, and is acknowledged only by the step that it went into. That step's
// record holds the receipts of all its contributors, so after a restart a worker's retry either is told that
// it counted or contributes afresh.
package round

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
)

// Table is one session's open round.
type Table struct {
	name    string
	run     *committer.Session
	scratch *scratch.Space

	// mu is held while a round closes, so that no name changes hands and nothing joins it halfway.
	mu sync.Mutex
	// in holds the whole contributions by worker. They stay if their senders go away.
	in map[string]*Contribution
	// from is the position that they are for, and opened is when the first came.
	from   *pb.Position
	opened time.Time
	timer  *time.Timer
	// shown is the round for readers, who do not wait for mu.
	shown atomic.Pointer[standing]
}

// standing is who is in a round.
type standing struct {
	contributed []string
	opened      time.Time
}

func NewTable(name string, run *committer.Session, space *scratch.Space) *Table {
	t := &Table{name: name, run: run, scratch: space, in: map[string]*Contribution{}}
	t.shown.Store(&standing{})
	return t
}

// terms is what a round needs to know of the session at one moment.
type terms struct {
	rounds        *pb.Rounds
	position      *pb.Position
	timelineCause string
	vacancies     int
	// member is the worker that was asked about, if it has ever joined.
	member *storagev1.Member
}

func (t *Table) terms(ctx context.Context, worker string) (terms, error) {
	var now terms
	err := t.consult(ctx, func(ledger *ledger.Ledger, state *state.State) {
		now = terms{
			rounds: ledger.GetSettings().GetRounds(), position: &pb.Position{Step: state.Step, Timeline: ledger.GetTimeline()},
			timelineCause: ledger.GetTimelineCause(), vacancies: int(ledger.GetVacancies()), member: ledger.GetMembers()[worker],
		}
	})
	if err == nil && now.rounds == nil {
		err = fault.Invalid("session %q has no workers; step it without a worker's name, or create it with workers", t.name)
	}
	return now, err
}

// Status returns the open round, or nil if the session has no workers.
func (t *Table) Status(ctx context.Context) (round *pb.Round, err error) {
	shown := t.shown.Load()
	err = t.consult(ctx, func(ledger *ledger.Ledger, state *state.State) {
		rounds := ledger.GetSettings().GetRounds()
		if rounds == nil {
			return
		}
		round = &pb.Round{Step: state.Step, Contributed: shown.contributed}
		for worker, member := range ledger.GetMembers() {
			if _, in := slices.BinarySearch(shown.contributed, worker); !in && !member.GetLeft() {
				round.Missing = append(round.Missing, worker)
			}
		}
		slices.Sort(round.Missing)
		round.Unnamed = uint32(max(0, int(rounds.GetWorkers())-int(ledger.GetVacancies())-len(round.Missing)-len(shown.contributed)))
		if len(shown.contributed) > 0 && rounds.GetDeadline() != nil {
			round.Deadline = timestamppb.New(shown.opened.Add(rounds.GetDeadline().AsDuration()))
		}
	})
	return round, err
}

// Refresh acts on a change to the session's position or settings.
func (t *Table) Refresh() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.advance()
}

// advance voids the round if the session has moved from under it, and closes it if it is due. It needs mu.
func (t *Table) advance() {
	defer func() { t.shown.Store(&standing{contributed: slices.Sorted(maps.Keys(t.in)), opened: t.opened}) }()
	if t.timer != nil {
		t.timer.Stop()
	}
	if len(t.in) == 0 {
		return
	}
	now, err := t.terms(context.Background(), "")
	if err == nil {
		err = ledger.CheckPosition(t.name, t.from, now.position, now.timelineCause)
	}
	if err != nil {
		t.end(nil, err)
		return
	}
	workers := int(now.rounds.GetWorkers())
	if len(t.in) < cmp.Or(int(now.rounds.GetQuorum()), workers) {
		return
	}
	if wait := now.rounds.GetDeadline().AsDuration() - time.Since(t.opened); wait > 0 && len(t.in) < workers-now.vacancies {
		t.timer = time.AfterFunc(wait, t.Refresh)
		return
	}
	t.end(t.commit())
}

// end answers every contribution, and empties the round.
func (t *Table) end(commit *pb.Commit, err error) {
	for worker := range t.in {
		t.drop(worker, commit, err)
	}
}

// drop takes a worker's contribution out of the round, and reports whether there was one.
func (t *Table) drop(worker string, commit *pb.Commit, err error) bool {
	c := t.in[worker]
	if c != nil {
		delete(t.in, worker)
		c.Discard()
		c.settle(commit, err)
	}
	return c != nil
}

// Close ends the open round with an error.
func (t *Table) Close(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.end(nil, cause)
	t.advance()
}

// consult shows read the latest ledger and state.
func (t *Table) consult(ctx context.Context, read func(*ledger.Ledger, *state.State)) error {
	view, err := t.run.View(ctx)
	if err == nil {
		read(view.Ledger, view.State)
	}
	return err
}
