package crashtest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
)

// retain sets the retention of the session "a".
func retain(retention *pb.Retention) action {
	return action{"set the retention", func(p process, _ model, request *ledger.Request) error {
		update := &pb.UpdateSessionRequest{Retention: retention}
		return p.with("a", func(s *committer.Session) error { return s.Update(ctx, request, update) })
	}, func(m model, _ uint64) model { return m }}
}

// fullDisk is a session of 1 MiB states under a budget of 64 MiB, on a disk that its steps have filled.
type fullDisk struct {
	t      *testing.T
	disk   *simdisk.Disk
	p      process
	known  model
	number uint64
}

func (f *fullDisk) try(a action) error {
	f.number++
	err := a.do(f.p, f.known, request(f.number))
	if err == nil {
		f.known = a.effect(f.known, f.number)
	}
	return err
}

func fillDisk(t *testing.T, capacity int64, checkpointEvery uint64) *fullDisk {
	f := &fullDisk{t: t, disk: simdisk.New(1), known: model{}}
	f.disk.Capacity = capacity
	var err error
	f.p, err = boot(f.disk)
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.p.Close() })
	f.p.SnapshotRecords = 0
	require.NoError(t, f.try(create("a", 1<<16, pb.Durability_DURABILITY_STEP)))
	require.NoError(t, f.try(retain(&pb.Retention{Bytes: new(uint64(64 << 20))})))
	for steps := uint64(1); err == nil; steps++ {
		err = f.try(step("a"))
		if err == nil && steps%checkpointEvery == 2 {
			err = f.try(checkpoint("a", fmt.Sprint("at", steps)))
		}
	}
	require.ErrorIs(t, err, store.ErrFull)
	f.disk.Capacity = f.disk.Used()
	return f
}

func TestLoweringTheRetentionFreesAFullDisk(t *testing.T) {
	for _, one := range []struct {
		capacity        int64
		checkpointEvery uint64
	}{{12 << 20, 0}, {40 << 20, 0}, {40 << 20, 1000}, {40 << 20, 20}} {
		t.Run(fmt.Sprint(one), func(t *testing.T) {
			f := fillDisk(t, one.capacity, max(one.checkpointEvery, 1))
			require.NoError(t, f.try(retain(&pb.Retention{Bytes: new(uint64(2 << 20))})))
			const budget, slack = 2 << 20, 1<<20 + 1<<18 // The newest snapshot stays whatever its size.
			require.Less(t, f.disk.Used(), int64(len(f.known["a"].checkpoints)<<20+budget+slack))

			require.NoError(t, f.try(step("a")))
			seen, err := f.p.observe()
			require.NoError(t, err)
			require.True(t, seen.equal(f.known), "every checkpoint is as it was")
			require.NoError(t, f.p.checkHistory(f.known))
		})
	}
}

func TestARetentionThatCannotFreeRoomSaysSo(t *testing.T) {
	f := fillDisk(t, 30<<20, 3) // Each snapshot would take almost as much room as it frees.
	err := f.try(retain(&pb.Retention{Bytes: new(uint64(0))}))
	require.True(t, fault.Has(err, pb.Reason_REASON_DISK_FULL), "%v", err)
	require.NoError(t, f.p.checkHistory(f.known))
}
