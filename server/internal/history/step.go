package history

import (
	"context"
	"errors"
	"math"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// ErrRepeat is how Begin says that the request id has been applied. Ask Repeat for the answer.
var ErrRepeat = errors.New("the request was applied before")

// Claim is a writer's bid for the next step.
type Claim struct {
	ID   *pb.RequestId
	From *pb.Position
	Edit *state.Edit
	// Oust, if set, is told when the step should be aborted so that another can go on. It must not block. A step
	// that has all of its chunks may commit regardless.
	Oust func(cause error)
}

// Step is an attempt that is being logged as it is applied. It holds the turn until Commit or Abort.
type Step struct {
	*state.Attempt
	// Finished, if set, is called by Commit once Next is final, before the store is waited for. It is given the tensors
	// that changed with no gradient.
	Finished func(replaced []int)

	run   *Run
	claim Claim
	// record is nil under checkpoint durability.
	record store.RecordWriter
	label  [pieceLabelSize]byte
	bytes  int64
	ended  bool
}

// Result is a state, the position at which it is current, and the summary of the request that was applied.
// Its state must be released.
type Result struct {
	State    *state.State
	Position *pb.Position
	Summary  *pb.StepSummary
}

// Begin starts a step. It displaces the attempt in progress, unless it is itself a repeat or stale.
func (r *Run) Begin(ctx context.Context, claim Claim) (*Step, error) {
	if err := r.ready(ctx); err != nil {
		return nil, err
	}
	s := &Step{run: r, claim: claim}
	r.mu.Lock()
	err := r.check(claim)
	if err == nil {
		r.oust(s, displacement(r.attempt, claim))
	}
	r.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if err := r.takeTurn(ctx); err != nil {
		s.withdraw()
		return nil, err
	}
	if err := s.start(); err != nil {
		s.Abort()
		return nil, err
	}
	return s, nil
}

// check needs mu.
func (r *Run) check(claim Claim) error {
	if r.unusable != nil {
		return r.unusable
	}
	if receipt, err := r.receipt(claim.ID); err != nil {
		return err
	} else if receipt != nil {
		return ErrRepeat
	}
	return CheckPosition(r.name, claim.From, r.position(), r.ledger.GetTimelineCause())
}

// CheckPosition refuses a request that was made for another state than the current one.
func CheckPosition(name string, claimed, current *pb.Position, timelineCause string) error {
	var refusal *fault.Error
	switch {
	case claimed.GetTimeline() != "" && claimed.GetTimeline() != current.GetTimeline():
		refusal = fault.New(pb.Reason_REASON_TIMELINE_CHANGED, "session %q is on a new timeline (%s), at step %d; read its state again and compute the gradient there",
			name, timelineCause, current.GetStep()).With("cause", timelineCause)
	case claimed.GetStep() != current.GetStep():
		refusal = fault.New(pb.Reason_REASON_STALE_STEP, "the request is for step %d, but session %q is at step %d; read its state again and compute the gradient there",
			claimed.GetStep(), name, current.GetStep())
	default:
		return nil
	}
	return refusal.With("step", current.GetStep()).With("timeline", current.GetTimeline())
}

var (
	errReplaced  = fault.Interrupted("the same writer began a newer try")
	errDisplaced = fault.New(pb.Reason_REASON_DISPLACED, "another writer took over the session, and this step was not applied; make sure that only one process steps it")
)

func displacement(old *Step, claim Claim) error {
	if old != nil && claim.ID.GetWriter() != "" && claim.ID.GetWriter() == old.claim.ID.GetWriter() {
		return errReplaced
	}
	return errDisplaced
}

// oust tells the latest attempt to give way to a successor, which may be nil. It needs mu.
func (r *Run) oust(successor *Step, cause error) {
	if r.attempt != nil && r.attempt.claim.Oust != nil {
		r.attempt.claim.Oust(cause)
	}
	r.attempt = successor
}

func (s *Step) start() (err error) {
	r := s.run
	r.mu.Lock()
	err = r.check(s.claim) // The attempt before this one may have committed meanwhile.
	logged, unsaved := r.logsSteps(), r.ledger.GetUnsaved()
	r.mu.Unlock()
	if err != nil {
		return err
	}
	if s.Attempt, err = r.state.Begin(s.claim.Edit); err != nil {
		return err
	}
	if !logged {
		if unsaved {
			return nil
		}
		// Recovery must be able to tell that it has lost steps.
		note := r.note()
		note.Unsaved = new(true)
		return r.appendNote(note, false)
	}
	edit, err := proto.Marshal(s.claim.Edit)
	if err != nil {
		return err
	}
	if len(edit) > maxEditBytes {
		return fault.Limit("the harness state of the round's workers takes %d bytes together, and the limit is %d; send less of it with each contribution",
			len(edit), maxEditBytes)
	}
	if s.record, err = r.log.Append(false); err != nil {
		return r.checked(err)
	}
	s.bytes = int64(len(edit))
	return s.record.Write(nil, edit)
}

// Logged reports whether Commit will wait for the store.
func (s *Step) Logged() bool { return s.record != nil }

// logsSteps needs mu.
func (r *Run) logsSteps() bool {
	return r.ledger.GetSettings().GetDurability() != pb.Durability_DURABILITY_CHECKPOINT
}

// note starts a note at the current position.
func (r *Run) note() *Note {
	r.mu.Lock()
	defer r.mu.Unlock()
	return noteAt(r.state.Step, r.ledger.GetTimeline())
}

// Apply applies a piece and logs it.
func (s *Step) Apply(p state.Piece) error {
	if err := s.Attempt.Apply(p); err != nil || s.record == nil {
		return err
	}
	s.bytes += int64(len(p.Data))
	return s.record.Write(pieceLabel(&s.label, p), p.Data)
}

// Commit makes the step durable and current, or aborts it. The note holds what only the caller knows: the
// requests, and the summary's metrics and contributors.
func (s *Step) Commit(note *Note) (*Result, error) {
	defer s.Abort()
	r, next := s.run, s.Next()
	outcome, err := s.Finish()
	if err != nil {
		return nil, err
	}
	here, summary := r.note().GetSummary(), note.GetSummary()
	summary.Position, summary.Time, summary.Lr = here.GetPosition(), here.GetTime(), next.Groups[0].LR
	summary.Position.Step, note.Stepped = next.Step, !s.claim.Edit.GetAmend()
	summary.GradientNorm = math.Sqrt(outcome.Norms.Gradient)
	summary.VelocityNorm = math.Sqrt(outcome.Norms.Velocity)
	summary.DisplacementNorm = math.Sqrt(outcome.Norms.Displacement)
	if outcome.Moved && !note.GetStepped() { // The step number alone would let an old gradient in.
		summary.Position.Timeline, note.TimelineCause = newID(), "an amendment changed parameters"
	}
	if s.Finished != nil {
		s.Finished(outcome.Replaced)
	}
	record := s.record
	if s.record = nil; record != nil {
		if err := r.commitRecord(record, note, next); err != nil {
			return nil, err
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pool.Advance(r.state, next)
	r.state, r.recent = s.Attempt.Commit(), remember(r.recent, note)
	enter(r.ledger, note)
	if record != nil {
		r.seq++
		r.stateSeq, r.loggedStep = r.seq, next.Step
		r.backlog.records++
		r.backlog.bytes += s.bytes
		r.snapshotIfDue()
	} else {
		r.confirmIfDue()
	}
	return &Result{State: next.Retain(), Position: summary.GetPosition(), Summary: summary}, nil
}

// Abort leaves the session as it was, and does nothing if the step has ended.
func (s *Step) Abort() {
	if s.ended {
		return
	}
	s.ended = true
	if s.record != nil {
		s.record.Abort()
	}
	if s.Attempt != nil {
		s.Attempt.Abort()
	}
	s.withdraw()
	s.run.turn.leave()
}

func (s *Step) withdraw() {
	s.run.mu.Lock()
	defer s.run.mu.Unlock()
	if s.run.attempt == s {
		s.run.attempt = nil
	}
}

// Applied reports whether a request id has been applied, whatever its content was.
func (r *Run) Applied(ctx context.Context, id *pb.RequestId) (bool, error) {
	if err := r.ready(ctx); err != nil {
		return false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	receipt, err := r.receipt(id)
	return receipt != nil, err
}

// Repeat answers a request whose id has been applied, with the current state.
func (r *Run) Repeat(ctx context.Context, request *Request) (*Result, error) {
	r.mu.Lock()
	doubtful := r.needsBase
	r.mu.Unlock()
	if doubtful { // The receipt may not be durable yet.
		if err := r.takeTurn(ctx); err != nil {
			return nil, err
		}
		r.turn.leave()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unusable != nil {
		return nil, r.unusable
	}
	receipt, err := r.repeats(request)
	if err != nil {
		return nil, err
	} else if receipt == nil {
		return nil, fault.Interrupted("the request's receipt has just expired")
	}
	result := &Result{State: r.state.Retain(), Position: r.position(), Summary: receipt.GetSummary()}
	for _, summary := range r.recent {
		if proto.Equal(summary.GetTime(), result.Summary.GetTime()) && proto.Equal(summary.GetPosition(), result.Summary.GetPosition()) {
			result.Summary = summary
		}
	}
	return result, nil
}
