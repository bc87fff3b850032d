package committer

import (
	"context"
	"errors"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// savesPerSnapshot keeps loading quick: a snapshot of a save is as small as its record.
const savesPerSnapshot = 16

// Save is a state whose parts are durable, on its way to becoming the current one.
type Save struct {
	Request *ledger.Request
	Header  *pb.SaveHeader
	// State is of the session's pool.
	State       *state.State
	Series      *ledger.Series
	Checkpoints []*pb.NewCheckpoint
}

// RequireSaves refuses a session that has a rule.
func (s *Session) RequireSaves(view *View) error {
	if view.State.IsSaved() {
		return nil
	}
	return fault.Invalid("session %q has the rule %s, so it advances by steps; only a session without a rule takes "+
		"saves, so choose another name", s.name, view.State.Rule)
}

// CheckSave refuses a save that does not follow from a view.
func (s *Session) CheckSave(view *View, header *pb.SaveHeader) error {
	if err := s.RequireSaves(view); err != nil {
		return err
	}
	err := ledger.CheckSavePosition(s.name, header.GetAfter(), view.Position(), view.Ledger.GetTimelineCause())
	if err != nil {
		return err
	}
	if header.GetStep() < view.State.Step {
		return fault.Invalid("the save is of step %d, but session %q is at step %d; rewind it to go back",
			header.GetStep(), s.name, view.State.Step)
	}
	if ticket := header.GetTicket(); ticket != "" && ticket != ticketOf(view.Ledger) {
		return parts.Expired(ticket)
	}
	return nil
}

// CommitSave makes a save durable and current, and returns the position that it led to, now or at an earlier try.
func (s *Session) CommitSave(ctx context.Context, save Save) (at *pb.Position, repeated bool, err error) {
	receipt, err := s.change(ctx, save.Request, func(c *change) (err error) {
		at, err = c.commitSave(save)
		return err
	})
	if receipt != nil {
		return receipt.GetSummary().GetPosition(), true, err
	}
	return at, false, err
}

func (c *change) commitSave(save Save) (*pb.Position, error) {
	view, note, err := c.takeTurn()
	if err != nil {
		return nil, err
	}
	if err := c.CheckSave(view, save.Header); err != nil {
		return nil, err
	}
	saved := &ledger.Mark{Seq: view.Seq + 1, Step: save.State.Step}
	note.Summary.Position.Step, note.Summary.Metrics = saved.GetStep(), save.Series.AtLast()
	note.Stepped, note.Series = saved.GetStep() > view.State.Step, save.Series.List
	for _, wanted := range save.Checkpoints {
		if err := c.claimCheckpoint(view, note, wanted.GetName(), wanted.GetReplace()); err != nil {
			return nil, err
		}
		ledger.AddCheckpoint(note, wanted.GetName(), saved)
	}
	keepBest(view, note)
	edit := &state.Edit{Save: save.State.Values.Manifest, Extra: save.State.Extra, Amend: !note.GetStepped()}
	record, err := c.archive.BeginEdit(edit)
	if err != nil {
		return nil, c.noteFailure(err)
	}
	noteSave(note, save.State, saved.GetSeq())
	next := view.after(note)
	next.State, next.StoredStep, next.StateSeq = save.State, saved.GetStep(), saved.GetSeq()
	err = c.commitRecord(record, note, next, true)
	keepParts(save.State, err)
	if err != nil {
		return nil, err
	}
	if len(note.GetDropSaves()) > 0 || save.Header.GetTicket() != "" {
		c.pruneInBackground()
	}
	return next.Position(), nil
}

// noteSave makes a note say that its entry has a state, if that is a saved one.
func noteSave(note *ledger.Note, saved *state.State, seq uint64) {
	if saved.IsSaved() {
		note.Save = &ledger.Save{Seq: seq, Step: saved.Step, Packs: saved.Values.Packs()}
	}
}

// keepParts follows a commit. Unless that has certainly failed, a saved state's new parts outlive the state.
func keepParts(saved *state.State, outcome error) {
	if saved.IsSaved() && (outcome == nil || errors.Is(outcome, store.ErrUnknown)) {
		saved.Values.Keep()
	}
}

// dropSaves makes a note, which the version reflects already, drop the saves that retention no longer covers.
func dropSaves(v *archive.Version, note *ledger.Note) {
	if !v.State.IsSaved() {
		return
	}
	if dropped := v.SavesToDrop(); len(dropped) > 0 {
		note.DropSaves = append(note.DropSaves, dropped...)
		v.Ledger = v.Ledger.WithoutSaves(dropped)
	}
}

// checkSameKind refuses to turn a session with a rule into one without, or the reverse.
func (s *Session) checkSameKind(current, next *state.State) error {
	if current.IsSaved() == next.IsSaved() {
		return nil
	}
	return fault.Invalid("session %q has the rule %s, and cannot change to %s: a session takes either steps or saves "+
		"for life; choose another name", s.name, current.Rule, next.Rule)
}

func ticketOf(l *ledger.Ledger) string { return parts.TicketName(l.GetId(), l.LastSave().GetSeq()) }

// Ticket lets any node read the current state, and write a part of the next.
func (s *Session) Ticket(ctx context.Context) (*pb.GetTicketResponse, error) {
	if _, err := s.View(ctx); err != nil {
		return nil, err
	}
	if err := s.resolveDoubt(ctx); err != nil { // That takes an entry, which would end the ticket.
		return nil, err
	}
	current, err := s.Read(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer current.State.Release()
	if err := s.RequireSaves(&View{Version: *current}); err != nil {
		return nil, err
	}
	response := &pb.GetTicketResponse{Ticket: ticketOf(current.Ledger), Position: current.Position()}
	return response, s.pool.Shelf.IssueTicket(response.GetTicket(), &storagev1.Ticket{
		Manifest: current.State.Values.Manifest, Position: response.GetPosition(),
		State: &pb.State{Extra: current.State.Extra, Groups: current.State.DescribeGroups()},
	})
}
