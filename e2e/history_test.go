package e2e

import (
	"encoding/csv"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/safetensors"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestHistoryFromTheCommandLine(t *testing.T) {
	process := servertest.NewProcess(t)
	process.Start()
	run, c := heavyBall(t, servertest.Connect(t, process.Address), "run", 2), through(t, process)
	require.Contains(t, c.table("retention", "run", "--keep-every", "100", "--keep-best", "val/loss=min"),
		"keep every: 100\nkeep best: val/loss=min\n")
	var metrics []client.StepOption
	for name, value := range map[string]float64{
		"val/loss": 0.1, "=1+1": math.NaN(), "lr": 7, "a,\"b\";=2\n": math.Inf(-1),
	} {
		metrics = append(metrics, client.WithMetric(name, value))
	}
	_, err := run.Amend(t.Context(), metrics...)
	require.NoError(t, err)
	_, err = run.Step(t.Context(), run.Probe(), client.Unfinished())
	require.NoError(t, err)
	process.Crash()

	rows, err := csv.NewReader(strings.NewReader(c.ok("steps", "run", "--csv"))).ReadAll()
	require.NoError(t, err)
	for _, row := range rows[1:] {
		require.Regexp(t, `^2...-..-..T..:..:..\.\d{6}Z$`, row[1])
		row[1] = ""
	}
	require.Equal(t, [][]string{
		{
			"step", "time", "lr", "gradient_norm", "velocity_norm", "displacement_norm", "workers",
			"loss", "'=1+1", `a,"b";'=2\n`, "metrics.lr", "val/loss",
		},
		{"1", "", "0.5", "4", "2", "2", "", "8", "", "", "", ""},
		{"2", "", "0.5", "2", "2", "2", "", "2", "nan", "-inf", "7", "0.1"},
		{"3", "", "0.5", "0", "1", "1", "", "", "", "", "", ""},
	}, rows)
	require.Equal(t, 2, strings.Count(c.ok("steps", "run", "--csv", "-n", "1"), "\n"))

	require.Regexp(t, `best.val_loss 2 .* best, at 0.1`, c.table("checkpoint", "list", "run"))
	require.Contains(t, c.table("show", "run"), "unfinished: the last iteration to end did so at step 2")
	_, refusal, _ := c.run("fork", "run", "half", "--step", "3")
	require.Contains(t, refusal, "the nearest step that ends one is 2")
	require.Equal(t, "run is now at step 2\n", c.ok("rewind", "run", "--whole"))
}

func TestWeightsAreExportedAsTheModuleHasThem(t *testing.T) {
	process := servertest.NewProcess(t)
	process.Start()
	// A struct is written as a map whose keys keep their order.
	type model struct{ Embedding, Frozen, Half, Head any }
	described, err := msgpack.Marshal(map[string]any{
		"ranks":   []any{[]byte("opaque"), map[int]int{1: 2}},
		"modules": map[string]model{"model": {"w", nil, []string{"master", "bfloat16"}, "w"}},
	})
	require.NoError(t, err)
	create(t, servertest.Connect(t, process.Address), "run", &client.State{
		Rule: optimizer.Adam, Extra: append([]byte("\x93optstate\x01"), described...),
		Parameters: client.Tensors{
			"w": client.NewTensor([]float32{1}), "other": client.NewTensor([]float32{3}),
			"master": client.NewTensor([]float32{1 + 3./256, -2}), // Halfway, so it rounds to the even 0x3f82.
		},
	})
	c, path := through(t, process), filepath.Join(t.TempDir(), "model.safetensors")
	_, refusal, _ := c.run("export", "run", path, "--weights", "ema")
	require.Contains(t, refusal, `no module "ema"; it has ["model"]`)
	_, notice, code := c.run("export", "run", path, "--weights", "model")
	require.Zero(t, code)
	require.Contains(t, notice, "excluded from the session: 1")

	contents, err := os.ReadFile(path)
	require.NoError(t, err)
	file := strings.NewReader(string(contents))
	header, err := safetensors.ReadHeader(file)
	require.NoError(t, err)
	require.Len(t, header.Entries, 2)
	require.Equal(t, [2]string{"Embedding", "Half"}, [2]string{header.Entries[0].Name, header.Entries[1].Name})
	require.Equal(t, []byte{0, 0, 0x80, 0x3f, 0x82, 0x3f, 0, 0xc0}, contents[len(contents)-file.Len():])
}
