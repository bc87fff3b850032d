package round

import (
	"sync"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/state"
)

// Answer is what becomes of a contribution. It comes in two parts, so that the round's result can be on its way to
// the worker while it is being stored.
type Answer struct {
	// Closed is closed when the round has a result, or the contribution has failed.
	Closed  chan struct{}
	settled chan struct{}
	commit  *pb.Commit
	err     error

	mu        sync.Mutex
	state     *state.State
	abandoned bool
}

func newAnswer() *Answer { return &Answer{Closed: make(chan struct{}), settled: make(chan struct{})} }

func (a *Answer) show(state *state.State) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.abandoned {
		a.state = state.Retain()
		close(a.Closed)
	}
}

// settle follows show, unless there is an error.
func (a *Answer) settle(commit *pb.Commit, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.commit, a.err = commit, err
	if close(a.settled); a.state == nil {
		close(a.Closed)
	}
}

// Provisional may be called after Closed. The state counts only if Commit succeeds, and is retained until Abandon.
func (a *Answer) Provisional() (*state.State, error) {
	if a.state == nil {
		return nil, a.err
	}
	return a.state, nil
}

// Commit waits until the result has been stored.
func (a *Answer) Commit() (*pb.Commit, error) {
	if <-a.settled; a.err != nil {
		return nil, a.err
	}
	return &pb.Commit{Position: a.commit.GetPosition(), Summary: a.commit.GetSummary()}, nil // Each reply adds to its own.
}

// Abandon says that nobody waits any more. The contribution stays in its round.
func (a *Answer) Abandon() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.abandoned = true
	a.state.Release()
}
