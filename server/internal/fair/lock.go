// Package fair is a lock that serves its waiters in order, and whose waiters can give up.
package fair

import "context"

// Lock must be made by NewLock.
type Lock chan struct{}

func NewLock() Lock { return make(Lock, 1) }

// Acquire returns the context's cause if that ends first.
func (l Lock) Acquire(ctx context.Context) error {
	select {
	case l <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// TryAcquire takes the lock only if it is free.
func (l Lock) TryAcquire() bool {
	select {
	case l <- struct{}{}:
		return true
	default:
		return false
	}
}

// MustAcquire waits for as long as it takes.
func (l Lock) MustAcquire() { l <- struct{}{} }

func (l Lock) Release() { <-l }
