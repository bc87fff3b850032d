package committer

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// replacement is a state on its way to becoming the current one, on a new timeline.
type replacement struct {
	state *state.State
	// past is the version that is gone back to, or nil if the state continues the session's own past.
	past *archive.Version
	// kind goes into the name of the automatic checkpoint, and cause is the timeline's.
	kind, cause string
	// isLastWhole says that the state equals the last whole one, which then needs no automatic checkpoint.
	isLastWhole bool
	// unfinished says that a later change ends the iteration.
	unfinished bool
}

// replace commits a replacement, and keeps what it leaves as automatic checkpoints. It needs the turn.
func (c *change) replace(r replacement, note *ledger.Note) error {
	if err := c.checkSameKind(c.view.Load().State, r.state); err != nil {
		return err
	}
	if _, err := ledger.CheckSettings(c.view.Load().Ledger.GetSettings(), r.state.Rule); err != nil {
		return err
	}
	if err := c.saveWhole(); err != nil {
		return err
	}
	view := c.view.Load()
	// A kill in mid-iteration leaves one step, which runs again. More than that may be much work that was acknowledged.
	keepsUnfinished := view.State.Step > view.LastWhole().GetStep()+1
	if keepsUnfinished && view.StateSeq == 0 {
		if err := c.save(&ledger.Note{}); err != nil {
			return err
		}
		view = c.view.Load()
	}
	note.Summary.Position.Step = r.state.Step
	note.Unsaved = new(false)
	ledger.ReplaceState(note, r.cause, new(view.State.Step))
	if r.unfinished {
		note.LastWhole = view.LastWhole()
	} else {
		note.Finishes = true
	}
	if !r.isLastWhole {
		view.Ledger.AddAutomaticCheckpoint(note, r.kind, view.Seq, view.LastWhole())
	}
	if keepsUnfinished {
		left := &ledger.Mark{Seq: view.StateSeq, Step: view.State.Step}
		view.Ledger.AddAutomaticCheckpoint(note, r.kind+ledger.UnfinishedKind, view.Seq, left)
	}
	from := view.Version
	if r.past != nil {
		from = *r.past
		from.Ledger = view.Ledger.WithPastOf(r.past.Ledger)
	}
	from.State = r.state
	if err := c.startFrom(from, note); err != nil {
		return err
	}
	c.pruneInBackground()
	return nil
}

// Rewind returns to a kept state. If the session is there already, nothing happens.
func (s *Session) Rewind(ctx context.Context, request *ledger.Request, to *pb.Point) error {
	if to.GetPoint() == nil {
		return fault.Invalid("say which step or checkpoint to rewind to")
	}
	_, err := s.change(ctx, request, func(c *change) error { return c.rewind(to) })
	return err
}

// rewind finds its state while steps go on, so that a rewind which is refused or needless displaces nobody.
func (c *change) rewind(to *pb.Point) error {
	before := c.view.Load()
	r, err := c.findRewind(to)
	defer func() { r.state.Release() }()
	if err != nil || r.isLastWhole && !c.view.Load().Ledger.Unfinished() {
		return err
	}
	view, note, err := c.takeTurnToReplace()
	if err != nil {
		return err
	}
	// Near the present, a step may have changed what the point means. And a state that steps have left behind in
	// memory is only for reading, so it is stored and read back.
	hasMoved := view.State != before.State || before.unsavedWhole != nil
	if hasMoved && r.state.Step >= before.LastWhole().GetStep() {
		r.state.Release()
		r = replacement{}
		if err := c.saveWhole(); err != nil {
			return err
		}
		r, err = c.findRewind(to)
		if err != nil || r.isLastWhole && !view.Ledger.Unfinished() {
			return err
		}
	}
	return c.replace(r, note)
}

// findRewind returns the replacement for a point. Its state must be released, also after an error.
func (c *change) findRewind(to *pb.Point) (replacement, error) {
	past, _, err := c.read(c.ctx, to)
	if err != nil {
		return replacement{}, err
	}
	r := replacement{
		state: past.State, past: past, kind: "rewind", cause: fmt.Sprintf("rewind to step %d", past.State.Step),
		isLastWhole: to.GetWhole() || past.State.Step == c.view.Load().LastWhole().GetStep(),
	}
	if name := to.GetCheckpoint(); name != "" {
		r.kind, r.cause = "restore", "restore of checkpoint "+name
		r.isLastWhole, err = c.equalsLastWhole(past.State)
		r.isLastWhole = r.isLastWhole && proto.Equal(past.Ledger.GetOrigin(), c.view.Load().Ledger.GetOrigin())
	}
	return r, err
}

func (c *change) equalsLastWhole(other *state.State) (bool, error) {
	if other.Step != c.view.Load().LastWhole().GetStep() {
		return false, nil
	}
	whole, err := c.Read(c.ctx, Whole)
	if fault.Has(err, pb.Reason_REASON_DAMAGED) { // Replacing the state is a way out of that.
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer whole.State.Release()
	if whole.State == other {
		return true, nil
	}
	return other.Equal(whole.State)
}

// Receive builds a state for Upload or Override, and retains it while use runs. Others wait meanwhile, since each
// takes a state's worth of memory.
func (s *Session) Receive(
	ctx context.Context, build func(*state.Pool) (*state.State, error), use func(*state.State) error,
) error {
	if err := s.incoming.Acquire(ctx); err != nil {
		return err
	}
	defer s.incoming.Release()
	received, err := build(s.pool)
	if err != nil {
		return err
	}
	defer received.Release()
	return use(received)
}

// Upload replaces the state with one of the session's pool. Of the message, it reads only the options.
func (s *Session) Upload(
	ctx context.Context, request *ledger.Request, uploaded *state.State, options *pb.UploadStateRequest,
) error {
	_, err := s.change(ctx, request, func(c *change) error {
		before, err := c.Read(ctx, nil)
		if err != nil {
			return err
		}
		same, err := uploaded.Equal(before.State)
		before.State.Release()
		if err != nil || same && options.GetIfDifferent() {
			return err
		}
		view, note, err := c.takeTurnToReplace()
		if err != nil {
			return err
		}
		note.Origin = originAfterUpload(view.Ledger.GetOrigin(), uploaded)
		return c.replace(replacement{
			state: uploaded, kind: "upload", cause: fmt.Sprintf("upload of a state at step %d", uploaded.Step),
			isLastWhole: same && view.State == before.State && !view.Ledger.Unfinished(),
			unfinished:  options.GetUnfinished(),
		}, note)
	})
	return err
}
