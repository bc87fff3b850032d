package committer

import (
	"context"
	"sync"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
)

// allowedSilence is how long a step may wait for its client while another change waits for it.
const allowedSilence = time.Second

var (
	errReplaced  = fault.Interrupted("the same writer began a newer try")
	errSilent    = fault.Interrupted("the step's client fell silent while another change was waiting for the session")
	errDisplaced = fault.New(pb.Reason_REASON_DISPLACED,
		"another writer took over the session, and this step was not applied; make sure that only one process steps it")
)

// contest knows the latest step to have asked for the turn, which is the only one that may keep it.
type contest struct {
	// mu ensures that a step is never interrupted after it has left.
	mu     sync.Mutex
	latest *Step
	// silenced counts the steps that were interrupted for silence since the last that committed. Each doubles the
	// silence that is allowed, so a client on a slow link gets through in the end.
	silenced int
}

// enter makes a step the latest, and interrupts the one before it, unless check refuses.
func (c *contest) enter(step *Step, check func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := check(); err != nil {
		return err
	}
	writer := step.claim.ID.GetWriter()
	if c.latest != nil && writer != "" && writer == c.latest.claim.ID.GetWriter() {
		c.latest.interrupt(errReplaced)
	} else {
		c.latest.interrupt(errDisplaced)
	}
	c.latest = step
	return nil
}

func (c *contest) leave(step *Step) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.latest == step {
		c.latest = nil
	}
	if step.committed {
		c.silenced = 0
	}
}

func (c *contest) interrupt(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latest.interrupt(cause)
	c.latest = nil
}

func (c *contest) isStepping() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest != nil
}

// progress is how far a step has come.
type progress struct {
	step  *Step
	phase uint64
}

// interruptIfSilent interrupts the latest step if it has been waiting for its client since an earlier look. It
// returns the progress now, and when to look again.
func (c *contest) interruptIfSilent(earlier progress) (progress, time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var now progress
	if c.latest != nil {
		now = progress{c.latest, c.latest.phase.Load()}
	}
	if now == earlier && now.phase%2 == 1 && now.step.claim.Interrupt != nil {
		c.latest.interrupt(errSilent)
		c.latest = nil
		c.silenced++
	}
	return now, allowedSilence << min(c.silenced, 6)
}

// awaitTurn takes the turn for a change that lets the step in progress finish, unless that step's client is frozen.
func (s *Session) awaitTurn(ctx context.Context) error {
	if s.turn.TryAcquire() {
		return nil
	}
	done := make(chan struct{})
	defer close(done)
	go func() {
		var seen progress
		for {
			var pause time.Duration
			seen, pause = s.contest.interruptIfSilent(seen)
			select {
			case <-done:
				return
			case <-time.After(pause):
			}
		}
	}()
	return s.turn.Acquire(ctx)
}
