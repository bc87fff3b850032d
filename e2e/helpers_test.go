package e2e

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

func TestMain(m *testing.M) { servertest.Main(m) }

var create, open = servertest.Create, servertest.Open

func digest(t *testing.T, c *client.Client, name string) string {
	t.Helper()
	sum, err := c.Handle(name).Digest(t.Context(), client.Current())
	require.NoError(t, err)
	return sum
}

// heavyBall creates a run on x²/2 from x = 4 with η = β = ½, whose steps lead to x = 2, 0, −1, −1, −½.
func heavyBall(t *testing.T, c *client.Client, name string, steps int) *client.Session {
	s := create(t, c, name, &client.State{
		Rule: optimizer.HeavyBall, Groups: []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}},
		Parameters: client.Tensors{"x": client.NewTensor([]float64{4})},
	})
	for range steps {
		x := s.Probe()["x"].Float64s()[0]
		_, err := s.Step(t.Context(), s.Probe(), client.WithMetric("loss", x*x/2))
		require.NoError(t, err)
	}
	return s
}

// cli runs the binary, with flags that say which server or directory to work on.
type cli struct {
	t     *testing.T
	flags []string
	stdin io.Reader
}

func through(t *testing.T, p *servertest.Process) cli {
	return cli{t: t, flags: []string{"--server", p.Address}}
}

func offline(t *testing.T, data string) cli { return cli{t: t, flags: []string{"--data", data}} }

func (c cli) run(args ...string) (stdout, stderr string, code int) {
	c.t.Helper()
	var out, errs bytes.Buffer
	cmd := servertest.Command(c.t, append(args, c.flags...)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = c.stdin, &out, &errs
	err := cmd.Run()
	require.NotNil(c.t, cmd.ProcessState, err)
	return out.String(), errs.String(), cmd.ProcessState.ExitCode()
}

func (c cli) ok(args ...string) string {
	c.t.Helper()
	stdout, stderr, code := c.run(args...)
	require.Zero(c.t, code, "optstate %v: %s", args, stderr)
	assert.Empty(c.t, stderr)
	return stdout
}

// table returns the output with single spaces between its columns.
func (c cli) table(args ...string) string {
	c.t.Helper()
	var squeezed strings.Builder
	for line := range strings.Lines(c.ok(args...)) {
		squeezed.WriteString(strings.Join(strings.Fields(line), " ") + "\n")
	}
	return squeezed.String()
}

// json returns what lies at a path of keys and indices in the command's JSON.
func (c cli) json(args []string, path ...any) (value any) {
	c.t.Helper()
	require.NoError(c.t, json.Unmarshal([]byte(c.ok(append(args, "--json")...)), &value))
	for _, key := range path {
		if index, ok := key.(int); ok {
			value = value.([]any)[index]
		} else {
			value = value.(map[string]any)[key.(string)]
		}
	}
	return value
}

func (c cli) fails(code int, message string, args ...string) {
	c.t.Helper()
	_, stderr, got := c.run(args...)
	assert.Equal(c.t, code, got, "optstate %v: %s", args, stderr)
	assert.Contains(c.t, stderr, message, "optstate %v", args)
}

var words = strings.Fields
