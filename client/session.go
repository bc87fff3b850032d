package client

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
)

// Session steps one run, and keeps a copy of its parameters. Only its [Handle] is safe for concurrent use.
//
// The copy changes only when one of the Session's own calls succeeds, and every step names the position of
// the copy. So a gradient is never applied at other parameters than those that the caller saw: if the run
// has moved, steps fail with [ErrStale] or [ErrTimelineChanged] until [Session.Refresh].
type Session struct {
	*Handle
	config sessionConfig
	stream stepStream
	// runs is the last step's list of values, kept for its memory.
	runs []wire.Run

	// writer is not the handle's, whose changes would replace the receipt of a step of unknown outcome.
	writer string
	// number stays until its request is known to be applied, so the next try finds the receipt of a lost one.
	number uint64
	// inDoubt says that a step under the current number may have been applied.
	inDoubt bool

	rule       optimizer.Rule
	position   *Position
	groups     []*Hyperparameters
	extra      []byte
	mirror     *mirror
	resumed    bool
	joined     *Joined
	heartbeats heartbeats
}

// Create starts a session from a state and opens it. If the name is taken it fails with [ErrExists],
// unless it is given [Resume].
func (c *Client) Create(ctx context.Context, name string, state *State, options ...SessionOption) (*Session, error) {
	config, err := newSessionConfig(options)
	if err != nil {
		return nil, err
	}
	h := c.Handle(name)
	var response *pb.CreateSessionResponse
	err = h.withID(ctx, func(id *pb.RequestId) (err error) {
		type sender = func(*pb.CreateSessionRequest) error
		response, err = changeByStream(ctx, c, name, c.api.CreateSession, func(send sender) error {
			return state.write(uint32(config.chunkBytes), func(part *pb.State, first bool) error {
				if !first {
					return send(&pb.CreateSessionRequest{State: part})
				}
				return send(&pb.CreateSessionRequest{
					Session: name, State: part, Id: id,
					Settings: config.settings.message(), Resume: config.resume, Override: config.override,
				})
			})
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	s, err := open(ctx, h, config, response.GetResumed())
	if response.GetResumed() && errors.Is(err, ErrResumeMismatch) && !config.override { // Nothing has changed.
		return nil, err
	}
	return s, afterChange(err)
}

// Open continues an existing session from its current state. Unless it is given [AsWorker], it displaces nobody.
func (c *Client) Open(ctx context.Context, name string, options ...SessionOption) (*Session, error) {
	config, err := newSessionConfig(options)
	if err != nil {
		return nil, err
	}
	if config.settings != nil || config.override {
		return nil, invalid("WithSettings and Override are options of Create, not of Open")
	}
	return open(ctx, c.Handle(name), config, true)
}

func open(ctx context.Context, h *Handle, config sessionConfig, resumed bool) (*Session, error) {
	s := &Session{Handle: h, config: config, writer: rand.Text(), number: 1, resumed: resumed}
	s.stream = stepStream{
		api: h.client.api, format: config.format(config.sendAs), mayShare: strings.HasPrefix(h.client.address, "unix:"),
	}
	load := s.Refresh
	if config.worker != "" {
		load = s.Join
	}
	if err := load(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

// afterChange marks the failure of what followed a change, so that it does not read as "nothing changed".
func afterChange(err error) error {
	if e, ok := errors.AsType[*Error](err); ok {
		e.OutcomeUnknown = true
	}
	return err
}

// Close ends the session's stream and frees its spare memory. The run stays on the server, and a worker
// keeps its name but falls silent: see [Session.Leave]. A later step opens another stream.
func (s *Session) Close() {
	s.stopHeartbeats()
	s.stream.close()
	s.mirror.dropSpares()
}

// Parameters returns the parameters and buffers. The map and its slices are for reading, and valid until
// the next step: keep them with [Tensors.Clone], and change them with [WithParameters].
func (s *Session) Parameters() Tensors { return s.mirror.views[parametersSlot] }

// Probe returns the point at which to take the next gradient, on the terms of [Session.Parameters].
// It is x + βv under the nesterov rule, and the parameters under any other.
func (s *Session) Probe() Tensors { return s.mirror.views[probeSlot] }

// Velocity returns the velocity, on the terms of [Session.Parameters]. It is nil without [WithVelocity].
func (s *Session) Velocity() Tensors { return s.mirror.views[velocitySlot] }

// StepCount returns the number of steps that led to [Session.Parameters].
func (s *Session) StepCount() uint64 { return s.position.GetStep() }

// Timeline returns the id of the history that [Session.StepCount] counts in.
func (s *Session) Timeline() string { return s.position.GetTimeline() }

// Rule returns the session's rule.
func (s *Session) Rule() optimizer.Rule { return s.rule }

// Groups returns the hyperparameters of each group, for reading.
func (s *Session) Groups() []*Hyperparameters { return s.groups }

// Extra returns the harness state, or a worker's own, that was last committed.
func (s *Session) Extra() []byte { return s.extra }

// Resumed reports whether the session existed before it was opened.
func (s *Session) Resumed() bool { return s.resumed }

// Joined returns what a worker was told when it took its name. It is nil without [AsWorker].
func (s *Session) Joined() *Joined { return s.joined }

// Refresh downloads the run's current state. Take the next gradient afterwards.
func (s *Session) Refresh(ctx context.Context) error { return s.load(ctx, s.config.worker != "") }

func (s *Session) load(ctx context.Context, workerExtra bool) error {
	d, err := s.download(ctx, s.downloadRequest(workerExtra))
	if err != nil {
		return err
	}
	// A step that was sent from this very position may yet be applied, and must stay recognizable.
	if !s.inDoubt || !proto.Equal(s.position, d.position) {
		s.nextRequest()
	}
	s.adopt(d)
	return nil
}

func (s *Session) downloadRequest(workerExtra bool) *pb.DownloadStateRequest {
	slots := mirroredSlots[:velocitySlot]
	if s.config.velocity {
		slots = mirroredSlots[:]
	}
	// Rounded as steps' answers are, so that a resumed run takes its gradient at the same point.
	format := s.config.format(s.config.replyAs)
	return &pb.DownloadStateRequest{Session: s.name, Slots: slots, Format: format, OmitWorkerExtra: !workerExtra}
}

func (s *Session) adopt(d *download) {
	previous := s.mirror
	if s.position.GetTimeline() != d.position.GetTimeline() {
		previous = nil
	}
	s.rule, s.position, s.groups, s.extra = d.Rule, d.position, d.Groups, d.Extra
	if s.config.worker != "" {
		s.extra = d.WorkerExtra[s.config.worker]
	}
	s.mirror = newMirror(d, s.config.velocity)
	s.mirror.unwatched = s.config.worker != "" // Its slices are its to train in, since every round replaces them all.
	if tensor.BlockBits(s.config.replyAs) > 0 {
		s.mirror.quantize(previous)
	}
}

func (s *Session) nextRequest() { s.number, s.inDoubt = s.number+1, false }

func (s *Session) requestID() *pb.RequestId { return &pb.RequestId{Writer: s.writer, Number: s.number} }

// Rewind is [Handle.Rewind] followed by [Session.Refresh].
func (s *Session) Rewind(ctx context.Context, to Point) error {
	if _, err := s.Handle.Rewind(ctx, to); err != nil {
		return err
	}
	return afterChange(s.Refresh(ctx))
}

// Upload is [Handle.Upload] followed by [Session.Refresh].
func (s *Session) Upload(ctx context.Context, state *State) error {
	if _, err := s.Handle.Upload(ctx, state); err != nil {
		return err
	}
	return afterChange(s.Refresh(ctx))
}
