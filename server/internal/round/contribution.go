package round

import (
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// Contribution is one worker's gradients and buffers for one round. One goroutine may Receive it while another
// follows its answer.
type Contribution struct {
	table  *Table
	entry  *machine.Entry
	values *values
	// hopeless says that it cannot count, so its values are only measured.
	hopeless    bool
	headerBytes int64
	// holders counts who needs the values: the table until the verdict, and an attempt.
	holders atomic.Int32
	// request is set before the machine is told that the contribution is complete.
	request *ledger.Request
	news    chan struct{}

	// The table's lock guards these. result is held, and is that of the last attempt that had the contribution.
	verdict          *machine.Verdict
	result           *Result
	commit           *pb.Commit
	received, closed bool
}

// Open begins a contribution. The caller must Receive it, and then Close it. early says that its worker can take an
// answer while it still sends.
func (t *Table) Open(ctx context.Context, header *pb.StepHeader, early bool) (*Contribution, error) {
	worker, writer := header.GetWorker(), header.GetId().GetWriter()
	if err := checkHeader(header); err != nil {
		return nil, err
	}
	if err := t.recall(ctx); err != nil {
		return nil, err
	}
	view, err := t.view(ctx)
	if err != nil {
		return nil, err
	}
	if header.GetTimeline() == "" { // The timeline can change while it waits, and it must not count on the next.
		header = proto.CloneOf(header)
		header.Timeline = view.Position().GetTimeline()
	}
	session := t.describe(view)
	standing := session.Standing(header)
	if standing.Err != nil && !fault.Has(standing.Err, pb.Reason_REASON_TIMELINE_CHANGED) {
		return nil, standing.Err
	}
	if standing.Good() {
		if err := checkAgainst(view.State, session.Rounds, header); err != nil {
			return nil, blame(worker, err)
		}
	}
	if !standing.Repeat && standing.Err == nil && !session.Holds(worker, writer) {
		if err := t.seatQuietly(ctx, worker, writer); err != nil {
			return nil, err
		}
	}
	c := &Contribution{
		table: t, hopeless: !standing.Good(), headerBytes: int64(proto.Size(header)), news: make(chan struct{}, 1),
		entry:  &machine.Entry{Header: header, Early: early},
		values: newValues(view.State, newLayout(view.State, session.Rounds, header.GetStep())),
	}
	if err := c.reserve(); err != nil {
		return nil, blame(worker, err)
	}
	t.act(func(now time.Time) {
		t.open[c.entry] = c
		t.machine.Begin(now, c.entry)
	})
	return c, nil
}

func checkHeader(header *pb.StepHeader) error {
	worker, weight, norm := header.GetWorker(), header.GetWeight(), header.GetNorm()
	if err := fault.CheckName("worker", worker); err != nil {
		return err
	}
	switch {
	case header.Weight != nil && (math.IsNaN(weight) || weight <= 0 || math.IsInf(weight, 0)):
		return fault.Invalid("worker %q: the weight is %v, but must be finite and above 0", worker, weight)
	case norm < 0:
		return fault.Invalid("worker %q: the norm is %v, but must not be negative", worker, norm)
	case header.GetAmend() || header.GetRestart() || len(header.GetAddTensors())+len(header.GetRemoveTensors()) > 0:
		return fault.Invalid("worker %q: a contribution cannot amend, restart, or add or remove tensors; "+
			"amend the session without a worker's name", worker)
	}
	if err := settings.CheckDuration("wait_for", header.GetWaitFor()); err != nil {
		return blame(worker, err)
	}
	return state.CheckExtra(header.GetExtra())
}

func checkAgainst(current *state.State, rounds *pb.Rounds, header *pb.StepHeader) error {
	if len(header.GetGroups()) > len(current.Groups) {
		return fault.Invalid("a contribution cannot add groups; amend the session")
	}
	if asked := header.GetReplyFormat().GetEncoding(); tensor.BlockBits(asked) > 0 && asked != rounds.GetWire() {
		return fault.Invalid("it asks for answers in %s, but the session was not created with that wire",
			tensor.TypeName(asked))
	}
	_, err := current.ChangedGroups(header.GetHyperparameters(), header.GetGroups())
	return err
}

// askedGroups returns the hyperparameters that a round would have under a header.
func askedGroups(current *state.State, header *pb.StepHeader) ([]*pb.Hyperparameters, error) {
	groups, err := current.ChangedGroups(header.GetHyperparameters(), header.GetGroups())
	return (&state.State{Rule: current.Rule, Groups: groups}).DescribeGroups(), err
}

// blame names the worker in a refusal.
func blame(worker string, err error) error {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		named := fault.New(refusal.Reason, "worker %q: %s", worker, refusal.Message)
		named.Metadata = refusal.Metadata
		return named.With("worker", worker)
	}
	return err
}

func (c *Contribution) reserve() (err error) {
	t := c.table
	c.holders.Store(1)
	err = t.session.Pool().Reserve(state.OpenRound, t.headerBytes.Add(c.headerBytes))
	if err == nil && !c.hopeless {
		c.values.buffer, err = t.scratch.Reserve(c.values.bytes)
	}
	if err != nil {
		c.release()
	}
	return err
}

func (c *Contribution) release() {
	if c.holders.Add(-1) > 0 {
		return
	}
	c.table.headerBytes.Add(-c.headerBytes)
	if c.values.buffer != nil {
		_ = c.values.buffer.Close() // Nobody will read it again.
	}
}

func (c *Contribution) poke() {
	select {
	case c.news <- struct{}{}:
	default:
	}
}

// Source is where a contribution's values come from.
type Source interface {
	// Read hands every chunk to take, and stops at the first error.
	Read(take func(*pb.Chunk) error) error
	// Request identifies what has been read.
	Request() *ledger.Request
}

// Receive reads the contribution's values, and puts it in the round. Any error is in its answer. It stays in the
// round if its worker goes away after that.
func (c *Contribution) Receive(ctx context.Context, source Source) {
	t, worker := c.table, c.entry.Header.GetWorker()
	var refusal error
	err := source.Read(func(chunk *pb.Chunk) error {
		t.hear(worker)
		if err := c.values.add(chunk); err != nil && !c.hopeless {
			refusal = err
		}
		return refusal
	})
	if err == nil && !c.hopeless {
		refusal = c.checkWhole(ctx)
	}
	_, isWorkersFault := errors.AsType[*fault.Error](refusal)
	if err == nil {
		c.request = source.Request()
	}
	t.act(func(now time.Time) {
		c.received = true
		c.poke()
		switch {
		case isWorkersFault:
			t.machine.Refuse(now, c.entry, blame(worker, refusal))
		case err != nil:
			t.machine.BreakOff(now, c.entry, err)
		default:
			t.machine.Complete(now, c.entry, c.values.norm(), c.request.GetFingerprint())
		}
	})
}

// checkWhole leaves it to the machine to answer for a session that has failed or is on another timeline.
func (c *Contribution) checkWhole(ctx context.Context) error {
	view, err := c.table.view(ctx)
	if err == nil && c.table.describe(view).Standing(c.entry.Header).Good() {
		if err := c.values.check(view.State); err != nil {
			return err
		}
	}
	return c.values.checkComplete()
}

// Close says that nobody waits for the answer any more.
func (c *Contribution) Close() {
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	c.closed = true
	c.show(nil)
}

// show gives the worker another result to follow, or none. It needs the table's lock.
func (c *Contribution) show(result *Result) {
	if c.closed {
		result = nil
	}
	c.result.release()
	c.result = result.retain()
	c.poke()
}
