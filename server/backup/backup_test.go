package backup_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/backup"
	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
	"github.com/optstate/optstate/server/store/s3"
)

func TestMain(m *testing.M) { servertest.Main(m) }

// size makes a gradient of 8 KB, and a state of twice that.
const size = 2000

func newFolder(t *testing.T) store.CopyStore {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { _ = files.Close() })
	return files
}

func newBucket(t *testing.T) store.CopyStore {
	clustertest.StartFakeS3(t).SetEnv(t)
	bucket, err := s3.Open(t.Context(), clustertest.NewLocation())
	require.NoError(t, err)
	return bucket
}

func onEachStore(t *testing.T, test func(t *testing.T, ours, other func(*testing.T) store.CopyStore)) {
	t.Run("folder", func(t *testing.T) { test(t, newFolder, newBucket) })
	t.Run("bucket", func(t *testing.T) { test(t, newBucket, newFolder) })
}

func serve(t *testing.T, on store.Store) *client.Client {
	return servertest.Connect(t, servertest.Embed(t, server.Config{Store: on, SnapshotRecords: 4}))
}

func newRun(t *testing.T, c *client.Client, settings client.Settings) *client.Session {
	start := servertest.NewTwin(t, optimizer.HeavyBall, size).Start
	return servertest.Create(t, c, "run", start, client.WithSettings(settings))
}

// train takes steps with metrics enough to fill a block of the journal in sixteen.
func train(t *testing.T, s *client.Session, steps int) {
	for range steps {
		var metrics []client.StepOption
		for i := range 64 {
			metrics = append(metrics, client.WithMetric(fmt.Sprint(s.StepCount(), i, strings.Repeat("m", 120)), 1))
		}
		servertest.Train(t, s, 1, metrics...)
	}
}

func checkpoint(t *testing.T, s *client.Session, name string) {
	_, err := s.Checkpoint(t.Context(), name)
	require.NoError(t, err)
}

// everything describes all that a user can read of a session, but its timeline.
func everything(t *testing.T, c *client.Client, name string) []string {
	h := c.Handle(name)
	info, err := h.SetRetention(t.Context(), &client.Retention{}) // That waits for pruning.
	require.NoError(t, err)
	seen := []string{info.GetId(), info.GetSettings().String()}
	digest := func(label string, at client.Point) {
		sum, err := h.Digest(t.Context(), at)
		require.NoError(t, err, label)
		seen = append(seen, label+" "+sum)
	}
	for _, kept := range info.GetKept() {
		for step := kept.GetFirst(); step <= kept.GetLast(); step++ {
			digest(fmt.Sprint(step), client.AtStep(step))
		}
	}
	for _, pinned := range info.GetCheckpoints() {
		digest(pinned.GetName(), client.AtCheckpoint(pinned.GetName()))
	}
	for step, err := range h.AllSteps(t.Context()) {
		require.NoError(t, err)
		seen = append(seen, fmt.Sprint(step.GetTime().AsTime(), step.GetGradientNorm(), len(step.GetMetrics())))
	}
	return seen
}

func save(t *testing.T, c *client.Client, to store.CopyStore) int64 {
	t.Helper()
	result, err := backup.Save(t.Context(), c, "run", to, backup.Options{})
	require.NoError(t, err)
	requireSound(t, to)
	return result.Copied
}

func requireSound(t *testing.T, in store.CopyStore) uint64 {
	t.Helper()
	report, err := backup.Verify(t.Context(), in, "run")
	require.NoError(t, err)
	require.Empty(t, report.GetProblems())
	return report.GetLastGoodStep()
}

func restore(t *testing.T, from store.CopyStore, to *client.Client, as string) {
	t.Helper()
	_, err := backup.Restore(t.Context(), from, "run", to, as)
	require.NoError(t, err)
}

func TestABackupBringsBackEverything(t *testing.T) {
	onEachStore(t, func(t *testing.T, ours, other func(*testing.T) store.CopyStore) {
		c, copies, elsewhere := serve(t, ours(t)), other(t), serve(t, other(t))
		retention := &client.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(3)), KeepEvery: new(uint64(10))}
		run := newRun(t, c, client.Settings{Retention: retention})
		train(t, run, 3)
		checkpoint(t, run, "early")
		train(t, run, 20)
		require.NoError(t, run.Rewind(t.Context(), client.AtStep(21)))
		for round := range servertest.Scale(1, 6) {
			train(t, run, 6)
			want := everything(t, c, "run")
			save(t, c, copies)
			restore(t, copies, elsewhere, fmt.Sprint("copy", round))
			require.Equal(t, want, everything(t, elsewhere, fmt.Sprint("copy", round)))

			require.Less(t, save(t, c, copies), int64(2000), "nothing is new")
			checkpoint(t, run, fmt.Sprint("at", round))
		}

		_, err := backup.Restore(t.Context(), copies, "run", c, "run")
		require.ErrorIs(t, err, client.ErrExists)
		train(t, run, 9)
		require.NoError(t, run.Delete(t.Context()))
		restore(t, copies, c, "run")
		restored := servertest.Open(t, c, "run")
		require.NotEqual(t, run.Timeline(), restored.Timeline(), "the original's clients must not go on unasked")
		require.NoError(t, restored.Rewind(t.Context(), client.AtCheckpoint("early")))
		servertest.Train(t, restored, 20)
		servertest.NewTwin(t, optimizer.HeavyBall, size).RequireSame(restored, 23)
		want := everything(t, c, "run")
		save(t, c, copies)
		restore(t, copies, elsewhere, "again")
		require.Equal(t, want, everything(t, elsewhere, "again"))
	})
}

func TestALaterBackupCopiesOnlyWhatIsNew(t *testing.T) {
	onEachStore(t, func(t *testing.T, ours, other func(*testing.T) store.CopyStore) {
		const gradient, state = 4 * size, 8 * size
		c, copies := serve(t, ours(t)), other(t)
		run := newRun(t, c, client.Settings{})
		servertest.Train(t, run, 12)
		require.Greater(t, save(t, c, copies), int64(12*gradient))
		for range 5 {
			servertest.Train(t, run, 1)
			require.Less(t, save(t, c, copies), int64(gradient+2*state+8000),
				"one record, a new snapshot, and one that was still being written at the last backup")
		}
		restore(t, copies, c, "copy")
		require.Equal(t, everything(t, c, "run"), everything(t, c, "copy"))
	})
}

func TestABackupTellsHistoriesApartThatShareTheirNumbers(t *testing.T) {
	onEachStore(t, func(t *testing.T, ours, _ func(*testing.T) store.CopyStore) {
		c, first, copies := serve(t, newFolder(t)), newFolder(t), ours(t)
		train(t, newRun(t, c, client.Settings{}), 1)
		save(t, c, first)
		for i, rate := range []float64{0.1, 0.2} {
			require.NoError(t, c.Handle("run").Delete(t.Context()))
			restore(t, first, c, "run")
			servertest.Train(t, servertest.Open(t, c, "run"), 1+i, client.WithLR(rate))
			save(t, c, copies)
			restore(t, copies, c, fmt.Sprint("copy", i))
			require.Equal(t, everything(t, c, "run"), everything(t, c, fmt.Sprint("copy", i)))
		}

		require.NoError(t, c.Handle("run").Delete(t.Context()))
		train(t, newRun(t, c, client.Settings{}), 9)
		_, err := backup.Save(t.Context(), c, "run", copies, backup.Options{})
		require.ErrorContains(t, err, "another session")
		require.EqualValues(t, 3, requireSound(t, copies))
		_, err = backup.Save(t.Context(), c, "run", copies, backup.Options{Replace: true})
		require.NoError(t, err)
		require.EqualValues(t, 9, requireSound(t, copies))
	})
}

func TestABackupNeverReplacesALiveSession(t *testing.T) {
	onEachStore(t, func(t *testing.T, ours, _ func(*testing.T) store.CopyStore) {
		c, copies := serve(t, newFolder(t)), ours(t)
		train(t, newRun(t, c, client.Settings{}), 2)
		save(t, c, copies)
		served := servertest.Open(t, serve(t, copies), "run")
		train(t, served, 1)
		_, err := backup.Save(t.Context(), c, "run", copies, backup.Options{Replace: true})
		require.ErrorIs(t, err, client.ErrExists)

		timeline := served.Timeline()
		require.EqualValues(t, 3, requireSound(t, copies))
		train(t, served, 1)
		require.Equal(t, timeline, served.Timeline())
	})
}

func TestUnsavedStepsAndSavesAreBackedUp(t *testing.T) {
	onEachStore(t, func(t *testing.T, ours, other func(*testing.T) store.CopyStore) {
		c, copies := serve(t, ours(t)), other(t)
		run := newRun(t, c, client.Settings{Durability: client.DurableCheckpoints})
		train(t, run, 18)
		servertest.Train(t, run, 1, client.Unfinished())
		save(t, c, copies)
		restore(t, copies, c, "steps")
		servertest.NewTwin(t, optimizer.HeavyBall, size).RequireSame(servertest.Open(t, c, "steps"), 18)
		require.NoError(t, run.Delete(t.Context()))

		copies = other(t)
		least := client.Settings{Retention: &client.Retention{Bytes: new(uint64(0))}}
		run = servertest.Create(t, c, "run", &client.State{Rule: "none"}, client.WithSettings(least))
		frozen := client.NewTensor(make([]float32, 100_000))
		for step := range 6 {
			trained := client.NewTensor([]float32{float32(step)})
			_, err := run.Save(t.Context(), client.Tensors{"frozen": frozen, "trained": trained}, client.SaveOptions{})
			require.NoError(t, err)
			want := everything(t, c, "run")
			require.Equal(t, step == 0, save(t, c, copies) > 100_000, "the frozen tensor is copied once")
			restore(t, copies, c, fmt.Sprint("saves", step))
			require.Equal(t, want, everything(t, c, fmt.Sprint("saves", step)))
		}
	})
}

// grown returns a server whose run is at step 14, having been pruned since first made a backup of it at step 5.
func grown(t *testing.T, first func(*client.Client)) *client.Client {
	c := serve(t, newFolder(t))
	run := newRun(t, c, client.Settings{Retention: &client.Retention{Bytes: new(uint64(0))}})
	servertest.Train(t, run, 2)
	checkpoint(t, run, "early")
	servertest.Train(t, run, 3)
	first(c)
	servertest.Train(t, run, 1)
	checkpoint(t, run, "late")
	servertest.Train(t, run, 8)
	everything(t, c, "run")
	return c
}

func TestAFaultAtAnyDiskOperationLeavesOneBackupWhole(t *testing.T) {
	base := simdisk.New(1)
	open := func(disk *simdisk.Disk) store.CopyStore {
		files, err := local.OpenOn(disk, "/backup")
		require.NoError(t, err)
		return files
	}
	c := grown(t, func(c *client.Client) {
		files := open(base)
		save(t, c, files)
		require.NoError(t, files.Close())
	})
	for _, fault := range []simdisk.Fault{simdisk.Halt, simdisk.NoSpace} {
		for operation, struck := 1, true; struck; operation += servertest.Scale(5, 1) {
			disk := base.Clone()
			files := open(disk)
			disk.Plan(operation, fault)
			_, err := backup.Save(t.Context(), c, "run", files, backup.Options{})
			struck = !disk.Pending()
			disk.Plan(0, 0)
			disk.Halt()
			disk.Restart(operation%4 != 0)

			files = open(disk)
			step := requireSound(t, files)
			require.True(t, step == 14 || step == 5 && err != nil, "step %d after operation %d: %v", step, operation, err)
			save(t, c, files)
			for path := range disk.Files() {
				require.NotRegexp(t, `/\.|contents`, path)
			}
		}
	}
}

func TestABucketThatStopsAtAnyRequestHoldsOneBackupWhole(t *testing.T) {
	endpoint := clustertest.StartFakeS3(t)
	gateway := endpoint.NewGateway(t)
	for _, variable := range clustertest.Env(gateway.Address) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	stride := servertest.Scale(5, 1)
	var buckets []store.CopyStore
	c := grown(t, func(c *client.Client) {
		for range 40 / stride {
			bucket, err := s3.Open(t.Context(), clustertest.NewLocation())
			require.NoError(t, err)
			_, err = backup.Save(t.Context(), c, "run", bucket, backup.Options{})
			require.NoError(t, err)
			buckets = append(buckets, bucket)
		}
	})
	for i, bucket := range buckets {
		allowed := i * stride
		var writes atomic.Int64
		var stopped atomic.Bool
		stopped.Store(true)
		gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
			changes := r.Method != http.MethodGet && r.Method != http.MethodHead
			if stopped.Load() && changes && writes.Add(1) > int64(allowed/2) {
				w.WriteHeader(http.StatusForbidden)
				return
			}
			store.ServeHTTP(w, r)
		})
		_, err := backup.Save(t.Context(), c, "run", bucket, backup.Options{Full: allowed%2 == 1})
		stopped.Store(false)
		step := requireSound(t, bucket)
		require.True(t, step == 14 || step == 5 && err != nil, "step %d after %d writes: %v", step, allowed/2, err)
		save(t, c, bucket)
		if writes.Load() <= int64(allowed/2) {
			return
		}
	}
	t.Fatal("no backup got to its end")
}

func TestDamageIsNeitherBackedUpNorRestored(t *testing.T) {
	data, place := t.TempDir(), t.TempDir()
	c := servertest.Connect(t, servertest.Embed(t, server.Config{Data: data, SnapshotRecords: 4}))
	copies, err := local.Open(place)
	require.NoError(t, err)
	defer copies.Close()
	train(t, newRun(t, c, client.Settings{}), 22)
	everything(t, c, "run")
	save(t, c, copies)
	// flip damages the first file that matches, or repairs it again.
	flip := func(dir, pattern string) {
		paths, _ := filepath.Glob(filepath.Join(dir, "v1", "run", pattern))
		contents, err := os.ReadFile(paths[0])
		require.NoError(t, err)
		contents[10_000] ^= 1
		require.NoError(t, os.WriteFile(paths[0], contents, 0o600))
	}
	for _, pattern := range []string{"*.log", "*-step4-*.safetensors", "steps-*"} {
		flip(data, pattern)
		_, err := backup.Save(t.Context(), c, "run", copies, backup.Options{Full: true})
		require.ErrorIs(t, err, client.ErrDamaged, pattern)
		requireSound(t, copies)
		flip(data, pattern)

		flip(place, pattern)
		_, err = backup.Restore(t.Context(), copies, "run", c, "copy")
		require.ErrorIs(t, err, client.ErrDamaged, pattern)
		_, err = c.Handle("copy").Info(t.Context())
		require.ErrorIs(t, err, client.ErrNotFound)
		_, err = backup.Save(t.Context(), c, "run", copies, backup.Options{Full: true})
		require.NoError(t, err)
		requireSound(t, copies)
	}
}
