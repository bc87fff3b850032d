package crashtest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store/local"
)

var ctx = context.Background()

// process is the server below gRPC. It waits for background work after each call, so that a seed always gives
// the same order of disk operations.
type process struct{ *registry.Registry }

func boot(disk *simdisk.Disk) (process, error) {
	files, err := local.OpenOn(disk, "/srv/data")
	if err != nil {
		return process{}, err
	}
	return process{registry.New(registry.Options{
		Options: committer.Options{Store: files, Logger: slog.New(slog.DiscardHandler), SnapshotRecords: 3},
		Scratch: scratch.New("", 0), MemoryBudget: 1 << 30, MaxSessionBytes: 1 << 28,
	})}, nil
}

func (p process) with(name string, use func(*committer.Session) error) error {
	entry, err := p.Acquire(ctx, name)
	if err != nil {
		return err
	}
	defer entry.Release()
	defer entry.Run.Wait()
	return use(entry.Run)
}

func (p process) read(name string, at *pb.Point) (found point, err error) {
	err = p.with(name, func(r *committer.Session) error {
		view, err := r.Read(ctx, at)
		if err != nil {
			return err
		}
		defer view.State.Release()
		w := &view.State.Tensors[0]
		found = point{Step: view.State.Step, X: make([]float64, w.Count), V: make([]float64, w.Count)}
		return errors.Join(w.Read(state.Parameters, tensor.Bytes(found.X), 0), w.Read(state.Velocity, tensor.Bytes(found.V), 0))
	})
	return found, err
}

func (p process) describe(name string) (described *pb.Session, err error) {
	err = p.with(name, func(r *committer.Session) (err error) {
		described, err = r.Describe(ctx)
		return err
	})
	return described, err
}

func (p process) verify(name string) (report *pb.VerifySessionResponse, err error) {
	err = p.with(name, func(r *committer.Session) (err error) {
		report, err = r.Verify(ctx)
		return err
	})
	return report, err
}

func atStep(step uint64) *pb.Point { return &pb.Point{Point: &pb.Point_Step{Step: step}} }

func atCheckpoint(name string) *pb.Point {
	return &pb.Point{Point: &pb.Point_Checkpoint{Checkpoint: name}}
}

// observe reads every session and named checkpoint, and checks the listing against them.
func (p process) observe() (model, error) {
	listed, _, err := p.List(ctx, "", "", 100)
	if err != nil {
		return nil, err
	}
	seen := model{}
	for _, summary := range listed {
		name := summary.GetName()
		now, err := p.read(name, nil)
		if err != nil {
			return nil, err
		}
		if summary.GetDamage() == "" && summary.GetPosition().GetStep() != now.Step {
			return nil, fmt.Errorf("%s is listed at step %d, but is at step %d", name, summary.GetPosition().GetStep(), now.Step)
		}
		described, err := p.describe(name)
		if err != nil {
			return nil, err
		}
		r := run{past: []point{now}, checkpoints: map[string]point{}}
		for _, checkpoint := range described.GetCheckpoints() {
			at, err := p.read(name, atCheckpoint(checkpoint.GetName()))
			if err != nil {
				return nil, err
			} else if !checkpoint.GetAutomatic() {
				r.checkpoints[checkpoint.GetName()] = at
			}
		}
		seen[name] = r
	}
	return seen, nil
}

// checkSummaries requires one for each step that led to the current state, with that step's displacement.
func (p process) checkSummaries(name string, r run) error {
	return p.with(name, func(s *committer.Session) error {
		for i, at := range r.past[1:] {
			listed, err := s.Steps(ctx, &pb.ListStepsRequest{After: new(uint64(i)), Limit: 1})
			if err != nil {
				return err
			}
			squares := 0.0
			for _, v := range at.V {
				squares += v * v
			}
			if len(listed) == 0 || listed[0].GetPosition().GetStep() != at.Step ||
				math.Abs(listed[0].GetDisplacementNorm()-math.Sqrt(squares)) > 1e-4*math.Sqrt(squares) {
				return fmt.Errorf("the summary of step %d of %s is missing or wrong", at.Step, name)
			}
		}
		return nil
	})
}

// checkHistory reads every step that is said to be kept, and verifies every file.
func (p process) checkHistory(want model) error {
	for name, r := range want {
		described, err := p.describe(name)
		if err != nil {
			return err
		}
		for _, kept := range described.GetKept() {
			for step := kept.GetFirst(); step <= kept.GetLast(); step++ {
				got, err := p.read(name, atStep(step))
				if r.iterates && step%iteration != 0 && fault.Has(err, pb.Reason_REASON_STEP_NOT_KEPT) {
					continue
				}
				if err != nil {
					return err
				} else if !got.equal(r.past[step]) {
					return fmt.Errorf("step %d of %s reads back wrong", step, name)
				}
			}
		}
		if err := p.checkSummaries(name, r); err != nil {
			return err
		}
		if report, err := p.verify(name); err != nil {
			return err
		} else if len(report.GetProblems()) > 0 {
			return fmt.Errorf("%s does not verify: %q", name, report.GetProblems())
		}
	}
	return nil
}
