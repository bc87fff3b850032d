package committer

import (
	"context"
	"errors"
	"math"
	"sync/atomic"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// ErrRepeat is how Begin says that the request id has been applied. Ask Repeat for the answer.
var ErrRepeat = errors.New("the request was applied before")

// Claim is a writer's bid for the next step.
type Claim struct {
	ID   *pb.RequestId
	From *pb.Position
	Edit *state.Edit
	// Unfinished says that a later change ends the iteration.
	Unfinished bool
	// Interrupt, if set, is told when the step should be aborted so that another change can go on. It must not block.
	// A step that has all of its chunks may commit regardless.
	Interrupt func(cause error)
}

// Step is an attempt that is being logged as it is applied. It holds the turn until Commit or Abort.
type Step struct {
	*state.Attempt
	// Finished, if set, is called by Commit once Next is final, before the store is waited for. It is given the tensors
	// that changed with no gradient.
	Finished func(replaced []int)

	session *Session
	claim   Claim
	// record is nil under checkpoint durability.
	record *archive.Record
	// phase counts up, and is odd while the step waits for its caller.
	phase            atomic.Uint64
	committed, ended bool
}

// Result is a state, the position at which it is current, and the summary of the request that was applied.
// Its state must be released.
type Result struct {
	State    *state.State
	Position *pb.Position
	Summary  *pb.StepSummary
}

// Begin starts a step. It displaces the attempt in progress, unless it is itself a repeat or stale.
func (s *Session) Begin(ctx context.Context, claim Claim) (*Step, error) {
	if _, err := s.View(ctx); err != nil {
		return nil, err
	}
	step := &Step{session: s, claim: claim}
	if err := s.contest.enter(step, step.check); err != nil {
		return nil, err
	}
	if err := s.turn.Acquire(ctx); err != nil {
		s.contest.leave(step)
		return nil, err
	}
	if err := step.start(); err != nil {
		step.Abort()
		return nil, err
	}
	step.phase.Add(1)
	return step, nil
}

// check refuses a claim that does not follow from the latest view.
func (step *Step) check() error {
	s := step.session
	view := s.view.Load()
	if err := s.Err(); err != nil {
		return err
	}
	receipt, err := view.Ledger.Receipt(step.claim.ID)
	if err != nil {
		return err
	} else if receipt != nil {
		return ErrRepeat
	}
	return ledger.CheckPosition(s.name, step.claim.From, view.Position(), view.Ledger.GetTimelineCause())
}

// interrupt may be called on nil.
func (step *Step) interrupt(cause error) {
	if step != nil && step.claim.Interrupt != nil {
		step.claim.Interrupt(cause)
	}
}

func (step *Step) start() error {
	s := step.session
	contested := s.options.Contested != nil && s.options.Contested()
	view, err := s.prepare()
	if err == nil && contested {
		err = s.saveIfUnsaved()
		view = s.view.Load()
	}
	if err != nil {
		return err
	}
	if err := step.check(); err != nil { // The attempt before this one may have committed meanwhile.
		return err
	}
	step.Attempt, err = view.State.Begin(step.claim.Edit)
	switch {
	case err != nil:
		return err
	case view.Ledger.LogsSteps() || contested:
		step.record, err = s.archive.BeginEdit(step.claim.Edit)
		return s.noteFailure(err)
	default:
		return s.beforeUnloggedStep(step.claim.Edit)
	}
}

// Logged reports whether Commit will wait for the store.
func (step *Step) Logged() bool { return step.record != nil }

// Apply applies a piece and logs it.
func (step *Step) Apply(p state.Piece) error {
	step.phase.Add(1)
	defer step.phase.Add(1)
	if err := step.Attempt.Apply(p); err != nil || step.record == nil {
		return err
	}
	return step.record.Write(p)
}

// Commit makes the step durable and current, or aborts it. The note holds what only the caller knows: the
// requests, and the summary's metrics and contributors.
func (step *Step) Commit(note *ledger.Note) (*Result, error) {
	defer step.Abort()
	step.phase.Add(1)
	outcome, err := step.Finish()
	if err != nil {
		return nil, err
	}
	s := step.session
	view := s.view.Load()
	next := step.viewAfter(view, note, outcome)
	if step.Finished != nil {
		step.Finished(outcome.Replaced)
	}
	if step.record == nil {
		s.publish(next)
		s.afterUnloggedStep(view, note)
	} else {
		record := step.record
		step.record = nil
		if err := s.commitRecord(record, note, next, true); err != nil {
			return nil, err
		}
	}
	step.committed = true
	return &Result{State: step.Attempt.Commit(), Position: next.Position(), Summary: note.GetSummary()}, nil
}

// viewAfter completes the step's note, and returns the view that it leads to.
func (step *Step) viewAfter(view *View, note *ledger.Note, outcome state.Outcome) *View {
	next := &View{Version: view.Version}
	next.State, next.StateSeq = step.Next(), 0
	if step.Logged() {
		next.StoredStep, next.StateSeq = next.State.Step, view.Seq+1
	}

	summary := note.GetSummary()
	summary.Position, summary.Time, summary.Lr = next.Position(), timestamppb.Now(), next.State.Groups[0].LR
	summary.GradientNorm = math.Sqrt(outcome.Norms.Gradient)
	summary.VelocityNorm = math.Sqrt(outcome.Norms.Velocity)
	summary.DisplacementNorm = math.Sqrt(outcome.Norms.Displacement)
	note.Stepped = !step.claim.Edit.GetAmend()
	if outcome.Moved && !note.GetStepped() { // The step number alone would let an old gradient in.
		ledger.StartTimeline(note, "an amendment changed parameters")
	}
	if step.claim.Unfinished {
		note.LastWhole = view.LastWhole()
		if note.GetLastWhole().GetSeq() == 0 {
			next.unsavedWhole = view.wholeInMemory()
		}
	} else {
		note.Finishes = view.Ledger.Unfinished()
	}
	if step.Logged() {
		keepBest(view, note)
	}
	next.Ledger = view.Ledger.After(note)
	return next
}

// Abort leaves the session as it was, and does nothing if the step has ended.
func (step *Step) Abort() {
	if step.ended {
		return
	}
	step.ended = true
	if step.record != nil {
		step.record.Abort()
	}
	if step.Attempt != nil {
		step.Attempt.Abort()
	}
	step.session.contest.leave(step)
	step.session.turn.Release()
}

// Repeat answers a request whose id has been applied, with the current state.
func (s *Session) Repeat(ctx context.Context, request *ledger.Request) (*Result, error) {
	if err := s.resolveDoubt(ctx); err != nil {
		return nil, err
	}
	current, err := s.Read(ctx, nil)
	if err != nil {
		return nil, err
	}
	receipt, err := current.Ledger.MatchingReceipt(request)
	if err == nil && receipt == nil {
		err = fault.Interrupted("the request's receipt has just expired")
	}
	if err != nil {
		current.State.Release()
		return nil, err
	}
	summary := current.Ledger.Journal.Complete(ctx, s.archive.Log().Objects(), receipt.GetSummary())
	return &Result{State: current.State, Position: current.Position(), Summary: summary}, nil
}
