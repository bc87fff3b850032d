package history

import (
	"time"

	"github.com/optstate/optstate/server/store"
)

// confirmInterval is how often a run whose steps are not logged looks whether it has been taken over.
const confirmInterval = time.Second

// Confirm fails if another server has taken the session over. A commit finds that out by itself, and any
// other answer from memory needs this.
func (r *Run) Confirm() error {
	r.mu.Lock()
	log, shared := r.log.(store.SharedLog)
	r.mu.Unlock()
	if !shared {
		return nil
	}
	return r.checked(log.Confirm())
}

// confirmIfDue bounds how long steps that never touch the store go on after a takeover. It needs the turn and mu.
func (r *Run) confirmIfDue() {
	if _, shared := r.log.(store.SharedLog); !shared || r.confirming || time.Since(r.confirmed) < confirmInterval {
		return
	}
	r.confirming = true
	r.background.Go(func() {
		_ = r.Confirm() // It marks the run.
		r.mu.Lock()
		defer r.mu.Unlock()
		r.confirming, r.confirmed = false, time.Now()
	})
}

// Delete removes the session of a discarded run, and never one that has taken its name since.
func (r *Run) Delete() error {
	if log, shared := r.log.(store.SharedLog); shared {
		return log.Delete()
	}
	return r.options.Store.Delete(r.name)
}
