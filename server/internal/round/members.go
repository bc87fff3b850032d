package round

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/round/settings"
)

// whilePaused runs edit while no round is closing, and nobody else edits. A round that is being stored ends first,
// and a draft is given up.
func (t *Table) whilePaused(ctx context.Context, edit func() error) error {
	var running *attempt
	t.act(func(time.Time) {
		t.machine.Pause()
		running = t.attempt
	})
	defer t.act(func(time.Time) { t.machine.Resume() })
	if running != nil {
		select {
		case <-running.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	select {
	case t.editing <- struct{}{}:
		defer func() { <-t.editing }()
		return edit()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// amendMembers stores a change to the members, and with it the records that have waited. The table must be paused.
// It changes nothing if the request has been applied before.
func (t *Table) amendMembers(ctx context.Context, request *ledger.Request, change func(*machine.Account) error) error {
	t.mu.Lock()
	records := slices.Clone(t.unstored)
	t.mu.Unlock()
	entered := 0
	err := t.session.Annotate(ctx, request, func(current *ledger.Ledger, note *ledger.Note) error {
		account := machine.NewAccount(machine.Session{
			Name: t.name, Rounds: current.GetSettings().GetRounds(),
			Members: current.GetMembers(), Vacancies: int(current.GetVacancies()),
		})
		entered = enter(account, records)
		err := change(account)
		note.Members, note.ForgetMembers = account.Changed, account.Forgotten
		note.Vacancies = new(uint32(account.Session.Vacancies))
		return err
	})
	if err == nil {
		t.mu.Lock()
		t.unstored = slices.Delete(t.unstored, 0, entered)
		t.mu.Unlock()
	}
	return err
}

func enter(account *machine.Account, records []*machine.Verdict) int {
	for _, verdict := range records {
		account.Enter(verdict.Entry.Header.GetId(), verdict.Record)
	}
	return len(records)
}

// storeRecords makes the records of contributions that did not count durable. A draft is worth more than their
// haste, and its step will hold them.
func (t *Table) storeRecords(ctx context.Context) {
	isDue := func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return len(t.unstored) > 0 && !t.machine.Drafting()
	}
	if !isDue() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second) // A checkpoint can keep the ledger busy for much longer.
	defer cancel()
	_ = t.whilePaused(ctx, func() error { // After an error they wait for the next change.
		if !isDue() {
			return nil
		}
		return t.amendMembers(ctx, &ledger.Request{}, func(*machine.Account) error { return nil })
	})
}

// makeRoom returns the name, if any, that must be forgotten for a worker. The table must be paused.
func (t *Table) makeRoom(worker string) (gone string) {
	t.act(func(now time.Time) { gone = t.machine.MakeRoom(now, worker) })
	return gone
}

// seatQuietly joins the worker of a contribution, if nobody holds its name.
func (t *Table) seatQuietly(ctx context.Context, worker, writer string) error {
	return t.whilePaused(ctx, func() error {
		gone := t.makeRoom(worker)
		return t.amendMembers(ctx, &ledger.Request{}, func(account *machine.Account) error {
			if !account.Session.MayUse(worker, writer) {
				return machine.Displaced(worker)
			}
			account.Forget(gone)
			return account.Seat(time.Now(), worker, writer)
		})
	})
}

// Join takes a worker's name from whoever holds it.
func (t *Table) Join(ctx context.Context, request *ledger.Request, join *pb.JoinRequest) (*pb.JoinResponse, error) {
	worker := join.GetWorker()
	if err := fault.CheckName("worker", worker); err != nil {
		return nil, err
	}
	view, err := t.view(ctx)
	if err != nil {
		return nil, err
	}
	if err := settings.Agree(t.name, worker, view.Ledger.GetSettings().GetRounds(), join.GetExpected()); err != nil {
		return nil, err
	}
	response := &pb.JoinResponse{}
	err = t.whilePaused(ctx, func() error {
		seated := false
		gone := t.makeRoom(worker)
		err := t.amendMembers(ctx, request, func(account *machine.Account) error {
			seated = true
			account.Forget(gone)
			return account.Seat(time.Now(), worker, request.GetId().GetWriter())
		})
		if err != nil {
			return err
		}
		t.act(func(now time.Time) {
			response.Dropped = seated && t.machine.Withdraw(now, worker, machine.Displaced(worker))
			response.HeartbeatInterval = durationpb.New(t.machine.Greet(now, worker))
			view = t.observed
		})
		return nil
	})
	if err != nil {
		return nil, err
	}
	rounds := view.Ledger.GetSettings().GetRounds()
	response.Position, response.Extra, response.Rounds = view.Position(), view.State.WorkerExtra[worker], rounds
	response.Fragments = describeFragments(view.State, rounds)
	response.Warnings = warnings(view)
	if counted := view.Ledger.GetMembers()[worker].GetCountedStep(); counted > 0 {
		response.CountedStep = &counted
	}
	return response, nil
}

func warnings(view *committer.View) []string {
	rounds := view.Ledger.GetSettings().GetRounds()
	return append(settings.Warnings(rounds), warnAboutTensors(view.State, rounds)...)
}

// Leave gives up a worker's name, and withdraws its contribution to the open round.
func (t *Table) Leave(ctx context.Context, request *ledger.Request, worker string, force bool) error {
	if _, err := t.view(ctx); err != nil {
		return err
	}
	return t.whilePaused(ctx, func() error {
		left := false
		err := t.amendMembers(ctx, request, func(account *machine.Account) (err error) {
			left, err = account.Unseat(time.Now(), worker, request.GetId().GetWriter(), force)
			return err
		})
		if err == nil && left {
			t.act(func(now time.Time) { t.machine.Withdraw(now, worker, machine.Gone(worker)) })
		}
		return err
	})
}

// Heartbeat notes that a worker is alive, and returns when it should say so again.
func (t *Table) Heartbeat(ctx context.Context, worker, writer string) (time.Duration, error) {
	view, err := t.view(ctx)
	if err != nil {
		return 0, err
	}
	if err := t.describe(view).CheckHolder(worker, writer); err != nil {
		return 0, err
	}
	t.mu.Lock()
	if err := t.observe(); err != nil {
		t.mu.Unlock()
		return 0, err
	}
	interval, wasSilent := t.machine.Heartbeat(time.Now(), worker)
	t.mu.Unlock()
	if wasSilent {
		t.Refresh()
	}
	return interval, nil
}

// hear notes that some of a worker's values have come.
func (t *Table) hear(worker string) {
	t.mu.Lock()
	wasSilent := t.machine.Hear(time.Now(), worker)
	t.mu.Unlock()
	if wasSilent {
		t.Refresh()
	}
}

// Status returns the open round, or nil if the session has no workers.
func (t *Table) Status(ctx context.Context) (*pb.Round, error) {
	view, err := t.session.View(ctx)
	if err != nil || view.Ledger.GetSettings().GetRounds() == nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.observe(); err != nil {
		return nil, err
	}
	return t.machine.Round(time.Now()), nil
}

// Workers describes the session's workers.
func (t *Table) Workers(ctx context.Context) (*pb.ListWorkersResponse, error) {
	if _, err := t.view(ctx); err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.observe(); err != nil {
		return nil, err
	}
	now := time.Now()
	return &pb.ListWorkersResponse{
		Workers: t.machine.Workers(now), Round: t.machine.Round(now), Rounds: t.machine.Session().Rounds,
		Warnings: warnings(t.observed),
	}, nil
}
