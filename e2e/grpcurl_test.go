package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// A client with no code of ours, only reflection and JSON, moves a run between two servers.
func TestGrpcurlMovesARun(t *testing.T) {
	locate := exec.CommandContext(t.Context(), "go", "tool", "-modfile=tools/go.mod", "-n", "grpcurl")
	locate.Dir = servertest.Root()
	path, err := locate.Output()
	require.NoError(t, err)
	// call returns the fields of all the answers, merged.
	call := func(p *servertest.Process, method, request string) map[string]json.RawMessage {
		output, err := exec.CommandContext(t.Context(), strings.TrimSpace(string(path)),
			"-plaintext", "-d", request, p.Address, "optstate.v1.OptimizerService/"+method).CombinedOutput()
		require.NoError(t, err, "%s", output)
		fields := map[string]json.RawMessage{}
		for answers := json.NewDecoder(bytes.NewReader(output)); answers.More(); {
			require.NoError(t, answers.Decode(&fields))
		}
		return fields
	}
	slots := func(encoded json.RawMessage) map[string][]float64 {
		var chunks []struct {
			Slot   string
			Values []float64
		}
		require.NoError(t, json.Unmarshal(encoded, &chunks))
		values := map[string][]float64{}
		for _, chunk := range chunks {
			values[chunk.Slot] = chunk.Values
		}
		return values
	}
	local, err := optimizer.New(optimizer.Nesterov, optimizer.Hyperparameters{LR: 0.1, Momentum: 0.9}, []float64{4, 1.0 / 3})
	require.NoError(t, err)
	step := func(servers ...*servertest.Process) {
		gradient, err := json.Marshal(local.Probe())
		require.NoError(t, err)
		request := fmt.Sprintf(`{"header": {"session": "run", "step": %d, "reply_format": {"values": true}},
			"chunks": [{"tensor": "x", "values": %s}]}`, local.Updates, gradient)
		_, err = local.Step(local.Probe())
		require.NoError(t, err)
		for _, p := range servers {
			assert.Equal(t, map[string][]float64{"SLOT_PARAMETERS": local.Parameters, "SLOT_PROBE": local.Probe()},
				slots(call(p, "Step", request)["chunks"]))
		}
	}

	first, second := servertest.StartProcess(t), servertest.StartProcess(t)
	call(first, "CreateSession", `{"session": "run", "state": {"rule": "nesterov", "groups": [{"lr": 0.1, "momentum": 0.9}],
		"tensors": [{"name": "x", "shape": [2]}], "chunks": [{"tensor": "x", "values": [4, 0.3333333333333333]}]}}`)
	step(first)
	step(first)

	state := call(first, "DownloadState", `{"session": "run", "format": {"values": true}}`)["state"]
	var fields map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(state, &fields))
	assert.Equal(t, local.Velocity, slots(fields["chunks"])["SLOT_VELOCITY"])
	call(second, "CreateSession", fmt.Sprintf(`{"session": "run", "state": %s}`, state))
	step(first, second)
	step(first, second)
	assert.Equal(t, through(t, first).ok("digest", "run"), through(t, second).ok("digest", "run"))
}
