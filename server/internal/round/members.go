package round

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

func displaced(worker string) error {
	return fault.New(pb.Reason_REASON_DISPLACED, "another process holds the worker name %q, and this request did not count; give each worker its own name, or join again to take it over", worker)
}

func isPresent(member *storagev1.Member) bool { return member != nil && !member.GetLeft() }

// mayUse reports whether a writer may act under a name. One that was taken without a writer id is anyone's.
func mayUse(member *storagev1.Member, writer string) bool {
	return member.GetWriter() == "" || member.GetWriter() == writer
}

// seat gives a name to a writer. It needs mu.
func (t *Table) seat(ctx context.Context, request *ledger.Request, worker, writer string) error {
	return t.run.Annotate(ctx, request, func(ledger *ledger.Ledger, note *ledger.Note) error {
		member := ledger.GetMembers()[worker]
		if member == nil && len(ledger.GetMembers()) >= state.MaxWorkers {
			return fault.Limit("session %q has known %d worker names, which is the limit; use one of them again", t.name, state.MaxWorkers)
		}
		note.Members = map[string]*storagev1.Member{worker: {Writer: writer, CountedStep: member.GetCountedStep()}}
		if !isPresent(member) && ledger.GetVacancies() > 0 {
			note.Vacancies = new(ledger.GetVacancies() - 1)
		}
		return nil
	})
}

// Join takes a worker's name from whoever holds it.
func (t *Table) Join(ctx context.Context, request *ledger.Request, worker string) (*pb.JoinResponse, error) {
	if err := fault.CheckName("worker", worker); err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, err := t.terms(ctx, worker); err != nil {
		return nil, err
	}
	repeat, err := t.run.Applied(ctx, request.GetId())
	if err == nil {
		err = t.seat(ctx, request, worker, request.GetId().GetWriter())
	}
	if err != nil {
		return nil, err
	}
	response := &pb.JoinResponse{Dropped: !repeat && t.drop(worker, nil, displaced(worker))}
	t.advance()
	return response, t.consult(ctx, func(ledger *ledger.Ledger, state *state.State) {
		response.Position, response.Extra = &pb.Position{Step: state.Step, Timeline: ledger.GetTimeline()}, state.WorkerExtra[worker]
		if counted := ledger.GetMembers()[worker].GetCountedStep(); counted > 0 {
			response.CountedStep = &counted
		}
	})
}

// Leave gives up a worker's name, and withdraws its contribution to the open round.
func (t *Table) Leave(ctx context.Context, request *ledger.Request, worker string, force bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, err := t.terms(ctx, worker)
	if err != nil {
		return err
	}
	left := false
	if err := t.run.Annotate(ctx, request, func(ledger *ledger.Ledger, note *ledger.Note) error {
		switch member := now.member; {
		case member == nil:
			return fault.Invalid("no worker %.130q has joined session %q", worker, t.name)
		case !force && !mayUse(member, request.GetId().GetWriter()):
			return displaced(worker)
		case member.GetLeft():
			return nil
		}
		note.Members, left = map[string]*storagev1.Member{worker: {CountedStep: now.member.GetCountedStep(), Left: true}}, true
		present := 0
		for _, member := range ledger.GetMembers() {
			if isPresent(member) {
				present++
			}
		}
		if present <= int(now.rounds.GetWorkers()) { // Otherwise another has its seat already.
			note.Vacancies = new(ledger.GetVacancies() + 1)
		}
		return nil
	}); err != nil {
		return err
	}
	if left {
		t.drop(worker, nil, fault.New(pb.Reason_REASON_DISPLACED, "worker %q has left, and its contribution did not count", worker))
	}
	t.advance()
	return nil
}
