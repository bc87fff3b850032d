package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/internal/stepio"
)

// creation is one of the ways to a new session: from a State, a fork, a file or a backup.
type creation struct {
	name string
	id   *pb.RequestId
	// seed builds the state in a pool. It need not set the request.
	seed func(*state.Pool) (committer.Seed, error)
	// request identifies the call, reading whatever has not been read.
	request func() (*ledger.Request, error)
	// resume, if set, takes a session that someone else created.
	resume func(*registry.Entry) error
	// store, if set, stores the session in place of seed.
	store func() (*registry.Entry, error)
}

// create returns the session, and whether its state may be other than the one that was sent.
func (s *Service) create(ctx context.Context, c creation) (described *pb.Session, resumed bool, err error) {
	if err := ledger.CheckID(c.id); err != nil {
		return nil, false, err
	}
	_, release, err := s.sessions.Hold(ctx, c.name) // Or it could go to another node while its state arrives.
	if err != nil {
		return nil, false, err
	}
	defer release()
	entry, err := s.sessions.Acquire(ctx, c.name)
	if fault.Has(err, pb.Reason_REASON_SESSION_NOT_FOUND) {
		entry, err = s.createNew(ctx, c)
		if err == nil {
			defer entry.Release()
			described, err = describe(ctx, entry)
			return described, false, err
		}
		if fault.Has(err, pb.Reason_REASON_SESSION_EXISTS) { // Someone was quicker, perhaps an earlier try.
			entry, err = s.sessions.Acquire(ctx, c.name)
		}
	}
	if err != nil {
		return nil, false, err
	}
	defer entry.Release()
	repeat, err := entry.Run.Applied(ctx, c.id)
	switch {
	case repeat:
		return repeatCreation(ctx, entry, c)
	case c.resume == nil && (err == nil || fault.Has(err, pb.Reason_REASON_DAMAGED)):
		err = registry.Exists(c.name)
	case err == nil:
		err = c.resume(entry)
	}
	described, err = describeChanged(ctx, entry, err)
	return described, true, err
}

func (s *Service) createNew(ctx context.Context, c creation) (entry *registry.Entry, err error) {
	if key := access.KeyOf(ctx); key != nil && key.Role == access.Contributor {
		return nil, fault.New(pb.Reason_REASON_FORBIDDEN,
			"there is no session %q, and token %q has the role contributor, "+
				"which may not create one; start it first with a token of the role worker", c.name, key.Name)
	}
	if c.store != nil {
		return c.store()
	}
	memory := s.sessions.NewMemoryFor(c.name)
	defer func() {
		if entry == nil {
			memory.Close()
		}
	}()
	seed, err := c.seed(memory.Pool)
	if err != nil {
		return nil, err
	}
	defer seed.State.Release()
	seed.Request, err = c.request()
	if err != nil {
		return nil, err
	}
	return s.sessions.Create(ctx, c.name, seed, memory)
}

func repeatCreation(ctx context.Context, entry *registry.Entry, c creation) (*pb.Session, bool, error) {
	request, err := c.request()
	if err != nil {
		return nil, false, err
	}
	result, err := entry.Run.Repeat(ctx, request)
	if err != nil {
		return nil, false, err
	}
	result.State.Release()
	described, err := describe(ctx, entry)
	return described, !proto.Equal(described.GetUpdateTime(), described.GetCreateTime()), err
}

func (s *Service) CreateSession(stream pb.OptimizerService_CreateSessionServer) error {
	ctx := stream.Context()
	in, err := receiveState(stream, &pb.CreateSessionRequest{})
	if err != nil {
		return err
	}
	first := in.first
	c := creation{name: first.GetSession(), id: first.GetId(), request: in.request}
	c.seed = func(pool *state.Pool) (committer.Seed, error) {
		if _, err := ledger.CheckSettings(first.GetSettings(), optimizer.Rule(first.GetState().GetRule())); err != nil {
			return committer.Seed{}, err
		}
		state, err := in.load(pool)
		return committer.Seed{State: state, Settings: first.GetSettings(), Cause: "creation"}, err
	}
	if first.GetResume() {
		c.resume = func(entry *registry.Entry) error { return resume(ctx, entry.Run, in) }
	} else if first.GetOverride() {
		return fault.Invalid("override goes with resume")
	}
	described, resumed, err := s.create(ctx, c)
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.CreateSessionResponse{Session: described, Resumed: resumed})
}

func resume(ctx context.Context, run *committer.Session, in *stateStream[*pb.CreateSessionRequest]) error {
	unallocated := &state.Pool{Admit: func(int64) error { return nil }}
	wanted, err := unallocated.Load(in.first.GetState(), false)
	if err != nil {
		return err
	}
	defer wanted.Abort()
	err = run.CheckResume(ctx, wanted.Next())
	if !fault.Has(err, pb.Reason_REASON_RESUME_MISMATCH) || !in.first.GetOverride() {
		return err
	}
	if in.ended {
		return fault.Interrupted("another client created the session meanwhile")
	}
	return run.Receive(ctx, in.load, func(state *state.State) error {
		return run.Override(ctx, in.print.Request(in.first.GetId()), state)
	})
}

func (s *Service) Fork(ctx context.Context, request *pb.ForkRequest) (*pb.ForkResponse, error) {
	described, _, err := s.create(ctx, creation{
		name: request.GetNewSession(), id: request.GetId(),
		request: func() (*ledger.Request, error) { return stepio.RequestOf(request), nil },
		seed: func(pool *state.Pool) (seed committer.Seed, err error) {
			at := committer.OrWhole(request.GetAt())
			err = s.reading(ctx, request, at, func(kept found) (err error) {
				seed.Settings = proto.CloneOf(cmp.Or(request.GetSettings(), kept.now.GetSettings()))
				seed.Settings.Rounds = settings.Inherit(seed.Settings.GetRounds(), kept.now.GetSettings().GetRounds())
				seed.Parent = &pb.Parent{Session: request.GetSession(), Step: kept.State.Step, Id: kept.now.GetId()}
				seed.Cause = fmt.Sprintf("fork of %s at step %d", request.GetSession(), kept.State.Step)
				seed.NoisedSteps, seed.Past = kept.now.GetNoisedSteps(), kept.session.PastOf(kept.Kept)
				seed.State, err = kept.State.Derive(pool, request.GetChanges())
				if err == nil {
					seed.Origin = state.OriginAfter(kept.Ledger.GetOrigin(), kept.State, seed.State)
				}
				return err
			})
			return seed, err
		},
	})
	if err == nil {
		s.sessions.Offer(request.GetNewSession()) // Or a sweep's forks would all stay on their parent's node.
	}
	return &pb.ForkResponse{Session: described}, err
}

func (s *Service) Import(stream pb.OptimizerService_ImportServer) error {
	first, err := stream.Recv()
	if errors.Is(err, io.EOF) {
		return errNoRequest
	} else if err != nil {
		return err
	}
	var content stepio.Fingerprint
	file := io.TeeReader(&importReader{stream: stream, data: first.GetData()}, &content)
	first.Data = nil
	content.AddMessage(first)
	described, _, err := s.create(stream.Context(), creation{
		name: first.GetSession(), id: first.GetId(),
		request: func() (*ledger.Request, error) {
			_, err := io.Copy(io.Discard, file)
			return content.Request(first.GetId()), err
		},
		seed: func(pool *state.Pool) (committer.Seed, error) {
			read, err := statefile.Import(file, pool, first.GetChanges(), first.GetBuffers())
			seed := committer.Seed{State: read.State, Origin: read.Origin, Settings: &pb.Settings{}, Cause: "import"}
			proto.Merge(seed.Settings, first.GetSettings())
			seed.Settings.Rounds = cmp.Or(seed.Settings.GetRounds(), read.Rounds)
			if origin := read.Origin; origin != nil {
				seed.NoisedSteps, origin.NoisedSteps = origin.GetNoisedSteps(), 0
			}
			return seed, err
		},
	})
	if err != nil {
		return err
	}
	return stream.SendAndClose(&pb.ImportResponse{Session: described})
}

type importReader struct {
	stream  pb.OptimizerService_ImportServer
	message wire.Borrowed[*pb.ImportRequest]
	data    []byte
	err     error
}

func (r *importReader) Read(p []byte) (int, error) {
	for len(r.data) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.message.Release()
		r.message.Message = &pb.ImportRequest{}
		r.err = r.stream.RecvMsg(&r.message)
		if r.err == nil {
			r.data = r.message.Message.GetData()
		}
	}
	n := copy(p, r.data)
	r.data = r.data[n:]
	return n, nil
}
