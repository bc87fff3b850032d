package crashtest

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
)

// play runs actions with no faults, and leaves the process running.
func play(t *testing.T, disk *simdisk.Disk, actions ...action) (process, model) {
	p, err := boot(disk)
	require.NoError(t, err)
	known := model{}
	for i, a := range actions {
		require.NoError(t, a.do(p, known, request(uint64(i+1))), a.name)
		known = a.effect(known, uint64(i+1))
	}
	return p, known
}

func TestAFlippedByteIsHarmlessOrReported(t *testing.T) {
	flipEach(t, 25, slices.Concat(
		[]action{create("a", 3, pb.Durability_DURABILITY_STEP), step("a"), checkpoint("a", "early")}, slices.Repeat([]action{step("a")}, 5),
		[]action{rewind("a", 1), step("a"), step("a"), step("a"), checkpoint("a", "late"), step("a")},
		[]action{create("b", 3, pb.Durability_DURABILITY_STEP), step("b")},
	))
}

// flipEach flips a bit in each byte that actions have left, or in the quick run in one of so many.
func flipEach(t *testing.T, oneIn int, actions []action) {
	for _, stop := range []string{"clean", "killed"} {
		t.Run(stop, func(t *testing.T) {
			disk := simdisk.New(1)
			p, known := play(t, disk, actions...)
			if stop == "killed" {
				disk.Halt()
			}
			_ = p.Close()
			disk.Restart(false)

			random, files := rand.New(rand.NewPCG(2, 3)), disk.Files()
			flips, reported := 0, 0
			for _, path := range slices.Sorted(maps.Keys(files)) {
				for offset, value := range files[path] {
					// Most of a log is padding, so the quick run favours the rest.
					if odds := map[bool]int{true: 4000, false: oneIn}[value == 0]; !long && random.IntN(odds) > 0 {
						continue
					}
					damaged := disk.Clone()
					damaged.Files()[path][offset] ^= 1 << random.IntN(8)
					noticed, err := checkDamaged(damaged, known, path)
					require.NoError(t, err, "%s at offset %d", path, offset)
					if flips++; noticed {
						reported++
					}
				}
			}
			t.Logf("%d flips, %d reported", flips, reported)
			require.Greater(t, reported, 2500/oneIn)
		})
	}
}

// checkDamaged requires that every read is right or refused, and that recovery ends at a state that was true.
func checkDamaged(disk *simdisk.Disk, known model, path string) (noticed bool, err error) {
	p, err := boot(disk)
	if err != nil {
		return false, err
	}
	defer p.Close()
	for name, r := range known {
		refusals, err := readAll(p, name, r)
		if err != nil {
			return false, err
		}
		report, err := p.verify(name)
		if err != nil {
			return false, err
		}
		problems := strings.Join(report.GetProblems(), "\n")
		switch {
		case problems == "" && refusals == 0:
			continue
		case !strings.Contains(path, "/"+name+"/"):
			return false, fmt.Errorf("session %s suffers from another's damage", name)
		case !strings.Contains(problems, path):
			return false, fmt.Errorf("verification does not name the file: %q", problems)
		}
		if noticed = true; report.LastGoodStep != nil {
			if err := checkRecovery(p, disk, name, r, report, path); err != nil {
				return false, err
			}
		}
	}
	return noticed, nil
}

func readAll(p process, name string, r run) (refusals int, err error) {
	wanted := map[*pb.Point]point{{}: r.now()}
	for checkpoint, at := range r.checkpoints {
		wanted[atCheckpoint(checkpoint)] = at
	}
	for _, at := range r.past {
		wanted[atStep(at.Step)] = at
	}
	for at, want := range wanted {
		got, err := p.read(name, at)
		_, inValues := errors.AsType[*store.DamageError](err)
		switch {
		case inValues || fault.Has(err, pb.Reason_REASON_DAMAGED):
			refusals++
		case fault.Has(err, pb.Reason_REASON_STEP_NOT_KEPT) && want.Step != r.now().Step:
		case err != nil:
			return 0, err
		case !got.equal(want):
			return 0, fmt.Errorf("%s at %v reads back wrong", name, at)
		}
	}
	return refusals, nil
}

func checkRecovery(p process, disk *simdisk.Disk, name string, r run, report *pb.VerifySessionResponse, path string) error {
	damagedBytes := slices.Clone(disk.Files()[path])
	var keptIn string
	if err := p.with(name, func(run *committer.Session) (err error) {
		keptIn, err = run.Recover(ctx, report.GetLastGoodStep())
		return err
	}); err != nil {
		return err
	}
	// A part stays where it is while other blocks of it are needed.
	stayed := r.saves && slices.Equal(disk.Files()[path], damagedBytes)
	if !stayed && !slices.Equal(disk.Files()[keptIn+path[strings.LastIndex(path, "/"):]], damagedBytes) {
		return fmt.Errorf("the damaged file is not in %s", keptIn)
	}
	now, err := p.read(name, nil)
	if err != nil {
		return err
	}
	// Before the rewind there was another step 6, which the model has forgotten.
	if now.Step != report.GetLastGoodStep() || report.GetCurrent() != now.equal(r.now()) && now.Step != r.now().Step || now.Step != 6 && !now.equal(r.past[now.Step]) {
		return fmt.Errorf("recovery ended at a wrong step %d, after the report %v", now.Step, report)
	}
	if report, err = p.verify(name); err != nil || len(report.GetProblems()) > 0 {
		return fmt.Errorf("after recovery: %q, %w", report.GetProblems(), err)
	}
	if r.saves {
		return save(name, false).do(p, model{name: {past: []point{now}}}, request(1000))
	}
	return p.step(name, now.Step, request(1000), numbers(1, len(now.X)))
}
