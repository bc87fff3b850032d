package crashtest

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
)

// savedSize makes parts that are large enough to be written over.
const savedSize = 2100

// savesWorkload covers saves, their collection and the reuse of their files, checkpoint, rewind, fork and delete.
func savesWorkload(size int) []action {
	saves := func(name string, count int) []action { return slices.Repeat([]action{save(name, false)}, count) }
	return slices.Concat(
		[]action{createSaved("a", size)}, saves("a", 2), []action{checkpoint("a", "early")}, saves("a", 5),
		[]action{save("a", true), fork("a", "early", "B"), save("B", false), rewind("a", 1), save("a", true)},
		[]action{restore("a", "early"), deleteCheckpoint("a", "early")}, saves("a", 3),
		[]action{remove("a"), createSaved("a", size), save("a", false)},
	)
}

func savedPoint(step, number uint64, size int) point {
	values := numbers(number, size)
	values[size-1] = float64(number)
	return point{Step: step, X: values, V: make([]float64, size)}
}

// frozen is a tensor that every save has beside "w".
var frozen = tensor.Bytes(numbers(1, 100))

func createSaved(name string, size int) action {
	return action{"create " + name, func(p process, _ model, request *ledger.Request) error {
		return p.seed(name, request, &pb.Settings{}, func(pool *state.Pool) (*state.State, error) {
			attempt, err := pool.Load(&pb.State{Rule: "none", Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{uint64(size)}}}}, false)
			if err != nil {
				return nil, err
			}
			defer attempt.Abort()
			first := savedPoint(0, request.GetId().GetNumber(), size)
			if err := attempt.Apply(state.Piece{Slot: state.Parameters, Data: tensor.Bytes(first.X)}); err != nil {
				return nil, err
			}
			if _, err := attempt.Finish(); err != nil {
				return nil, err
			}
			return attempt.Commit(), nil
		})
	}, edit(name, func(_ run, number uint64) run { return run{past: []point{savedPoint(0, number, size)}, saves: true} })}
}

func writeTensor(writer *parts.Writer, name string, data []byte) error {
	in, err := writer.Declare(&parts.Shard{Name: name, Dtype: tensor.Float64, Shape: []uint64{uint64(len(data) / 8)}}, nil)
	if err != nil {
		return err
	}
	return writer.Write(in, data)
}

// contributeShard stores "w" as another process would, under a ticket.
func contributeShard(r *committer.Session, header *pb.SaveHeader, values []float64) (string, error) {
	ticket, err := r.Ticket(ctx)
	if err != nil {
		return "", err
	}
	header.Ticket = ticket.GetTicket()
	writer, err := r.Pool().Shelf.NewContributor(header.GetTicket(), nil)
	if err != nil {
		return "", err
	}
	defer writer.Close()
	if err := writeTensor(writer, "w", tensor.Bytes(values)); err != nil {
		return "", err
	}
	return writer.Contribute()
}

func saveRun(r *committer.Session, next point, request *ledger.Request, sharded bool) error {
	current, err := r.Read(ctx, nil)
	if err != nil {
		return err
	}
	defer current.State.Release()
	r.Wait()
	header := &pb.SaveHeader{After: &pb.Position{Step: next.Step - 1}, Step: next.Step}
	writer, err := r.Pool().Shelf.NewWriter(current.State.Values)
	if err != nil {
		return err
	}
	defer writer.Close()
	var contributions []string
	if sharded {
		contributions = make([]string, 1)
		contributions[0], err = contributeShard(r, header, next.X)
	} else {
		err = errors.Join(writeTensor(writer, "w", tensor.Bytes(next.X)), writeTensor(writer, "frozen", frozen))
	}
	if err != nil {
		return err
	}
	own, err := writer.Finish()
	if err != nil {
		return err
	}
	manifest, err := r.Pool().Shelf.Join(own, header.GetTicket(), contributions)
	if err != nil {
		return err
	}
	manifest.Step = next.Step
	saved, err := r.Pool().OpenSaved(manifest, nil, nil)
	if err != nil {
		return err
	}
	defer saved.Release()
	_, _, err = r.CommitSave(ctx, committer.Save{Request: request, Header: header, State: saved, Series: &ledger.Series{}})
	r.Wait() // Or what is collected would depend on whether the states are still pinned.
	return err
}

func save(name string, sharded bool) action {
	following := func(r run, number uint64) point { return savedPoint(r.now().Step+1, number, len(r.now().X)) }
	return action{"save " + name, func(p process, before model, request *ledger.Request) error {
		return p.with(name, func(r *committer.Session) error {
			return saveRun(r, following(before[name], request.GetId().GetNumber()), request, sharded)
		})
	}, edit(name, func(r run, number uint64) run {
		r.past = append(slices.Clip(r.past), following(r, number))
		return r
	})}
}

// checkNoStrays requires that loading has removed every part that no kept save names, but for those of a ticket.
func checkNoStrays(disk *simdisk.Disk, known model) error {
	disk.Restart(false)
	p, err := boot(disk)
	if err != nil {
		return err
	}
	defer p.Close()
	named := map[string]bool{}
	for name := range known {
		err := p.with(name, func(r *committer.Session) error {
			view, err := r.View(ctx)
			if err != nil {
				return err
			}
			for _, kept := range view.Ledger.GetSaves() {
				for _, pack := range kept.GetPacks() {
					named[pack.GetName()+"-0.bin"] = true
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	for path := range disk.Files() {
		if file := filepath.Base(path); strings.HasPrefix(file, "part-") && !named[file] {
			return fmt.Errorf("%s is left over", path)
		}
	}
	return nil
}

func TestNoAcknowledgedSaveIsLostAtAnyOperation(t *testing.T) {
	sizes := []int{savedSize}
	if long {
		sizes = append(slices.Repeat([]int{savedSize, 2}, 3), 600_000)
	}
	count := 0
	for seed, size := range sizes {
		all, _ := trialsOf(t, trial{Seed: uint64(seed), Size: size, Workload: savesWorkload})
		for i, one := range all {
			if (!long || size > savedSize) && i%7 > 0 {
				continue
			}
			e, err := one.run()
			require.NoError(t, err, "%+v", one)
			require.NoError(t, checkNoStrays(e.disk, e.known), "%+v", one)
			count++
		}
	}
	t.Logf("%d crash and failure points", count)
}

func TestAFlippedByteInASaveIsHarmlessOrReported(t *testing.T) {
	saves := func(count int) []action { return slices.Repeat([]action{save("a", false)}, count) }
	flipEach(t, 120, slices.Concat(
		[]action{createSaved("a", 30)}, saves(1), []action{checkpoint("a", "early")}, saves(5),
		[]action{rewind("a", 1), save("a", true)}, saves(2), []action{checkpoint("a", "late")}, saves(1),
	))
}

func TestAFullDiskRefusesSavesAndHeals(t *testing.T) {
	disk := simdisk.New(1)
	p, known := play(t, disk, createSaved("a", 50_000))
	defer p.Close()
	number := uint64(100)
	keep := func(bytes uint64) error {
		number++
		return retain(&pb.Retention{Bytes: &bytes}).do(p, known, request(number))
	}
	try := func() error {
		number++
		err := save("a", false).do(p, known, request(number))
		if err == nil {
			known = save("a", false).effect(known, number)
		}
		return err
	}
	require.NoError(t, keep(1<<30))
	disk.Capacity = disk.Used() + 3<<20
	var err error
	for err == nil {
		err = try()
	}
	require.ErrorIs(t, err, store.ErrFull)
	require.NotErrorIs(t, err, store.ErrUnknown)
	require.NoError(t, p.checkHistory(known))

	disk.Capacity = disk.Used()
	require.NoError(t, keep(0))
	for range 20 {
		require.NoError(t, try())
	}
	require.NoError(t, p.checkHistory(known))
}
