package round

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
)

// ErrLate says that a contribution's round has closed without it.
var ErrLate = errors.New("the round has closed")

// Contribution is one worker's gradients and buffers for one round.
type Contribution struct {
	table  *Table
	header *pb.StepHeader
	weight float64
	// headerBytes counts against the memory budget, since the header stays in memory until the round closes.
	headerBytes int64
	// layout describes the tensors. It is not retained, so its values must not be read.
	layout *state.State
	intake *state.Intake
	// values holds the tensors one after another, each from its entry in starts.
	values  *scratch.Buffer
	starts  []int64
	request *ledger.Request

	*Answer
}

// Begin starts to receive a contribution, which must then be submitted or discarded. Like Submit, it may
// fail with ErrLate or committer.ErrRepeat.
func (t *Table) Begin(ctx context.Context, header *pb.StepHeader) (*Contribution, error) {
	c := &Contribution{table: t, header: header, weight: 1, headerBytes: int64(proto.Size(header)), Answer: newAnswer()}
	if header.Weight != nil {
		c.weight = header.GetWeight()
	}
	if err := c.validate(); err != nil {
		return nil, err
	}
	if _, err := c.standing(ctx); err != nil {
		return nil, err
	}
	if err := t.consult(ctx, func(_ *ledger.Ledger, state *state.State) { c.layout = state }); err != nil {
		return nil, err
	}
	if len(header.GetGroups()) > len(c.layout.Groups) {
		return nil, fault.Invalid("worker %q: a contribution cannot add groups; amend the session", header.GetWorker())
	}
	if _, err := c.groups(c.layout); err != nil {
		return nil, err
	}
	var size int64
	for _, tensor := range c.layout.Tensors {
		c.starts = append(c.starts, size)
		size += (tensor.Bytes() + 7) &^ 7
	}
	var err error
	c.intake = state.NewIntake(c.layout)
	if c.values, err = t.scratch.Reserve(size); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Contribution) validate() error {
	worker := c.header.GetWorker()
	if err := fault.CheckName("worker", worker); err != nil {
		return err
	}
	if math.IsNaN(c.weight) || c.weight <= 0 || math.IsInf(c.weight, 0) {
		return fault.Invalid("worker %q: the weight is %v, but must be finite and above 0", worker, c.weight)
	}
	if c.header.GetAmend() || c.header.GetRestart() || len(c.header.GetAddTensors())+len(c.header.GetRemoveTensors()) > 0 {
		return fault.Invalid("worker %q: a contribution cannot amend, restart, or add or remove tensors; amend the session without a worker's name", worker)
	}
	return state.CheckExtra(c.header.GetExtra())
}

// standing refuses a contribution that cannot count now.
func (c *Contribution) standing(ctx context.Context) (terms, error) {
	t, header := c.table, c.header
	now, err := t.terms(ctx, header.GetWorker())
	if err != nil {
		return now, err
	}
	// Asked second, so that a round that has just closed with an earlier try is not taken for one without it.
	if repeat, err := t.run.Applied(ctx, header.GetId()); err != nil {
		return now, err
	} else if repeat {
		return now, committer.ErrRepeat
	}
	if !mayUse(now.member, header.GetId().GetWriter()) {
		return now, displaced(header.GetWorker())
	}
	current := now.position.GetStep()
	claimed := &pb.Position{Step: max(header.GetStep(), current), Timeline: header.GetTimeline()}
	if err := ledger.CheckPosition(t.name, claimed, now.position, now.timelineCause); err != nil {
		return now, err
	}
	if current-header.GetStep() > uint64(now.rounds.GetMaxStaleness()) || header.GetStep() < now.member.GetCountedStep() {
		return now, ErrLate
	}
	return now, nil
}

// groups returns the hyperparameters that the contribution asks for, as a state that has nothing else.
func (c *Contribution) groups(current *state.State) (*state.State, error) {
	groups, err := current.ChangedGroups(c.header.GetHyperparameters(), c.header.GetGroups())
	return &state.State{Rule: current.Rule, Groups: groups}, c.blame(err)
}

// blame names the worker in a refusal.
func (c *Contribution) blame(err error) error {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		named := fault.New(refusal.Reason, "worker %q: %s", c.header.GetWorker(), refusal.Message)
		named.Metadata = refusal.Metadata
		return named.With("worker", c.header.GetWorker())
	}
	return err
}

func slotOf(t *state.Spec) pb.Slot {
	if t.Buffer {
		return state.Parameters
	}
	return state.Gradient
}

// Add takes the next chunk.
func (c *Contribution) Add(chunk *pb.Chunk) error {
	return c.blame(c.intake.Decode(chunk, func(p state.Piece) error {
		t := c.layout.Tensors[p.Tensor].Spec
		if _, err := c.intake.Accept(p); err != nil {
			return err
		}
		if p.Slot != slotOf(t) {
			return fault.Invalid("tensor %q: a contribution holds only its gradient", t.Name)
		}
		if err := t.CheckValues(p); err != nil {
			return err
		}
		_, err := c.values.WriteAt(p.Data, c.starts[p.Tensor]+p.Offset*t.ElementSize())
		return err
	}))
}

// Discard frees a contribution that was not submitted.
func (c *Contribution) Discard() {
	_ = c.values.Close() // Nobody will read it again.
}

// Submit puts a whole contribution in the round, or discards it. After it succeeds, its Answer must be
// abandoned.
func (c *Contribution) Submit(ctx context.Context, request *ledger.Request) error {
	c.request = request
	t := c.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.advance()
	now, err := c.admit(ctx)
	if err != nil {
		c.Discard()
		return err
	}
	if len(t.in) == 0 {
		t.from, t.opened = now.position, time.Now()
	}
	t.drop(c.header.GetWorker(), nil, fault.Interrupted("the same worker sent a newer contribution"))
	t.in[c.header.GetWorker()] = c
	t.advance()
	return nil
}

// admit needs the table's lock.
func (c *Contribution) admit(ctx context.Context) (terms, error) {
	t, worker, id := c.table, c.header.GetWorker(), c.header.GetId()
	now, err := c.standing(ctx)
	if err != nil {
		return now, err
	}
	var current *state.State
	if err := t.consult(ctx, func(_ *ledger.Ledger, state *state.State) { current = state }); err != nil {
		return now, err
	}
	if err := c.checkWhole(current); err != nil {
		return now, c.blame(err)
	}
	if err := c.checkAgainstOthers(current); err != nil {
		return now, err
	}
	held := c.headerBytes
	for name, other := range t.in {
		if name != worker {
			held += other.headerBytes
		}
	}
	if err := t.run.Pool().Reserve(state.OpenRound, held); err != nil {
		return now, c.blame(err)
	}
	if !isPresent(now.member) || now.member.GetWriter() != id.GetWriter() {
		err = t.seat(ctx, &ledger.Request{}, worker, id.GetWriter())
	}
	return now, err
}

func (c *Contribution) checkWhole(current *state.State) error {
	if err := c.intake.Complete(); err != nil {
		return err
	}
	for index, t := range current.Tensors {
		if index >= len(c.layout.Tensors) || c.layout.Tensors[index].Name != t.Name || !c.layout.Tensors[index].Fits(t.Spec) {
			return fault.Invalid("tensor %q was changed or added while the contribution was on its way; read the state again", t.Name)
		}
		if t.Count > 0 && !c.intake.Begun(index, slotOf(t.Spec)) {
			return fault.Invalid("the contribution lacks tensor %q; send every gradient and every buffer", t.Name)
		}
	}
	return nil
}

func (c *Contribution) checkAgainstOthers(current *state.State) error {
	worker, id := c.header.GetWorker(), c.header.GetId()
	mine, err := c.groups(current)
	if err != nil {
		return err
	}
	compared := false
	for name, other := range c.table.in {
		if earlier := other.header.GetId(); id.GetWriter() != "" && id.GetWriter() == earlier.GetWriter() {
			if name != worker {
				return fault.Invalid("worker %q: its writer id is also that of worker %q; give each worker its own", worker, name)
			}
			if id.GetNumber() < earlier.GetNumber() || id.GetNumber() == earlier.GetNumber() && c.request.GetFingerprint() != other.request.GetFingerprint() {
				return fault.New(pb.Reason_REASON_REQUEST_REUSED, "worker %q: request %d is already in the round, with other content or a higher number; give a new request a new number",
					worker, id.GetNumber())
			}
		}
		if name == worker || compared {
			continue
		}
		compared = true // The others agree among themselves.
		if theirs, err := other.groups(current); err == nil && !slices.Equal(mine.Groups, theirs.Groups) {
			var words []string
			for i, group := range mine.DescribeGroups() {
				_, differences := state.Difference(theirs.DescribeGroups()[i], group)
				words = append(words, differences...)
			}
			return fault.Invalid("worker %q: its hyperparameters are not those of the round's other contributions, in which %s", worker, strings.Join(words, ", "))
		}
	}
	return nil
}
