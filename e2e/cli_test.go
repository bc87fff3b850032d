package e2e

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// startRun starts a server that holds four steps of heavyBall as "run".
func startRun(t *testing.T) (*servertest.Process, cli, *client.Session) {
	p := servertest.StartProcess(t)
	return p, through(t, p), heavyBall(t, servertest.Connect(t, p.Address), "run", 4)
}

func TestReadingCommands(t *testing.T) {
	_, c, _ := startRun(t)
	assert.Contains(t, c.table("sessions"), "run heavy-ball 4 1 ")
	assert.Equal(t, "run", c.json(words("sessions r"), "sessions", 0, "name"))
	assert.Empty(t, c.json(words("sessions x"), "sessions"))

	shown := c.table("show", "run")
	for _, line := range []string{"step: 4\n", "oldest step: 0\n", "0 lr=0.5 momentum=0.5\n", "x float64 [1] 0 4\n"} {
		assert.Contains(t, shown, line)
	}
	assert.Equal(t, "float64", c.json(words("show run"), "tensors", 0, "dtype"))

	assert.Contains(t, c.table(words("state run --step 1")...), "x parameters 2\nx velocity -2\n")
	assert.Equal(t, []any{-1.0}, c.json(words("state run x --step 03"), "tensors", "x", "velocity"))
	assert.Contains(t, c.table(words("inspect run --step 2")...), "\n0 2 -2 2 -1 -2 -2 0\n")
	assert.Equal(t, []any{-0.5}, c.json(words("inspect run x"), "carry"))

	assert.Regexp(t, `\n1 .* 0.5 4 2 2 loss=8 -\n`, c.table("history", "run"))
	assert.Equal(t, 3.0, c.json(words("steps run -n 2"), "steps", 0, "position", "step"))
	assert.Len(t, c.json(words("steps run --after 1 -n 2"), "steps"), 2)
	assert.Contains(t, c.ok("verify"), "run: ok at step 4")
}

func TestCheckpointRewindAndForkCommands(t *testing.T) {
	_, c, _ := startRun(t)
	atFour := c.ok("digest", "run")
	assert.Equal(t, "created checkpoint best of run at step 4\n", c.ok(words("checkpoint create run best")...))
	c.fails(4, "best", words("checkpoint create run best")...)
	assert.Contains(t, c.ok(words("rewind run --step 1")...), "run is now at step 1\nstep 4 is kept as checkpoint ")
	assert.Equal(t, true, c.json(words("checkpoint list run"), "checkpoints", 1, "automatic"))
	c.ok(words("checkpoint restore run best")...)
	assert.Equal(t, atFour, c.ok("digest", "run"))

	c.ok(words("fork run slow --step 2 --lr 1/8 --set 0:momentum=0.25 --keep-snapshots 5")...)
	for _, line := range []string{"forked from: run at step 2\n", "0 lr=0.125 momentum=0.25\n", "keep snapshots: 5\n"} {
		assert.Contains(t, c.table("show", "slow"), line)
	}
	c.fails(2, "momentum", words("fork run other --rule momentum")...)
	c.ok(words("fork run other --step 1 --rule momentum --convert-velocity")...)
	assert.Equal(t, []any{4.0}, c.json(words("state other"), "tensors", "x", "velocity"))

	c.fails(2, "--yes", words("checkpoint delete run best")...)
	c.ok(words("checkpoint delete run best --yes")...)
	c.fails(3, "best", words("checkpoint delete run best --yes")...)
	c.fails(2, "--yes", "delete", "run")
	c.fails(3, "typo", words("delete run typo --yes")...)
	assert.Equal(t, "deleted other, run\n", c.ok(words("delete run other --yes")...))
	assert.Contains(t, c.table("state", "slow"), "x parameters 0\n")
}

func TestRetentionCommand(t *testing.T) {
	p := servertest.StartProcess(t, "--snapshot-records", "2")
	c, s := through(t, p), heavyBall(t, servertest.Connect(t, p.Address), "run", 1)
	assert.Contains(t, c.table(words("retention run --keep-bytes 1KiB --keep-snapshots 1")...), "keep bytes: 1.0 KiB\nkeep snapshots: 1\n")
	for oldest := uint64(0); oldest == 0; {
		require.Less(t, s.StepCount(), uint64(10_000), "nothing is pruned")
		_, err := s.Step(t.Context(), s.Probe())
		require.NoError(t, err)
		info, err := s.Info(t.Context())
		require.NoError(t, err)
		oldest = info.GetKept()[0].GetFirst()
	}
	assert.NotContains(t, c.table("show", "run"), "oldest step: 0\n")
	c.fails(3, "nearest", words("rewind run --step 0")...)
}

func TestExportAndImportCommands(t *testing.T) {
	_, here, _ := startRun(t)
	there, directory := through(t, servertest.StartProcess(t)), t.TempDir()
	file := filepath.Join(directory, "my run.safetensors")
	here.ok("export", "run", file, "--step", "2")
	atTwo, err := os.ReadFile(file)
	require.NoError(t, err)

	here.fails(4, "--force", "export", "run", file)
	here.fails(3, "typo", "export", "typo", file, "--force")
	here.fails(2, "directory", "export", "run", directory, "--force")
	here.fails(3, filepath.Join(directory, "none", "x"), "export", "run", filepath.Join(directory, "none", "x"))
	entries, err := os.ReadDir(directory)
	require.NoError(t, err)
	assert.Len(t, entries, 1, "no temporary file stays")

	assert.Equal(t, "imported copy at step 2 (heavy-ball, 1 parameters)\n", there.ok("import", "copy", file))
	assert.Equal(t, here.ok(words("digest run --step 2")...), there.ok("digest", "copy"))
	there.fails(4, "copy", "import", "copy", file)
	there.fails(3, "comes first", "import", file, "second")

	sum := here.json([]string{"export", "run", file, "--force"}, "digest")
	there.stdin = strings.NewReader(here.ok("export", "run", "-"))
	there.ok(words("import piped - --durability checkpoint")...)
	assert.Equal(t, sum, there.json(words("digest piped"), "digest"))
	assert.Equal(t, "checkpoint", there.json(words("show piped"), "settings", "durability"))

	for _, broken := range []string{"", "not a safetensors file", string(atTwo[:len(atTwo)-1])} {
		there.stdin = strings.NewReader(broken)
		there.fails(2, "optstate: ", "import", "broken", "-")
	}
	there.fails(3, "broken", "show", "broken")
}

func TestVerifyAndRecoverOffline(t *testing.T) {
	p, _, s := startRun(t)
	const marker = 1234.5678
	_, err := s.Step(t.Context(), client.Tensors{"x": client.NewTensor([]float64{marker})})
	require.NoError(t, err)
	heavyBall(t, servertest.Connect(t, p.Address), "sound", 1)
	p.Kill()
	c := offline(t, p.Data)
	assert.Contains(t, c.ok("verify"), "run: ok at step 5")
	assert.Contains(t, c.ok("recover", "sound"), "nothing to recover")

	logs, err := filepath.Glob(filepath.Join(p.Data, "v1", "run", "*.log"))
	require.NoError(t, err)
	require.Len(t, logs, 1)
	log, err := os.ReadFile(logs[0])
	require.NoError(t, err)
	log[bytes.Index(log, client.NewTensor([]float64{marker}).Data)] ^= 1
	require.NoError(t, os.WriteFile(logs[0], log, 0o600))

	stdout, _, code := c.run("verify")
	assert.Equal(t, 6, code)
	for _, text := range []string{"run: damaged", filepath.Base(logs[0]), "last good step is 4", "sound: ok"} {
		assert.Contains(t, stdout, text)
	}
	c.fails(6, filepath.Base(logs[0]), "digest", "run")
	c.fails(2, "step 4, which loses", "recover", "run")
	c.fails(2, "4", words("recover run --step 3")...)
	keptIn := c.json(words("recover run --yes"), "kept_in").(string)
	assert.DirExists(t, keptIn)
	assert.Contains(t, c.ok("verify"), "run: ok at step 4")
	assert.Contains(t, c.table("state", "run"), "x parameters -1\n")
}

func TestMistypedDataDirectoryIsLeftAlone(t *testing.T) {
	parent := t.TempDir()
	offline(t, filepath.Join(parent, "typo")).fails(3, "does not exist", "verify")
	offline(t, parent).fails(3, "not a data directory", "recover", "run")
	entries, err := os.ReadDir(parent)
	require.NoError(t, err)
	assert.Empty(t, entries)
}

func TestExitCodes(t *testing.T) {
	p, c, _ := startRun(t)
	for command, message := range map[string]string{
		"shwo run": "show", "show": "SESSION", "checkpoint make run best": "make", "rewind run": "step", "rewind run --step -1": "whole number",
		"rewind run --step 1 --checkpoint best": "checkpoint", "fork run a --set rate=1": "weight_decay", "fork run a --set beta1=0.5": "beta1",
		"fork run ../a": "../a", "show run --data x": "data",
	} {
		if strings.HasPrefix(command, "checkpoint") {
			cli{t: t}.fails(2, message, words(command)...)
		} else {
			c.fails(2, message, words(command)...)
		}
	}
	c.fails(3, "typo", "show", "typo")
	c.fails(3, `"y"`, words("state run y")...)
	c.fails(4, "run", words("fork run run")...)
	p.Stop()
	cli{t: t, flags: []string{"--server", "unix:" + filepath.Join(p.Data, "none")}}.fails(5, "optstate serve", "sessions")
	assert.Regexp(t, `^optstate \S+ go1\.`, cli{t: t}.ok("version"))
}

func TestNamesCannotControlTheTerminal(t *testing.T) {
	p := servertest.StartProcess(t)
	const name = "a\x1b[2J\u009b\x7f\r\n\t\u202eé"
	tensors := client.Tensors{name: client.NewTensor([]float32{1})}
	s := create(t, servertest.Connect(t, p.Address), "run", &client.State{Rule: optimizer.SGD, Parameters: tensors})
	_, err := s.Step(t.Context(), tensors, client.WithMetric(name, math.Inf(1)))
	require.NoError(t, err)
	c := through(t, p)
	for _, command := range []string{"show", "state", "steps", "inspect"} {
		assert.Contains(t, c.ok(command, "run"), `a\x1b[2J\u009b\x7f\r\n\t\u202eé`, command)
		assert.Contains(t, c.ok(command, "run", "--json"), `a\u001b[2J\u009b\u007f\r\n\t\u202eé`, command)
	}
	assert.Equal(t, "+Inf", c.json(words("steps run"), "steps", 0, "metrics", name))
	_, stderr, _ := c.run("import", "copy", name)
	assert.NotContains(t, stderr, "\x1b")
}

func TestCompletion(t *testing.T) {
	p, c, _ := startRun(t)
	c.ok(words("checkpoint create run best")...)
	complete := func(line string) string {
		stdout, _, _ := cli{t: t}.run(append(words("__complete "+strings.Replace(line, "@", "--server "+p.Address, 1)), "")...)
		return stdout
	}
	assert.Equal(t, "run\n:4\n", complete("show @"))
	assert.Equal(t, "best\n:4\n", complete("checkpoint restore @ run"))
	assert.Equal(t, "best\n:4\n", complete("rewind @ run --checkpoint"))
	assert.Equal(t, ":0\n", complete("export @ run"))
	assert.Contains(t, cli{t: t}.ok("completion", "bash"), "__start_optstate")
}
