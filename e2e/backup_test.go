package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

var leastHistory = client.Settings{Retention: &client.Retention{Bytes: new(uint64(0))}}

// busyRun is a session that one goroutine changes without a pause, and each state that it has been told of.
type busyRun struct {
	session *client.Session
	advance func(step uint64) error
	// acknowledged holds the digest of each step. A rewound step is taken again with the same bits.
	acknowledged sync.Map
	// settled is a step behind which the run is never rewound again.
	settled atomic.Uint64
}

func (r *busyRun) change(ctx context.Context, count int) error {
	s := r.session
	if err := r.advance(s.StepCount()); err != nil {
		return err
	}
	sum, err := s.Digest(ctx, client.Current())
	r.acknowledged.Store(s.StepCount(), sum)
	switch {
	case err != nil:
	case count%7 == 0:
		_, err = s.ReplaceCheckpoint(ctx, fmt.Sprint("moving", count%3))
	case count%11 == 0:
		err = s.Rewind(ctx, client.AtStep(s.StepCount()-1))
	}
	r.settled.Store(s.StepCount() - 1)
	return err
}

func startBusyRuns(t *testing.T, c *client.Client) map[string]*busyRun {
	const size = 20_000
	ctx, start := t.Context(), servertest.NewTwin(t, optimizer.Adam, size).Start
	withWorkers := leastHistory
	withWorkers.Rounds = &client.Rounds{Workers: 2}
	steps := create(t, c, "steps", start, client.WithSettings(leastHistory))
	a := create(t, c, "rounds", start, client.WithSettings(withWorkers), client.AsWorker("a"))
	b := open(t, c, "rounds", client.AsWorker("b"))
	saves := create(t, c, "saves", &client.State{Rule: client.NoRule}, client.WithSettings(leastHistory))
	step := func(s *client.Session) error {
		_, err := s.Step(ctx, servertest.NextGradient(s))
		return err
	}
	return map[string]*busyRun{
		"steps": {session: steps, advance: func(uint64) error { return step(steps) }},
		"rounds": {session: a, advance: func(uint64) error {
			other := make(chan error)
			go func() { other <- errors.Join(b.Refresh(ctx), step(b)) }()
			return errors.Join(step(a), <-other)
		}},
		"saves": {session: saves, advance: func(from uint64) error {
			_, err := saves.Save(ctx, servertest.Gradient(make([]float32, size), from), client.SaveOptions{})
			return err
		}},
	}
}

func TestBackupsBesideStepsRoundsSavesPruningAndRewinds(t *testing.T) {
	if !servertest.Long() {
		t.Skip("it keeps every core busy; set OPTSTATE_LONG=1")
	}
	clustertest.StartFakeS3(t).SetEnv(t)
	source, target := servertest.StartProcess(t, "--snapshot-records", "5"), servertest.StartProcess(t)
	runs, restored := startBusyRuns(t, servertest.Connect(t, source.Address)), servertest.Connect(t, target.Address)
	var stop atomic.Bool
	var working sync.WaitGroup
	defer working.Wait()
	defer stop.Store(true)
	for _, run := range runs {
		require.NoError(t, run.change(t.Context(), 1))
		working.Go(func() {
			for count := 2; !stop.Load(); count++ {
				if !assert.NoError(t, run.change(t.Context(), count)) {
					return
				}
			}
		})
	}

	places := []string{filepath.Join(t.TempDir(), "new"), clustertest.NewLocation()}
	through(t, source).ok("backup", places[0])
	for i := range 20 {
		place, settled := places[i%2], map[string]uint64{}
		for name, run := range runs {
			settled[name] = run.settled.Load()
		}
		through(t, source).ok("backup", place)
		offline(t, place).ok("verify")
		through(t, target).ok("restore", place)
		for name, run := range runs {
			copied := restored.Handle(name)
			requireAcknowledged := func(step uint64, at client.Point) {
				sum, err := copied.Digest(t.Context(), at)
				require.NoError(t, err)
				require.Eventually(t, func() bool {
					known, _ := run.acknowledged.Load(step)
					return known == sum
				}, servertest.Patience, time.Millisecond, "step %d of %s", step, name)
			}
			info, err := copied.Info(t.Context())
			require.NoError(t, err)
			require.GreaterOrEqual(t, info.GetPosition().GetStep(), settled[name])
			requireAcknowledged(info.GetPosition().GetStep(), client.Current())
			for _, checkpoint := range info.GetCheckpoints() {
				requireAcknowledged(checkpoint.GetStep(), client.AtCheckpoint(checkpoint.GetName()))
			}
			require.NoError(t, copied.Delete(t.Context()))
		}
	}
}

func TestBackupAndRestoreCommands(t *testing.T) {
	source, place, data := servertest.StartProcess(t), filepath.Join(t.TempDir(), "backup"), t.TempDir()
	_, _, code := through(t, source).run("backup", place)
	require.Equal(t, 3, code, "there is nothing to back up")
	heavyBall(t, servertest.Connect(t, source.Address), "run", 3)
	require.Contains(t, through(t, source).ok("backup", place), "run: backed up at step 3")

	require.Equal(t, "run: restored as run at step 3\n", offline(t, data).ok("restore", place))
	require.Equal(t, through(t, source).ok("steps", "run", "--csv"), offline(t, data).ok("steps", "run", "--csv"))
	for words, args := range map[string][]string{
		"never replaces":    {"restore", place},
		`no session "typo"`: {"restore", place, "typo"},
		"does not exist":    {"restore", place + "s"},
		"holds other files": {"backup", filepath.Dir(place)},
		"that is no backup": {"backup", data},
		"in use":            {"backup", source.Data},
	} {
		_, refusal, code := through(t, source).run(args...)
		require.NotZero(t, code)
		require.Contains(t, refusal, words)
	}
	through(t, source).ok("restore", place, "run", "--as", "again")
}

// TestKillsLeaveEachCallWholeOrAbsent kills the server, the command or both at a random moment of each command.
func TestKillsLeaveEachCallWholeOrAbsent(t *testing.T) {
	if !servertest.Long() {
		t.Skip("it restarts a server some twenty times; set OPTSTATE_LONG=1")
	}
	const size = 500_000
	random := rand.New(rand.NewPCG(servertest.Seed(t), 1))
	server, dir := servertest.StartProcess(t), t.TempDir()
	c, commands := servertest.Connect(t, server.Address), through(t, server)
	start := servertest.NewTwin(t, optimizer.HeavyBall, size).Start
	run := create(t, c, "run", start, client.WithSettings(leastHistory))
	initial := digest(t, c, "run")
	servertest.Train(t, run, 1)
	_, err := run.Checkpoint(t.Context(), "one")
	require.NoError(t, err)
	one, file, place := digest(t, c, "run"), filepath.Join(dir, "one.safetensors"), filepath.Join(dir, "backup")
	commands.ok("export", "run", file)
	commands.ok("backup", place)
	commands.ok("backup", place+"-of-one")

	// disturb runs a command, and kills after up to as long as that takes when it is left alone.
	took := map[string]time.Duration{}
	disturb := func(args ...string) {
		cmd := servertest.Command(t, append(args, "--server", server.Address, "--retry", "0s")...)
		began := time.Now()
		require.NoError(t, cmd.Start())
		usual, known := took[args[0]]
		if !known {
			require.NoError(t, cmd.Wait())
			took[args[0]] = time.Since(began)
			return
		}
		time.Sleep(time.Duration(random.Int64N(int64(usual)))) // The moment is what is being tested.
		victims := 1 + random.IntN(3)
		if victims&1 != 0 {
			_ = cmd.Process.Kill()
		}
		if victims&2 != 0 {
			server.Kill()
		}
		_ = cmd.Wait()
		server.Crash() // The command's request is then over, whichever way.
	}
	outcomes := map[string]int{}
	requireWholeOrAbsent := func(command, want string) {
		sum, err := c.Handle("new").Digest(t.Context(), client.Current())
		outcomes[fmt.Sprint(command, " leaves a session: ", err == nil)]++
		if err != nil {
			require.ErrorIs(t, err, client.ErrNotFound, command)
			return
		}
		require.Equal(t, want, sum, command)
		commands.ok("verify", "new")
		require.NoError(t, c.Handle("new").Delete(t.Context()))
	}
	for range 25 {
		for _, args := range [][]string{
			{"fork", "run", "new", "--checkpoint", "one"}, {"import", "new", file},
			{"restore", place + "-of-one", "--as", "new"},
		} {
			disturb(args...)
			requireWholeOrAbsent(args[0], one)
		}
		commands.ok("fork", "run", "new", "--checkpoint", "one")
		disturb("delete", "new", "--yes")
		requireWholeOrAbsent("delete", one)

		created := make(chan struct{})
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer close(created)
			if s, err := c.Create(ctx, "new", start); err == nil {
				s.Close()
			}
		}()
		time.Sleep(time.Duration(random.Int64N(int64(took["fork"]))))
		server.Kill()
		cancel()
		<-created
		server.Start()
		requireWholeOrAbsent("create", initial)

		require.NoError(t, run.Refresh(t.Context()))
		servertest.Train(t, run, 2)
		before, exported := digest(t, c, "run"), filepath.Join(dir, "exported.safetensors")
		disturb("export", "run", exported)
		if _, err := os.Stat(exported); err == nil {
			commands.ok("import", "new", exported)
			requireWholeOrAbsent("export", before)
			require.NoError(t, os.Remove(exported))
		}
		earlier := offline(t, place).ok("digest", "run")
		disturb("backup", place)
		require.Contains(t, []string{earlier, commands.ok("digest", "run")}, offline(t, place).ok("digest", "run"))
		offline(t, place).ok("verify")
		disturb("rewind", "run", "--checkpoint", "one")
		require.Contains(t, []string{before, one}, digest(t, c, "run"))
	}
	t.Log(outcomes)

	commands.ok("verify")
	server.Stop()
	for _, root := range []string{dir, server.Data} {
		require.NoError(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			assert.NotRegexp(t, `^\.|^contents$`, entry.Name(), "%s is stray", path)
			return err
		}))
	}
}
