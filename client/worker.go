package client

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// workerConfig holds the options that only a worker has.
type workerConfig struct {
	waitFor       *durationpb.Duration
	followRewinds bool
}

// WaitFor bounds how long a worker's step waits in its round. Then the round closes if it has its quorum. Otherwise
// the contribution is taken back, and the step fails with [ErrBelowQuorum]. The default is 30 minutes in an elastic
// session, and [Forever] in any other.
func WaitFor(limit time.Duration) SessionOption {
	return func(c *sessionConfig) { c.waitFor = durationpb.New(limit) }
}

// FollowRewinds has a worker go on from wherever the session was rewound to. Its step then comes back Late, with the
// outcome [Rewound], and does not fail with [ErrTimelineChanged].
func FollowRewinds() SessionOption { return func(c *sessionConfig) { c.followRewinds = true } }

// WithInnerSteps records how many steps of its own a worker took for its contribution.
func WithInnerSteps(steps uint64) StepOption {
	return func(r *stepRequest) { r.header.InnerSteps = steps }
}

// Join takes the worker's name again, after [Session.Leave] or [ErrDisplaced], and refreshes the session.
func (s *Session) Join(ctx context.Context) error {
	s.nextRequest()
	defer s.nextRequest()
	joined, err := s.takeName(ctx)
	if errors.Is(err, ErrResumeMismatch) && s.config.override && s.joined == nil {
		if _, err := s.DeclareRounds(ctx, *s.config.settings.Rounds); err != nil {
			return err
		}
		joined, err = s.takeName(ctx)
	}
	if err != nil {
		return err
	}
	for _, warning := range joined.GetWarnings() {
		slog.WarnContext(ctx, "optstate: "+warning, "session", s.name)
	}
	s.useWire(joined.GetRounds().GetWire())
	s.joined = joined
	s.startHeartbeats() // The download may take longer than a worker may be silent.
	if err := s.load(ctx, false); err != nil {
		s.stopHeartbeats()
		return afterChange(err)
	}
	s.extra = joined.GetExtra()
	return nil
}

func (s *Session) takeName(ctx context.Context) (*Joined, error) {
	return change(ctx, s.client, s.client.api.Join, &pb.JoinRequest{
		Session: s.name, Worker: s.config.worker, Id: s.requestID(), Expected: s.config.settings.message().GetRounds(),
	})
}

// Leave gives up the worker's name, so that rounds that have their quorum no longer wait for it.
func (s *Session) Leave(ctx context.Context) error {
	s.nextRequest()
	defer s.nextRequest()
	s.stopHeartbeats()
	request := &pb.LeaveRequest{Session: s.name, Worker: s.config.worker, Id: s.requestID()}
	_, err := change(ctx, s.client, s.client.api.Leave, request)
	return err
}

// Fragment names the tensors and buffers that a worker's next step must give, and that its round will change. Unless
// the session has several [Rounds.Fragments], that is all of them.
func (s *Session) Fragment() []string {
	if fragments := s.joined.GetFragments(); len(fragments) > 0 {
		return slices.Clone(fragments[s.StepCount()%uint64(len(fragments))].GetTensors())
	}
	names := make([]string, len(s.mirror.entries))
	for i, e := range s.mirror.entries {
		names[i] = e.name
	}
	return names
}

// prepareContribution completes a worker's request, whose runs have been gathered.
func (s *Session) prepareContribution(r *stepRequest) {
	s.startHeartbeats()
	h, rounds := r.header, s.joined.GetRounds()
	h.Pipelined, h.WaitFor, h.FollowRewinds = true, s.config.waitFor, s.config.followRewinds
	var squares *[kernel.SquareLanes]float64
	if rounds.GetClip() > 0 || rounds.GetOutlier() > 0 {
		squares = new([kernel.SquareLanes]float64)
	}
	for i := range r.runs {
		run := &r.runs[i]
		switch e := s.mirror.byName[run.Tensor]; {
		case run.Slot != pb.Slot_SLOT_GRADIENT:
		case e.quantized != nil && run.Count > 0:
			e.quantized.encode(run, rounds.GetWire(), squares)
		case squares != nil:
			addSquares(squares, run)
		}
	}
	if squares != nil {
		sum := 0.0
		for _, lane := range squares {
			sum += lane
		}
		h.Norm = new(math.Sqrt(sum))
	}
}

func addSquares(squares *[kernel.SquareLanes]float64, run *wire.Run) {
	if run.DType == Float32 {
		kernel.AddSquares(squares, tensor.View[float32](run.Data))
	} else {
		kernel.AddSquares(squares, tensor.View[float64](run.Data))
	}
}

// concludeContribution acts on what became of a worker's contribution.
func (s *Session) concludeContribution(ctx context.Context, r *stepRequest, commit *Commit) {
	if commit.GetOutcome() == Outlier {
		slog.WarnContext(ctx, "optstate: "+commit.GetNotice(), "session", s.name)
	}
	if s.position.GetTimeline() != r.header.GetTimeline() {
		s.mirror.clearResiduals()
		return
	}
	for _, run := range r.runs {
		if e := s.mirror.byName[run.Tensor]; !commit.GetLate() && e != nil && e.quantized != nil {
			e.quantized.keepResidual()
		}
	}
}

// quietWait is how long a worker without [OnWait] waits before it says so in the log.
const quietWait = 9 * time.Second

// waitReporter returns who is told of the waits of a step that begins now.
func (s *Session) waitReporter(ctx context.Context) func(*Round) {
	if s.config.onWait != nil || s.config.worker == "" {
		return s.config.onWait
	}
	next := time.Now().Add(quietWait)
	return func(round *Round) {
		if time.Now().After(next) {
			slog.WarnContext(ctx, "optstate: "+round.GetAdvice(), "session", s.name, "worker", s.config.worker)
			next = time.Now().Add(time.Minute)
		}
	}
}
