package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

// stepRequest is one step or amendment. It stays the same through its tries.
type stepRequest struct {
	attempt
	header    *pb.StepHeader
	gradients Tensors
	replaced  Tensors
	added     State
	runs      []wire.Run
	edits     editCheck
}

// Step applies gradients that were taken at [Session.Probe], all or nothing, and updates the session's copy
// of the parameters. A tensor that is left out does not move, and a buffer among the gradients is set to
// the value given. The caller may reuse its slices once Step returns.
//
// A worker gives every gradient and buffer of its [Session.Fragment], and its step returns when its round closes.
// If the contribution did not count, the commit is Late and says why, and the session holds the current parameters.
//
// After [ErrOutcomeUnknown] the copy is as it was, and either way on is safe. The same step again is applied
// exactly once. Another step is applied only if the first was not, and otherwise fails with [ErrStale].
func (s *Session) Step(ctx context.Context, gradients Tensors, options ...StepOption) (*Commit, error) {
	return s.submit(ctx, s.newRequest(gradients, options))
}

// Amend commits what the options give, such as harness state, buffers or new parameters, between two steps.
// A worker cannot amend: open the session without [AsWorker] for that.
func (s *Session) Amend(ctx context.Context, options ...StepOption) (*Commit, error) {
	r := s.newRequest(nil, options)
	r.header.Amend = true
	return s.submit(ctx, r)
}

func (s *Session) newRequest(gradients Tensors, options []StepOption) *stepRequest {
	r := &stepRequest{gradients: gradients, header: &pb.StepHeader{
		Session: s.name, Step: s.position.GetStep(), Timeline: s.position.GetTimeline(), Id: s.requestID(),
		Worker: s.config.worker, ReplySlots: s.mirror.replySlots(), ReplyFormat: s.config.format(s.config.replyAs),
	}}
	for _, option := range options {
		option(r)
	}
	return r
}

func (s *Session) submit(ctx context.Context, r *stepRequest) (commit *Commit, err error) {
	before := s.mirror
	if len(r.added.Parameters) > 0 || len(r.header.GetRemoveTensors()) > 0 {
		s.mirror = before.fork(r.header.GetRemoveTensors())
	}
	m := s.mirror
	defer func() {
		clear(r.runs) // They point into the caller's memory.
		s.runs = r.runs[:0]
		if err != nil {
			s.mirror = before
		}
	}()
	r.runs, r.unknown = s.runs, s.inDoubt
	if err := r.gather(m); err != nil {
		return nil, err
	}
	if err := r.edits.begin(); err != nil {
		return nil, err
	}
	if s.config.worker != "" {
		s.prepareContribution(r)
	}
	onWait := s.waitReporter(ctx)
	err = s.client.retry(ctx, &r.attempt, func() (err error) {
		m.begin()
		commit, err = s.stream.exchange(ctx, r, m, onWait)
		if err != nil {
			return err
		}
		return s.accept(ctx, r, commit)
	})
	if edit := r.edits.result(); edit != nil {
		return nil, edit
	} else if err != nil {
		return nil, s.failed(r, err)
	}
	if s.config.worker != "" {
		s.concludeContribution(ctx, r, commit)
	}
	s.nextRequest()
	return commit, nil
}

// gather checks the request's values against the session's tensors, and lists them in the order of sending.
func (r *stepRequest) gather(m *mirror) error {
	descriptions, runs, err := r.added.tensors()
	if err := cmp.Or(err, checkExtra(r.header.GetExtra())); err != nil {
		return err
	}
	r.watchEdits(m)
	r.header.AddTensors, r.runs = descriptions, append(r.runs, runs...)
	for _, description := range descriptions {
		name := description.GetName()
		if m.byName[name] != nil {
			return invalid("tensor %q cannot be added, since the session has it; replace it with WithParameters", name)
		}
		m.add(name, r.added.Parameters[name])
	}
	if err := r.list(m, r.replaced, pb.Slot_SLOT_PARAMETERS); err != nil {
		return err
	}
	return r.list(m, r.gradients, pb.Slot_SLOT_GRADIENT)
}

// watchEdits lists what the request does not replace.
func (r *stepRequest) watchEdits(m *mirror) {
	if m.unwatched {
		return
	}
	r.edits.arrays = make([]checkedArray, 0, len(m.entries))
	for _, e := range m.entries {
		_, replaced := r.replaced[e.name]
		if _, given := r.gradients[e.name]; !replaced && (!given || !e.parameter.Buffer) {
			r.edits.add(e)
		}
	}
}

func (r *stepRequest) list(m *mirror, values Tensors, slot pb.Slot) error {
	left := len(values)
	for _, e := range m.entries {
		if left == 0 {
			break
		}
		if t, ok := values[e.name]; ok {
			slot := slot
			if e.parameter.Buffer {
				slot = pb.Slot_SLOT_PARAMETERS
			}
			run, err := t.runFor(e.name, slot, e.parameter)
			if err != nil {
				return err
			}
			r.runs, left = append(r.runs, run), left-1
		}
	}
	if left > 0 {
		for name := range values {
			if m.byName[name] == nil {
				return invalid("session %q has no tensor %q; add it with WithNewTensors", r.header.GetSession(), name)
			}
		}
	}
	return nil
}

// accept moves the session to a commit's position.
func (s *Session) accept(ctx context.Context, r *stepRequest, commit *Commit) error {
	timeline := cmp.Or(commit.GetSummary().GetPosition(), commit.GetPosition()).GetTimeline()
	if commit.GetPosition().GetTimeline() != timeline && !r.header.GetFollowRewinds() {
		return r.outlived()
	}
	overtaken := commit.GetRepeated() && s.config.worker == "" && commit.GetPosition().GetStep() > r.header.GetStep()+1
	rewound := commit.GetPosition().GetTimeline() != r.header.GetTimeline() && s.config.worker != ""
	if overtaken || rewound || int(commit.GetTensorCount()) != len(s.mirror.entries) {
		// Another writer has changed what an answer does not carry.
		d, err := s.client.download(ctx, s.downloadRequest(s.config.worker != ""))
		if err != nil {
			r.unknown = true
			return err
		}
		if d.position.GetTimeline() != timeline && !r.header.GetFollowRewinds() {
			return r.outlived()
		}
		s.adopt(d)
		return nil
	}
	if !commit.GetLate() {
		s.mirror.echo(r.runs, s.config.replyAs)
	}
	if err := s.mirror.commit(); err != nil {
		return err
	}
	s.position, s.groups = proto.CloneOf(commit.GetPosition()), commit.GetGroups()
	if r.header.Extra != nil && !commit.GetLate() {
		s.extra = r.header.Extra
	}
	return nil
}

// outlived is the error for a step that was applied on a timeline that has since ended. Following the run
// to the new one would hide a rewind from the caller.
func (r *stepRequest) outlived() error {
	r.unknown = true
	return &Error{
		Message: fmt.Sprintf("session %q was rewound or replaced after this step; Refresh continues from there",
			r.header.GetSession()),
		code: codes.FailedPrecondition, cause: ErrTimelineChanged,
	}
}

// failed notes what a failure says about the current request number, and adds the client's remedy.
func (s *Session) failed(r *stepRequest, err error) error {
	e, _ := errors.AsType[*Error](err)
	switch e.reason {
	case pb.Reason_REASON_REQUEST_REUSED:
		s.inDoubt = false
		e.Message = "an earlier request whose outcome was unknown had reached the server, " +
			"so this one was not applied; call Refresh and take the gradient again"
	case pb.Reason_REASON_ROUND_DISCARDED, pb.Reason_REASON_BELOW_QUORUM:
		s.nextRequest()
	case pb.Reason_REASON_STALE_STEP, pb.Reason_REASON_TIMELINE_CHANGED:
		e.Message += " (Refresh continues from there)"
	default:
		s.inDoubt = s.inDoubt || r.unknown && !r.header.GetAmend()
	}
	return e
}
