package committer

import (
	"context"
	"errors"
	"time"

	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/store"
)

// Everything in this file needs the turn, unless it says otherwise.

// prepare leaves the session loaded and ready for an entry, and returns its view.
//
// After a failed commit, syncing again would prove nothing. So what was last acknowledged is written as a fresh base,
// which supersedes the entry in doubt.
func (s *Session) prepare() (*View, error) {
	if err := s.load(); err != nil {
		return nil, err
	}
	if s.inDoubt.Load() {
		if err := s.save(&ledger.Note{}); err != nil {
			return nil, err
		}
	}
	if s.backlog.journalUnsaved { // Or pruning could remove its steps. On a full disk, that is the lesser harm.
		if err := s.save(&ledger.Note{}); err != nil && (!errors.Is(err, store.ErrFull) || s.inDoubt.Load()) {
			return nil, err
		}
	}
	return s.view.Load(), nil
}

// resolveDoubt returns once every receipt in the view is durable. It takes the turn itself.
func (s *Session) resolveDoubt(ctx context.Context) error {
	if !s.inDoubt.Load() {
		return nil
	}
	if err := s.awaitTurn(ctx); err != nil {
		return err
	}
	defer s.turn.Release()
	_, err := s.prepare()
	return err
}

func (s *Session) reopenIfInDoubt() error {
	if !s.inDoubt.Load() {
		return nil
	}
	s.awaitBase()
	s.Wait()
	return s.archive.Reopen(func() (store.Log, error) { return s.options.Store.Open(s.name) })
}

// commitRecord ends a record with its note, and publishes the view that they lead to.
func (s *Session) commitRecord(record *archive.Record, note *ledger.Note, next *View, maySnapshot bool) error {
	dropSaves(&next.Version, note)
	began := time.Now()
	err := record.Commit(note, s.storedSummary(&next.Version))
	if s.options.Synced != nil {
		s.options.Synced(time.Since(began))
	}
	if err != nil {
		return s.noteFailure(err)
	}
	next.Seq++
	s.backlog.Records++
	s.backlog.Bytes += record.Bytes
	if maySnapshot && s.snapshotIsDue(next) {
		s.publishWithSnapshot(next)
	} else {
		s.publish(next)
	}
	return nil
}

// appendNote commits a record that changes only the ledger. An urgent one leads to freeing space.
func (s *Session) appendNote(note *ledger.Note, urgent bool) error {
	record, err := s.archive.BeginNote(urgent)
	if err != nil {
		return s.noteFailure(err)
	}
	return s.commitRecord(record, note, s.view.Load().after(note), !urgent)
}

// writeBase stores a version, with a note applied, as the next entry. Where steps do not use the log, it needs only
// the lock on changes.
func (s *Session) writeBase(from archive.Version, note *ledger.Note) (*archive.Version, error) {
	noteSave(note, from.State, s.archive.Log().Last()+1)
	from.Ledger = from.Ledger.After(note)
	dropSaves(&from, note)
	base, err := s.archive.WriteBase(&from, s.storedSummary(&from))
	keepParts(from.State, err)
	if err != nil {
		return nil, s.noteFailure(err)
	}
	s.inDoubt.Store(false)
	return base, nil
}

// startFrom commits a version as a base, and makes its state the current one.
func (s *Session) startFrom(from archive.Version, note *ledger.Note) error {
	if s.unsealed != 0 {
		from.Ledger = from.Ledger.WithPinsMoved(s.unsealed, s.archive.Log().Last()+1)
	}
	base, err := s.writeBase(from, note)
	if err != nil {
		return err
	}
	s.unsealed = 0
	s.resetBacklog(archive.Backlog{})
	s.publish(&View{Version: *base})
	return nil
}

// save commits the current state as a base, after the last whole one if that is only in memory.
func (s *Session) save(note *ledger.Note) error {
	if err := s.reopenIfInDoubt(); err != nil {
		return err
	}
	return s.saveReopened(note)
}

func (s *Session) saveReopened(note *ledger.Note) error {
	if s.view.Load().unsavedWhole != nil {
		if err := s.saveWhole(); err != nil {
			return err
		}
	}
	note.Unsaved = new(false)
	if err := s.startFrom(s.view.Load().Version, note); err != nil {
		return err
	}
	s.pruneInBackground()
	return nil
}

// saveWhole commits the last whole state as a base, unless it is stored.
func (s *Session) saveWhole() error {
	if s.view.Load().LastWhole().GetSeq() != 0 {
		return nil
	}
	return s.saveWholeWith(&ledger.Note{})
}

func (s *Session) saveWholeWith(note *ledger.Note) error {
	view := s.view.Load()
	note.Unsaved = new(view.Ledger.Unfinished())
	base, err := s.writeBase(view.wholeToSave(), note)
	if err == nil {
		s.publishSaved(base, note)
	}
	return err
}

// wholeToSave returns the last whole state, which is only in memory, as the entry that follows the view's.
func (v *View) wholeToSave() archive.Version {
	whole := *v.wholeInMemory()
	whole.Ledger = whole.Ledger.WithLineage(v.Ledger.GetLineage())
	whole.Seq, whole.StoredStep = v.Seq, v.StoredStep
	return whole
}

// publishSaved enters a base of a state that steps may have left behind since.
func (s *Session) publishSaved(base *archive.Version, note *ledger.Note) {
	next := s.view.Load().after(note)
	next.Ledger = next.Ledger.WithLineage(base.Ledger.GetLineage())
	next.Seq, next.StoredStep = base.Seq, base.StoredStep
	if next.State == base.State {
		next.StateSeq = base.Seq
	}
	if next.unsavedWhole != nil && next.unsavedWhole.State == base.State {
		next.unsavedWhole = nil
		next.Ledger = next.Ledger.After(&ledger.Note{LastWhole: base.LastWhole()})
	}
	s.resetBacklog(archive.Backlog{})
	s.publish(next)
}
