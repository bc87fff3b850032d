package crashtest

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
)

func TestAFullDiskRefusesStepsAndHeals(t *testing.T) {
	for _, size := range []int{1, smallSize, 300_000} {
		for steps := range 4 {
			disk := simdisk.New(1)
			p, known := play(t, disk, slices.Concat(
				[]action{create("a", size, pb.Durability_DURABILITY_STEP), checkpoint("a", "keep"), create("b", 1_000_000, pb.Durability_DURABILITY_STEP)},
				slices.Repeat([]action{step("a")}, steps),
			)...)
			number := uint64(100)
			try := func(a action) error {
				number++
				err := a.do(p, known, request(number))
				if err == nil {
					known = a.effect(known, number)
				}
				return err
			}
			var err error
			for tries := 0; err == nil && tries < 100; tries++ {
				disk.Capacity = disk.Used() // Whatever pruning frees, something else takes.
				err = try(step("a"))
			}
			require.ErrorIs(t, err, store.ErrFull)
			require.NotErrorIs(t, err, store.ErrUnknown)

			disk.Capacity = disk.Used()
			require.NoError(t, p.Close())
			p, err = boot(disk)
			require.NoError(t, err)
			require.NoError(t, p.checkHistory(known), "reads work, also after a restart")
			require.NoError(t, try(deleteCheckpoint("a", "keep")))
			require.NoError(t, try(remove("b")))

			require.NoError(t, try(step("a")))
			require.NoError(t, p.checkHistory(known))
			require.NoError(t, p.Close())
		}
	}
}

func TestASlowSnapshotHoldsTheStepThatItNames(t *testing.T) {
	disk := simdisk.New(1)
	p, known := play(t, disk, create("a", 300_000, pb.Durability_DURABILITY_STEP), step("a"), step("a"))
	defer p.Close()
	entry, err := p.Acquire(ctx, "a")
	require.NoError(t, err)
	defer entry.Release()

	// The next step starts a snapshot, whose file is the first with a temporary name.
	stalled, resume := make(chan struct{}), make(chan struct{})
	first := true
	disk.Hook = func(operation, path string) {
		if operation == "create" && strings.Contains(path, ".tmp-") && first {
			first = false
			close(stalled)
			<-resume
		}
	}
	for number := uint64(11); number <= 14; number++ {
		require.NoError(t, stepRun(entry.Run, known["a"].now().Step, request(number), numbers(number, 300_000)))
		known = step("a").effect(known, number)
		<-stalled
	}
	_, err = entry.Run.Checkpoint(ctx, &ledger.Request{}, "meanwhile", false)
	require.NoError(t, err)
	close(resume)
	entry.Run.Wait()

	report, err := p.verify("a")
	require.NoError(t, err)
	require.EqualValues(t, 2, report.GetSnapshots())
	require.NoError(t, p.checkHistory(known), "verification replays the log against the snapshot")
}
