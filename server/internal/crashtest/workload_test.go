package crashtest

import (
	"errors"
	"fmt"
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// action is one request. Doing it again with the same number must be harmless.
type action struct {
	name   string
	do     func(p process, before model, request *ledger.Request) error
	effect func(before model, number uint64) model
}

func request(number uint64) *ledger.Request {
	return &ledger.Request{Id: &pb.RequestId{Writer: "w", Number: number}, Fingerprint: number}
}

// workload covers create, step, snapshot, prune, checkpoint, rewind, fork and delete, under both durabilities.
func workload(size int) []action {
	steps := func(name string, count int) []action { return slices.Repeat([]action{step(name)}, count) }
	return slices.Concat(
		[]action{create("a", size, pb.Durability_DURABILITY_STEP)}, steps("a", 2),
		[]action{checkpoint("a", "early"), refusedStep("a")}, steps("a", 7),
		[]action{fork("a", "early", "B"), step("B"), checkpoint("a", "late"), step("a"), rewind("a", 1)}, steps("a", 2),
		[]action{restore("a", "early"), deleteCheckpoint("a", "early")}, steps("a", 4),
		[]action{create("c", size, pb.Durability_DURABILITY_CHECKPOINT)}, steps("c", 2),
		[]action{checkpoint("c", "one"), step("c"), restore("c", "one"), step("c"), checkpoint("c", "two")},
		[]action{remove("a"), step("B"), create("a", size, pb.Durability_DURABILITY_STEP), step("a"), step("c")},
	)
}

func edit(name string, change func(r run, number uint64) run) func(model, uint64) model {
	return func(m model, number uint64) model { return m.with(name, new(change(m[name], number))) }
}

// seed creates a session, or finds that the same request has.
func (p process) seed(name string, request *ledger.Request, settings *pb.Settings, build func(*state.Pool) (*state.State, error)) error {
	return p.seedWith(name, &committer.Seed{Request: request, Settings: settings, Cause: "creation"}, build)
}

// seedWith is seed for a build that adds to the seed.
func (p process) seedWith(name string, seed *committer.Seed, build func(*state.Pool) (*state.State, error)) error {
	err := p.with(name, func(r *committer.Session) error {
		applied, err := r.Applied(ctx, seed.Request.GetId())
		if err == nil && !applied {
			return fmt.Errorf("%s exists, without its receipt", name)
		}
		return err
	})
	if !fault.Has(err, pb.Reason_REASON_SESSION_NOT_FOUND) {
		return err
	}
	memory := p.NewMemoryFor(name)
	defer func() {
		if err != nil {
			memory.Close()
		}
	}()
	seed.State, err = build(memory.Pool)
	if err != nil {
		return err
	}
	defer seed.State.Release()
	seed.Settings.Retention = &pb.Retention{Bytes: new(uint64(0))}
	entry, err := p.Create(ctx, name, *seed, memory)
	if err == nil {
		entry.Release()
	}
	return err
}

func create(name string, size int, durability pb.Durability) action {
	return action{"create " + name, func(p process, _ model, request *ledger.Request) error {
		return p.seed(name, request, &pb.Settings{Durability: durability}, func(pool *state.Pool) (*state.State, error) {
			attempt, err := pool.Load(&pb.State{
				Rule: "heavy-ball", Groups: []*pb.Hyperparameters{{Lr: new(lr), Momentum: new(momentum)}},
				Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{uint64(size)}}},
			}, false)
			if err != nil {
				return nil, err
			}
			err = attempt.Apply(state.Piece{Slot: state.Parameters, Data: tensor.Bytes(numbers(request.GetId().GetNumber(), size))})
			_, finishErr := attempt.Finish()
			return attempt.Commit(), errors.Join(err, finishErr)
		})
	}, edit(name, func(_ run, number uint64) run {
		r := run{past: []point{{X: numbers(number, size), V: make([]float64, size)}}}
		if durability == pb.Durability_DURABILITY_CHECKPOINT {
			r.saved = 1
		}
		return r
	})}
}

func (p process) step(name string, from uint64, request *ledger.Request, gradient []float64) error {
	return p.with(name, func(r *committer.Session) error { return stepRun(r, from, request, gradient) })
}

func stepRun(r *committer.Session, from uint64, request *ledger.Request, gradient []float64) error {
	return stepWith(r, committer.Claim{From: &pb.Position{Step: from}}, &pb.StepSummary{}, request, gradient)
}

func stepWith(
	r *committer.Session, claim committer.Claim, summary *pb.StepSummary, request *ledger.Request, gradient []float64,
) error {
	var result *committer.Result
	claim.ID, claim.Edit = request.GetId(), &state.Edit{}
	s, err := r.Begin(ctx, claim)
	if errors.Is(err, committer.ErrRepeat) {
		result, err = r.Repeat(ctx, request)
	} else if err == nil {
		defer s.Abort()
		half := len(gradient) / 2
		for i, part := range [][]float64{gradient[:half], gradient[half:]} {
			if err := s.Apply(state.Piece{Slot: state.Gradient, Offset: int64(i * half), Data: tensor.Bytes(part)}); err != nil {
				return err
			}
		}
		result, err = s.Commit(&ledger.Note{Requests: []*ledger.Request{request}, Summary: summary})
	}
	if err == nil {
		result.State.Release()
	}
	return err
}

func step(name string) action {
	return action{"step " + name, func(p process, before model, request *ledger.Request) error {
		now := before[name].now()
		return p.step(name, now.Step, request, numbers(request.GetId().GetNumber(), len(now.X)))
	}, edit(name, func(r run, number uint64) run {
		r.past = append(slices.Clip(r.past), r.now().next(numbers(number, len(r.now().X))))
		return r
	})}
}

// refusedStep may leave its bytes in the log, where the next step's go.
func refusedStep(name string) action {
	return action{"refuse a step of " + name, func(p process, before model, request *ledger.Request) error {
		gradient := numbers(1, len(before[name].now().X))
		gradient[len(gradient)-1] = math.NaN()
		switch err := p.step(name, before[name].now().Step, request, gradient); {
		case fault.Has(err, pb.Reason_REASON_NOT_FINITE):
			return nil
		case err == nil:
			return errors.New("a NaN was accepted")
		default:
			return err
		}
	}, func(m model, _ uint64) model { return m }}
}

func checkpoint(name, checkpoint string) action {
	return action{"checkpoint " + name, func(p process, _ model, request *ledger.Request) error {
		return p.with(name, func(r *committer.Session) error {
			_, err := r.Checkpoint(ctx, request, checkpoint, false)
			return err
		})
	}, edit(name, func(r run, _ uint64) run { return r.withCheckpoint(checkpoint, new(r.now())).save() })}
}

func deleteCheckpoint(name, checkpoint string) action {
	return action{"delete a checkpoint of " + name, func(p process, _ model, request *ledger.Request) error {
		return p.with(name, func(r *committer.Session) error { return r.DeleteCheckpoint(ctx, request, checkpoint) })
	}, edit(name, func(r run, _ uint64) run { return r.withCheckpoint(checkpoint, nil) })}
}

func goBack(name string, to func(run) (*pb.Point, uint64)) action {
	return action{"rewind " + name, func(p process, before model, request *ledger.Request) error {
		at, _ := to(before[name])
		return p.with(name, func(r *committer.Session) error { return r.Rewind(ctx, request, at) })
	}, edit(name, func(r run, _ uint64) run {
		_, step := to(r)
		r.past = r.past[:step+1]
		return r.save()
	})}
}

// rewind goes back by a number of steps.
func rewind(name string, back uint64) action { //nolint:unparam // Each action names its session.
	return goBack(name, func(r run) (*pb.Point, uint64) { return atStep(r.now().Step - back), r.now().Step - back })
}

func restore(name, checkpoint string) action {
	return goBack(name, func(r run) (*pb.Point, uint64) { return atCheckpoint(checkpoint), r.checkpoints[checkpoint].Step })
}

func fork(parent, checkpoint, name string) action {
	return action{"fork " + name, func(p process, _ model, request *ledger.Request) error {
		seed := &committer.Seed{Request: request, Settings: &pb.Settings{}, Cause: "fork"}
		return p.seedWith(name, seed, func(pool *state.Pool) (state *state.State, err error) {
			err = p.with(parent, func(r *committer.Session) error {
				view, err := r.Read(ctx, atCheckpoint(checkpoint))
				if err != nil {
					return err
				}
				defer view.State.Release()
				seed.Past = r.PastOf(view)
				state, err = view.State.Derive(pool, nil)
				return err
			})
			return state, err
		})
	}, func(m model, _ uint64) model {
		return m.with(name, &run{past: m[parent].past[:m[parent].checkpoints[checkpoint].Step+1]})
	}}
}

func remove(name string) action {
	return action{"delete " + name, func(p process, _ model, _ *ledger.Request) error {
		if err := p.Delete(ctx, name, ""); !fault.Has(err, pb.Reason_REASON_SESSION_NOT_FOUND) {
			return err
		}
		return nil
	}, func(m model, _ uint64) model { return m.with(name, nil) }}
}
