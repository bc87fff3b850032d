package committer

import (
	"time"

	"github.com/optstate/optstate/server/store"
)

// confirmInterval is how often a session whose steps are not logged looks whether it has been taken over.
const confirmInterval = time.Second

// Confirm fails if another server has taken the session over. A commit finds that out by itself, and any
// other answer from memory needs this.
func (s *Session) Confirm() error {
	log, shared := s.archive.Log().(store.SharedLog)
	if !shared {
		return nil
	}
	return s.noteFailure(log.Confirm())
}

// confirmIfDue bounds how long steps that never touch the store go on after a takeover. It needs the turn.
func (s *Session) confirmIfDue() {
	_, shared := s.archive.Log().(store.SharedLog)
	if !shared || time.Since(s.confirmed) < confirmInterval || s.confirming.Swap(true) {
		return
	}
	s.confirmed = time.Now()
	s.background.Go(func() {
		_ = s.Confirm() // It marks the session.
		s.confirming.Store(false)
	})
}

// Delete removes a discarded session, and never one that has taken its name since.
func (s *Session) Delete() error {
	if log, shared := s.archive.Log().(store.SharedLog); shared {
		return log.Delete()
	}
	return s.options.Store.Delete(s.name)
}
