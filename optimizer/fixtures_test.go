package optimizer_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/optimizer"
)

// fixture is one line that testdata/generate.py wrote.
type fixture struct {
	Source, Dtype string
	Rule          optimizer.Rule
	Length, Steps int
	Changes       map[int]json.RawMessage
	SHA256        map[string]string
	Values        map[string][]float64
}

func TestRulesMatchOtherLibraries(t *testing.T) {
	data, err := os.ReadFile("testdata/fixtures.jsonl")
	require.NoError(t, err)
	var covered []optimizer.Rule
	for i, line := range slices.Collect(bytes.Lines(data)) {
		var f fixture
		require.NoError(t, json.Unmarshal(line, &f))
		covered = append(covered, f.Rule)
		t.Run(fmt.Sprintf("line %d %s %s %s", i+1, f.Source, f.Rule, f.Dtype), func(t *testing.T) {
			if f.Dtype == "float32" {
				replay[float32](t, f, 1e-6)
			} else {
				replay[float64](t, f, 2e-15)
			}
		})
	}
	assert.Subset(t, covered, optimizer.Rules())
}

func replay[T optimizer.Float](t *testing.T, f fixture, tolerance float64) {
	h := f.Rule.Defaults()
	require.NoError(t, json.Unmarshal(f.Changes[0], &h))
	s := newState(t, f.Rule, h, series[T](0, f.Length))
	for k := range f.Steps {
		if change, ok := f.Changes[k]; ok {
			require.NoError(t, json.Unmarshal(change, &s.Hyperparameters))
		}
		gradient := series[T](k+1, f.Length)
		if f.Source == "flwr" || f.Rule == optimizer.Nesterov {
			for i, at := range s.Probe() {
				gradient[i] = at - gradient[i]
			}
		}
		step(t, s, gradient)
	}

	for name, got := range map[string][]T{
		"Parameters": s.Parameters, "Velocity": s.Velocity, "SecondMoment": s.SecondMoment,
		"MaxSecondMoment": s.MaxSecondMoment,
		"MeanGradient":    s.MeanGradient,
	} {
		if want, ok := f.SHA256[name]; ok {
			assert.Equal(t, want, digest(t, got), name)
			continue
		}
		require.Len(t, got, len(f.Values[name]), name)
		for i, want := range f.Values[name] {
			assert.InDelta(t, want, got[i], tolerance*max(1, want, -want), "%s[%d]", name, i)
		}
	}
}

func series[T optimizer.Float](stream, length int) []T {
	values := make([]T, length)
	for i := range values {
		z := (uint64(i) + uint64(stream)<<32 + 1) * 0x9E3779B97F4A7C15
		z = (z ^ z>>30) * 0xBF58476D1CE4E5B9
		values[i] = T(float64(int64(z)>>11) / (1 << 52))
	}
	return values
}

func digest[T optimizer.Float](t *testing.T, arrays ...[]T) string {
	hash := sha256.New()
	for _, values := range arrays {
		require.NoError(t, binary.Write(hash, binary.LittleEndian, values))
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}
