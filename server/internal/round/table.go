// Package round turns the contributions of several workers into one step. Package machine makes the decisions and
// package aggregate does the arithmetic. This one gives them the clock, the values and the store.
//
// A contribution is not stored durably, and is acknowledged only by the step that it went into. That step's record
// holds the receipts of all its contributors, so after a restart a worker's retry either is told that it counted or
// contributes afresh.
//
// A Table's lock is held only to tell the machine of an event and to pass its decisions on. Values are received,
// combined, stored and sent without it.
package round

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/scratch"
)

// Table is one session's open round.
type Table struct {
	name    string
	session *committer.Session
	scratch *scratch.Space
	// editing is held by whoever changes the session's members.
	editing chan struct{}
	// headerBytes is the size of the headers of all contributions, which stay in memory.
	headerBytes atomic.Int64

	mu      sync.Mutex
	machine *machine.Machine
	// observed is the view that the machine knows, and recalled is the timeline whose past rounds it knows.
	observed *committer.View
	recalled string
	open     map[*machine.Entry]*Contribution
	attempt  *attempt
	// unstored holds the records of contributions that did not count, until they are stored.
	unstored []*machine.Verdict
	alarm    *time.Timer
	// closed is why the table takes no more contributions.
	closed error
	// changed, if a worker waits on it, is closed at the next event. shown is the round since the last event.
	changed chan struct{}
	shown   *pb.Round
	shownAt time.Time
}

// NewTable returns an empty round. It costs next to nothing in a session without workers.
func NewTable(name string, session *committer.Session, space *scratch.Space) *Table {
	return &Table{
		name: name, session: session, scratch: space, editing: make(chan struct{}, 1),
		machine: machine.New(time.Now()), open: map[*machine.Entry]*Contribution{},
	}
}

// view returns the current session, which must have workers.
func (t *Table) view(ctx context.Context) (*committer.View, error) {
	view, err := t.session.View(ctx)
	if err == nil && view.Ledger.GetSettings().GetRounds() == nil {
		return nil, fault.Invalid("session %q has no workers; step it without a worker's name, "+
			"or create it with workers", t.name)
	}
	return view, err
}

// act tells the machine of an event, and carries out what it then decides.
func (t *Table) act(event func(now time.Time)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	unusable := t.observe()
	event(now)
	if err := cmp.Or(t.closed, unusable); err != nil {
		t.machine.Fail(now, err)
	}
	decided := t.machine.Decide(now)
	if decided.Abandon != nil {
		t.attempt.giveUp()
	}
	if decided.Start != nil {
		t.attempt = t.start(decided.Start)
	}
	if decided.Seal != nil {
		t.attempt.seal()
	}
	for _, verdict := range decided.Verdicts {
		t.deliver(&verdict)
	}
	t.setAlarm(decided.Wake)
	t.shown = nil
	if t.changed != nil {
		close(t.changed)
		t.changed = nil
	}
}

// observe shows the machine the current session. It needs mu.
func (t *Table) observe() error {
	view, err := t.session.View(context.Background())
	if err == nil && view != t.observed {
		t.observed = view
		t.machine.Observe(t.describe(view))
	}
	return err
}

func (t *Table) describe(view *committer.View) machine.Session {
	return machine.Session{
		Name: t.name, Rounds: view.Ledger.GetSettings().GetRounds(),
		Position: view.Position(), TimelineCause: view.Ledger.GetTimelineCause(),
		Members: view.Ledger.GetMembers(), Vacancies: int(view.Ledger.GetVacancies()),
		Applied: func(id *pb.RequestId) (bool, error) {
			receipt, err := view.Ledger.Receipt(id)
			return receipt != nil, err
		},
		Groups: func(header *pb.StepHeader) []*pb.Hyperparameters {
			groups, _ := askedGroups(view.State, header) // They were checked when the contribution began.
			return groups
		},
	}
}

func (t *Table) deliver(verdict *machine.Verdict) {
	c := t.open[verdict.Entry]
	delete(t.open, verdict.Entry)
	c.verdict = verdict
	c.release()
	c.poke()
	if verdict.Record != nil && len(t.unstored) < maxUnstored {
		t.unstored = append(t.unstored, verdict)
	}
}

// maxUnstored bounds the records that wait for a store that takes none.
const maxUnstored = 8192

func (t *Table) setAlarm(at time.Time) {
	switch {
	case at.IsZero() && t.alarm != nil:
		t.alarm.Stop()
	case at.IsZero():
	case t.alarm == nil:
		t.alarm = time.AfterFunc(time.Until(at), t.Refresh)
	default:
		t.alarm.Reset(time.Until(at))
	}
}

// Refresh acts on a change to the session's position or settings, or on the time.
func (t *Table) Refresh() {
	if t.isInUse() {
		t.act(func(time.Time) {})
	}
}

func (t *Table) isInUse() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.open) > 0
}

// Close ends the open round with an error. The session must have been closed.
func (t *Table) Close(cause error) {
	t.mu.Lock()
	t.closed = cause
	running := t.attempt
	t.mu.Unlock()
	t.Refresh()
	if running != nil {
		<-running.done
	}
}

// recall tells the machine of the timeline's last rounds, unless it knows them.
func (t *Table) recall(ctx context.Context) error {
	for {
		view, err := t.view(ctx)
		if err != nil {
			return err
		}
		position, rounds := view.Position(), view.Ledger.GetSettings().GetRounds()
		t.mu.Lock()
		known := t.recalled == position.GetTimeline()
		t.mu.Unlock()
		if known {
			return nil
		}
		summaries, err := t.lastSteps(ctx, position.GetStep(), machine.Memory(rounds))
		if err != nil && rounds.GetOutlier() > 0 { // Otherwise they decide nothing that is worth stopping for.
			return err
		}
		t.act(func(time.Time) {
			if t.recalled != position.GetTimeline() && proto.Equal(position, t.machine.Session().Position) {
				t.machine.Recall(summaries)
				t.recalled = position.GetTimeline()
			}
		})
	}
}

func (t *Table) lastSteps(ctx context.Context, last uint64, count int) ([]*pb.StepSummary, error) {
	var summaries []*pb.StepSummary
	for after := last - min(last, uint64(count)); after < last; {
		page, err := t.session.Steps(ctx, &pb.ListStepsRequest{After: &after, Limit: uint32(last - after)})
		if err != nil || len(page) == 0 {
			return summaries, err
		}
		summaries = slices.Concat(summaries, page)
		after = page[len(page)-1].GetPosition().GetStep()
	}
	return summaries, nil
}
