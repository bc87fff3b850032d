package crashtest

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/round"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
)

// The federation has three workers, of which "x" sends an outlier in every other round, and two quantized fragments.
// Each round begins as a draft, and some have "x" break off and send again.
const (
	federationRounds = 6
	fragmentSize     = 1100
)

var (
	federationWorkers = []string{"a", "b", "x"}
	federationTensors = []string{"u", "v"}
)

func federation() []func(process) error {
	actions := []func(process) error{process.federate}
	for step := range uint64(federationRounds) {
		actions = append(actions, func(p process) error { return p.round(step) })
	}
	return actions
}

func (p process) federate() error {
	rounds := &pb.Rounds{Workers: 3, Outlier: new(100.0), Wire: tensor.BlockInt4, Fragments: 2}
	return p.seed("fed", request(1), &pb.Settings{Rounds: rounds}, func(pool *state.Pool) (*state.State, error) {
		description := &pb.State{Rule: "heavy-ball", Groups: []*pb.Hyperparameters{{Lr: new(lr), Momentum: new(momentum)}}}
		for _, name := range federationTensors {
			description.Tensors = append(description.Tensors, &pb.Tensor{Name: name, Dtype: tensor.Float32, Shape: []uint64{fragmentSize}})
		}
		attempt, err := pool.Load(description, false)
		if err != nil {
			return nil, err
		}
		for i := range federationTensors {
			err = errors.Join(err, attempt.Apply(state.Piece{Tensor: i, Slot: state.Parameters, Data: make([]byte, 4*fragmentSize)}))
		}
		_, finishErr := attempt.Finish()
		return attempt.Commit(), errors.Join(err, finishErr)
	})
}

// sender is a worker's side of one contribution. It ignores the values that it is sent.
type sender struct {
	header    *pb.StepHeader
	gradient  []float64
	breaksOff bool
}

func newSender(worker int, step uint64) *sender {
	name := federationWorkers[worker]
	s := &sender{gradient: numbers(5*(3*step+uint64(worker))+1, fragmentSize)}
	if name == "x" && step%2 == 1 {
		s.gradient[0] = 1e9
	}
	// The stated norm is wrong for the outlier, so its round is computed twice.
	s.header = &pb.StepHeader{Worker: name, Step: step, Id: &pb.RequestId{Writer: name, Number: step + 1}, Norm: new(23.0)}
	return s
}

func (s *sender) Read(take func(*pb.Chunk) error) error {
	err := take(&pb.Chunk{Tensor: federationTensors[s.header.GetStep()%2], Values: s.gradient})
	if s.breaksOff {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (s *sender) Request() *ledger.Request { return &ledger.Request{Id: s.header.GetId()} }

func (*sender) Waiting(*pb.Round) error                         { return nil }
func (*sender) Begin(*state.State)                              {}
func (*sender) Discard() error                                  { return nil }
func (*sender) Values(int, int64, int64) error                  { return nil }
func (*sender) Difference(int, int64, int64, io.ReaderAt) error { return nil }
func (*sender) Flush() error                                    { return nil }

func (p process) round(step uint64) error {
	entry, err := p.Acquire(ctx, "fed")
	if err != nil {
		return err
	}
	defer entry.Release()
	defer entry.Run.Wait()
	senders := []*sender{newSender(0, step), newSender(1, step), newSender(2, step)}
	if step%3 == 2 {
		senders = append(senders, newSender(2, step))
		senders[2].breaksOff = true
	}
	return contribute(entry, senders)
}

// contribute opens all contributions before it receives any, and then checks their answers.
func contribute(entry *registry.Entry, senders []*sender) error {
	var failure error
	opened := map[*sender]*round.Contribution{}
	for _, s := range senders {
		c, err := entry.Rounds.Open(ctx, s.header, true)
		if err != nil {
			failure = err
			break
		}
		defer c.Close()
		if s.breaksOff {
			c.Receive(ctx, s)
		} else {
			opened[s] = c
		}
	}
	for s, c := range opened {
		s.breaksOff = failure != nil
		c.Receive(ctx, s)
	}
	for s, c := range opened {
		commit, err := c.Answer(ctx, s, nil)
		if errors.Is(err, committer.ErrRepeat) {
			err = confirmRepeat(entry, s)
		} else if err == nil && commit.GetLate() != (s.gradient[0] == 1e9) {
			err = fmt.Errorf("%w: worker %s was told %v", errWrongAnswer, s.header.GetWorker(), commit)
		}
		failure = errors.Join(failure, err)
	}
	return failure
}

var errWrongAnswer = errors.New("a wrong answer")

func confirmRepeat(entry *registry.Entry, s *sender) error {
	result, err := entry.Run.Repeat(ctx, s.Request())
	if err == nil {
		result.State.Release()
	}
	return err
}

// federationOutcome is the digest of the state, held weights included, and who counted how often.
func (p process) federationOutcome(t *testing.T) string {
	entry, err := p.Acquire(ctx, "fed")
	require.NoError(t, err)
	defer entry.Release()
	current, err := entry.Run.Read(ctx, nil)
	require.NoError(t, err)
	defer current.State.Release()
	require.True(t, current.State.Tensors[1].Holds(state.Held))
	outcome, err := current.State.Digest()
	require.NoError(t, err)
	roster, err := entry.Rounds.Workers(ctx)
	require.NoError(t, err)
	for _, worker := range roster.GetWorkers() {
		outcome += fmt.Sprintf(" %s:%d+%d", worker.GetName(), worker.GetCounted(), worker.GetLeftOut())
	}
	report, err := entry.Run.Verify(ctx)
	require.NoError(t, err)
	require.Empty(t, report.GetProblems())
	return outcome
}

// runFederation repeats each round until it is acknowledged, and cuts the power once more at the end.
func runFederation(t *testing.T, disk *simdisk.Disk, powerLoss bool) string {
	var p process
	restart := func(powerLoss bool) {
		disk.Halt()
		if p.Registry != nil {
			_ = p.Close() // Nothing of this reaches the disk.
		}
		disk.Restart(powerLoss)
		p = process{}
	}
	for _, action := range federation() {
		err := errors.New("not tried")
		for tries := 0; err != nil; tries++ {
			require.Less(t, tries, 5, err)
			require.NotErrorIs(t, err, errWrongAnswer)
			if disk.Halted() {
				restart(powerLoss)
			}
			if p.Registry == nil {
				p, err = boot(disk)
			}
			if p.Registry != nil {
				err = action(p)
			}
		}
	}
	disk.Plan(0, 0)
	restart(true)
	p, err := boot(disk)
	require.NoError(t, err)
	defer restart(true)
	return p.federationOutcome(t)
}

func TestRoundsEndWithTheSameBitsWhereverTheDiskFails(t *testing.T) {
	clean := simdisk.New(0)
	want := runFederation(t, clean, false)
	require.Contains(t, want, " a:6+0 b:6+0 x:3+3")
	for operation := 1; operation <= clean.Changes(); operation++ {
		for i, kind := range []trial{
			{Fault: simdisk.Halt, PowerLoss: true}, {Fault: simdisk.Halt}, {Fault: simdisk.IOError}, {Fault: simdisk.NoSpace},
		} {
			if !long && (operation+i)%2 == 0 {
				continue
			}
			disk := simdisk.New(uint64(operation))
			disk.Plan(operation, kind.Fault)
			require.Equal(t, want, runFederation(t, disk, kind.PowerLoss), "operation %d, %+v", operation, kind)
		}
	}
}
