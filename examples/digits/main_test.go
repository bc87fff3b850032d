package main

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets the test binary stand in for the program, which runs itself again as the server.
func TestMain(m *testing.M) {
	if os.Getenv("DIGITS_RUN_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func TestKilledRunEndsWithTheSameBits(t *testing.T) {
	temporary := t.TempDir()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), "DIGITS_RUN_MAIN=1", "TMPDIR="+temporary)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)

	rows := regexp.MustCompile(`(?m)^\w+ +([\d.]+)% +(\S+) +([0-9a-f]+)$`).FindAllStringSubmatch(string(output), -1)
	require.Len(t, rows, 3, "%s", output)
	steady, killed, forgetful := rows[0][1:], rows[1][1:], rows[2][1:]
	accuracy, err := strconv.ParseFloat(steady[0], 64)
	require.NoError(t, err)
	assert.Greater(t, accuracy, 94.0)
	assert.Equal(t, steady, killed)
	assert.NotEqual(t, "0", forgetful[1])
	left, err := os.ReadDir(temporary)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestGradientMatchesFiniteDifferences(t *testing.T) {
	training, _, err := loadDigits()
	require.NoError(t, err)
	n, digits := randomNetwork(), batch(training, 0)
	gradient, _ := n.gradient(digits)
	const h = 1e-3
	for name, tensor := range n.tensors() {
		for values, i := tensor.Float32s(), 3; i < len(values); i += 101 {
			original := values[i]
			values[i] = original + h
			_, above := n.gradient(digits)
			values[i] = original - h
			_, below := n.gradient(digits)
			values[i] = original
			assert.InDelta(t, (above-below)/(2*h), gradient.tensors()[name].Float32s()[i], 2e-3, "%s[%d]", name, i)
		}
	}
}
