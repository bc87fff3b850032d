package committer

import (
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// Under checkpoint durability, steps do not use the log. This file has the little that they store all the same.
// Everything in it needs the turn.

// maxUnstoredBlocks of the journal may wait in memory for the next save.
const maxUnstoredBlocks = 16

// beforeUnloggedStep saves the state that a step leaves if keep_every asks for it, and lets recovery tell that it has
// lost steps.
func (s *Session) beforeUnloggedStep(edit *state.Edit) error {
	view := s.view.Load()
	every, whole := view.Ledger.GetSettings().GetRetention().GetKeepEvery(), view.LastWhole()
	if every > 0 && !edit.GetAmend() && whole.GetStep()%every == 0 && whole.GetSeq() == 0 {
		if err := s.saveBetweenSteps(&ledger.Note{}); err != nil {
			return err
		}
		view = s.view.Load()
	}
	if view.Ledger.GetUnsaved() {
		return nil
	}
	note := view.Ledger.NewNote(view.State.Step)
	note.Unsaved = new(true)
	return s.appendNote(note, false)
}

// afterUnloggedStep is given the view before the step, which has been published. So a failure cannot be the step's.
func (s *Session) afterUnloggedStep(before *View, note *ledger.Note) {
	s.confirmIfDue()
	view := s.view.Load()
	if bests := before.Ledger.NewBests(note); len(bests) > 0 && !view.Ledger.Unfinished() {
		if err := s.saveBest(view, bests); err != nil {
			s.options.Logger.Warn("could not save the state with a new best metric", "error", err)
		}
	}
	if view.Ledger.Journal.HasUnstored(maxUnstoredBlocks) && !s.snapshotting.Swap(true) {
		s.background.Go(func() {
			defer s.snapshotting.Store(false)
			_ = view.Ledger.Journal.Store(s.archive.Log().Objects()) // If this fails, the next save tries again.
		})
	}
}

func (s *Session) saveBest(view *View, bests map[string]float64) error {
	s.awaitBase()
	note := view.Ledger.NewNote(view.State.Step)
	ledger.MoveBests(note, bests, &ledger.Mark{Seq: s.archive.Log().Last() + 1, Step: view.State.Step})
	return s.saveBetweenSteps(note)
}

// saveBetweenSteps saves the last whole state for a step, which does not hold the lock on changes.
func (s *Session) saveBetweenSteps(note *ledger.Note) error {
	s.awaitBase()
	if s.inDoubt.Load() {
		return fault.Interrupted("a checkpoint has just failed to be written")
	}
	if s.view.Load().wholeInMemory() == nil { // That checkpoint has saved it.
		return nil
	}
	if err := s.saveWholeWith(note); err != nil {
		return err
	}
	s.pruneInBackground()
	return nil
}
