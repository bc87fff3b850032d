package client

import (
	"context"
	"math"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

type (
	// Aggregate says how a round combines its contributions, element by element.
	Aggregate = pb.Aggregate
	// Outcome is what became of a contribution.
	Outcome = pb.Outcome
	// Worker is what a session knows of one worker's name.
	Worker = pb.Worker
	// Roster lists a session's workers, with its open round and its settings.
	Roster = pb.ListWorkersResponse
)

// The aggregates. Only the mean uses weights.
const (
	Mean    = pb.Aggregate_AGGREGATE_MEAN
	Median  = pb.Aggregate_AGGREGATE_MEDIAN
	Trimmed = pb.Aggregate_AGGREGATE_TRIMMED
)

// The outcomes. A [Commit] has one of the first four.
const (
	Counted   = pb.Outcome_OUTCOME_COUNTED
	Late      = pb.Outcome_OUTCOME_LATE
	Outlier   = pb.Outcome_OUTCOME_OUTLIER
	Rewound   = pb.Outcome_OUTCOME_REWOUND
	Refused   = pb.Outcome_OUTCOME_REFUSED
	Withdrawn = pb.Outcome_OUTCOME_WITHDRAWN
)

// The quantized encodings, for [Rounds.Wire].
const (
	WireInt8 = pb.DType_D_TYPE_BLOCK_INT8
	WireInt4 = pb.DType_D_TYPE_BLOCK_INT4
)

// Forever is no limit, for [Rounds.WorkerTimeout] and [WaitFor].
const Forever = time.Duration(math.MaxInt64)

// Rounds says when and how the contributions of several workers become one step.
type Rounds struct {
	// A round closes as soon as this many have contributed. If 0, the session is elastic and needs a quorum: a round
	// waits for all workers that have joined and are not silent.
	Workers uint32
	// It also closes with this many, once the deadline has passed or the others have left. Workers if 0.
	Quorum uint32
	// Deadline counts from a round's first contribution. If 0, an elastic session has none, and any other closes a
	// round as soon as it has its quorum.
	Deadline time.Duration
	// A contribution computed up to this many steps ago still counts.
	MaxStaleness uint32
	// A worker that is silent for this long is not waited for. If 0, 30 seconds in an elastic session, and Forever in
	// any other.
	WorkerTimeout time.Duration

	// Aggregate is Mean if 0.
	Aggregate Aggregate
	// Trim is the share that Trimmed drops at each end, or 0.2 if nil.
	Trim *float64
	// Clip and MaxWeight bound each contribution's norm and weight, unless they are 0.
	Clip, MaxWeight float64
	// A contribution whose norm is over this many times the usual one is left out, unless this is 0.
	Outlier float64

	// Wire, if it is WireInt8 or WireInt4, quantizes float32 tensors in both directions. It is fixed at creation.
	Wire DType
	// With several Fragments, each round takes one part of the model: see [Session.Fragment]. It is fixed at creation.
	Fragments uint32
}

func roundsOf(r *pb.Rounds) *Rounds {
	if r == nil {
		return nil
	}
	rounds := &Rounds{
		Workers: r.GetWorkers(), Quorum: r.GetQuorum(), Deadline: r.GetDeadline().AsDuration(),
		MaxStaleness: r.GetMaxStaleness(), WorkerTimeout: r.GetWorkerTimeout().AsDuration(),
		Aggregate: r.GetAggregate(), Clip: r.GetClip(), MaxWeight: r.GetMaxWeight(), Outlier: r.GetOutlier(),
		Wire: r.GetWire(), Fragments: r.GetFragments(),
	}
	if r.Trim != nil {
		rounds.Trim = new(r.GetTrim())
	}
	// Where zero means something else here than in the protocol, the nearest value stands in.
	if r.GetWorkerTimeout() != nil && rounds.WorkerTimeout == 0 {
		rounds.WorkerTimeout = Forever
	}
	if r.GetDeadline() != nil && rounds.Deadline == 0 && rounds.Workers == 0 {
		rounds.Deadline = time.Nanosecond
	}
	return rounds
}

func (r *Rounds) message() *pb.Rounds {
	if r == nil {
		return nil
	}
	return &pb.Rounds{
		Workers: r.Workers, Quorum: unlessZero(r.Quorum), Deadline: durationUnlessZero(r.Deadline),
		MaxStaleness: r.MaxStaleness, WorkerTimeout: durationUnlessZero(r.WorkerTimeout),
		Aggregate: r.Aggregate, Trim: r.Trim,
		Clip: unlessZero(r.Clip), MaxWeight: unlessZero(r.MaxWeight), Outlier: unlessZero(r.Outlier),
		Wire: r.Wire, Fragments: r.Fragments,
	}
}

func unlessZero[T uint32 | float64](value T) *T {
	if value == 0 {
		return nil
	}
	return &value
}

func durationUnlessZero(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}

// SetRounds changes the rounds of a session with workers, also the open one. It replaces Workers, Quorum, Deadline
// and MaxStaleness, and the other settings that are not zero. If only names settings as the protocol does, such as
// "quorum" or "max_weight", it replaces exactly those.
func (h *Handle) SetRounds(ctx context.Context, rounds Rounds, only ...string) (*Info, error) {
	return h.update(ctx, &pb.UpdateSessionRequest{Session: h.name, Rounds: rounds.message(), RoundFields: only})
}

// DeclareRounds is [Handle.SetRounds], after which a worker that expects the settings of the session's creation can
// no longer join.
func (h *Handle) DeclareRounds(ctx context.Context, rounds Rounds, only ...string) (*Info, error) {
	request := &pb.UpdateSessionRequest{Session: h.name, Rounds: rounds.message(), RoundFields: only, Redeclare: true}
	return h.update(ctx, request)
}

// Workers describes every worker that has joined the session, and says whom the open round waits for.
func (h *Handle) Workers(ctx context.Context) (*Roster, error) {
	return read(ctx, h.client, h.client.api.ListWorkers, &pb.ListWorkersRequest{Session: h.name})
}

// Evict frees the name of a worker that will not come back, so that rounds stop waiting for it.
func (h *Handle) Evict(ctx context.Context, worker string) error {
	request := &pb.LeaveRequest{Session: h.name, Worker: worker, Force: true}
	_, err := changeWithID(ctx, h, h.client.api.Leave, request, &request.Id)
	return err
}
