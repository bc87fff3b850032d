package committer

import (
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
)

// change is a request other than a step, and holds the lock on changes. Steps go on until it takes the turn.
type change struct {
	*Session
	ctx     context.Context
	request *ledger.Request
	hasTurn bool
}

// change runs apply, unless the request is a repeat, whose receipt it then returns.
func (s *Session) change(
	ctx context.Context, request *ledger.Request, apply func(*change) error,
) (*ledger.Receipt, error) {
	if err := s.changing.Acquire(ctx); err != nil {
		return nil, err
	}
	defer s.changing.Release()
	view, err := s.View(ctx)
	if err != nil {
		return nil, err
	}
	receipt, err := view.Ledger.MatchingReceipt(request)
	if err != nil {
		return nil, err
	} else if receipt != nil {
		return receipt, s.resolveDoubt(ctx)
	}
	c := &change{Session: s, ctx: ctx, request: request}
	defer c.releaseTurn()
	return nil, apply(c)
}

// takeTurn lets the step in progress finish. It returns the view from then on, and a note that applies the request.
func (c *change) takeTurn() (*View, *ledger.Note, error) {
	if err := c.awaitTurn(c.ctx); err != nil {
		return nil, nil, err
	}
	c.hasTurn = true
	view, err := c.prepare()
	if err != nil {
		return nil, nil, err
	}
	note := view.Ledger.NewNote(view.State.Step)
	note.Requests = []*ledger.Request{c.request}
	return view, note, nil
}

// takeTurnToReplace is takeTurn for a change that makes the step in progress pointless.
func (c *change) takeTurnToReplace() (*View, *ledger.Note, error) {
	c.contest.interrupt(fault.New(pb.Reason_REASON_DISPLACED,
		"the session's state is being replaced, and this step was not applied; read the state again"))
	return c.takeTurn()
}

func (c *change) releaseTurn() {
	if c.hasTurn {
		c.hasTurn = false
		c.turn.Release()
	}
}

// Annotate commits the change to the ledger that write adds to a note.
func (s *Session) Annotate(
	ctx context.Context, request *ledger.Request, write func(*ledger.Ledger, *ledger.Note) error,
) error {
	_, err := s.change(ctx, request, func(c *change) error {
		view, note, err := c.takeTurn()
		if err != nil {
			return err
		}
		if err := write(view.Ledger, note); err != nil {
			return err
		}
		return c.appendNote(note, false)
	})
	return err
}
