package web

import (
	"fmt"
	"maps"
	"math"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
)

const allRules = "rule=momentum&rule=heavy-ball&rule=nesterov&rule=descent"

// tracePath asks for the canonical run, but for what changes names.
func tracePath(changes string) string {
	query, _ := url.ParseQuery("rule=momentum&lr=1/4&momentum=0.8&steps=4&start=2&start=1&velocity=0&velocity=0&curvature=1&curvature=4&center=0&center=0")
	changed, _ := url.ParseQuery(changes)
	maps.Copy(query, changed)
	return "/api/trace?" + query.Encode()
}

func runsOf(s *site, changes string) []tracedRun { return getJSON[traced](s, tracePath(changes)).Runs }

func TestTheCanonicalSecondStep(t *testing.T) {
	run := runsOf(newSite(t), "")[0]
	exact := run.Exact[2]
	assert.Equal(t, "[-2/5 -4/5] [3/2 0/1] [31/10 16/5] [-31/40 -4/5] [29/40 -4/5] [4937/3200]",
		fmt.Sprint(exact.Carry, exact.Gradient, exact.V, exact.Displacement, exact.X, exact.Loss))
	assert.InDeltaSlice(t, []float64{0.725, -0.8}, run.Frames[2].X, 1e-15)
	assert.InDeltaSlice(t, []float64{-0.4, -0.8}, run.Frames[2].Carry, 1e-15)
	assert.InDeltaSlice(t, []float64{-0.375, 0}, run.Frames[2].GradientTerm, 1e-15)
}

func TestRulesSideBySide(t *testing.T) {
	want := map[string][]float64{
		"momentum": {4, 2, 0, -1, -1}, "heavy-ball": {4, 2, 0, -1, -1}, "nesterov": {4, 2, 0.5, -0.125, -0.21875}, "descent": {4, 2, 1, 0.5, 0.25},
	}
	got := map[string][]float64{}
	for _, run := range runsOf(newSite(t), allRules+"&lr=1/2&momentum=1/2&start=4&start=2") {
		for _, f := range run.Frames {
			got[run.Rule] = append(got[run.Rule], f.X[0])
		}
	}
	assert.Equal(t, want, got)
}

func TestTheArrowsAddUpAndAgreeWithTheFractions(t *testing.T) {
	for _, run := range runsOf(newSite(t), allRules+"&steps=20&lr=0.3&velocity=1&velocity=-2&center=1/3&center=-1") {
		require.Len(t, run.Exact, 21)
		for k := 1; k <= 20; k++ {
			for j, f := 0, run.Frames[k]; j < 2; j++ {
				displacement, _ := run.Exact[k].Displacement[j].Float64()
				carry, _ := run.Exact[k].Carry[j].Float64()
				assert.InDelta(t, displacement, f.Carry[j]+f.GradientTerm[j], 1e-12, run.Rule)
				assert.InDelta(t, displacement, f.Displacement[j], 1e-12, run.Rule)
				assert.InDelta(t, carry, f.Carry[j], 1e-12, run.Rule)
			}
		}
	}
}

func TestVerdicts(t *testing.T) {
	s := newSite(t)
	// With curvature 4 and β = 0.8, momentum is stable below η = 2(1 + β)/4, and Nesterov below that over 1 + 2β.
	for changes, want := range map[string]string{
		"lr=0.89": "converges", "lr=0.9": "edge", "lr=0.91": "diverges", "curvature=1&curvature=0": "flat",
		"rule=nesterov&lr=0.34": "converges", "rule=nesterov&lr=9/26": "edge", "rule=nesterov&lr=0.35": "diverges",
		"rule=descent&lr=0.5": "edge",
	} {
		assert.Equal(t, want, runsOf(s, changes)[0].Stability[1].Verdict, changes)
	}
	assert.InDelta(t, math.Sqrt(0.8), runsOf(s, "")[0].Stability[0].Radius, 1e-15)
}

func TestARunThatOverflowsKeepsItsEarlierSteps(t *testing.T) {
	// y is (1 − 4·10⁶)ᵏ, so 2y² first passes 1.8·10³⁰⁸ at k = 24.
	run := runsOf(newSite(t), "rule=descent&lr=1e6&steps=200")[0]
	assert.Equal(t, 24, run.Overflow)
	assert.Len(t, run.Frames, 24)
}

// heaviestTrace has as many steps, and numbers as long, as a request may.
func heaviestTrace(digits int) string {
	long := func(seed string) string { return "0." + strings.Repeat(seed, 24)[:digits] }
	return fmt.Sprintf("%s&steps=%d&lr=%s&momentum=%s&curvature=%s&curvature=%s&start=%[7]s&start=%[7]s&center=%[8]s&center=%[8]s",
		allRules, maxTraceSteps, long("1"), long("97"), long("3"), long("7"), "1/"+strings.Repeat("7", 46), "1/"+strings.Repeat("3", 45)+"1")
}

func TestTheSizeOfATraceIsBounded(t *testing.T) {
	s := newSite(t)
	for _, digits := range []int{1, 2, 6, 24} {
		assert.Less(t, len(s.send(http.MethodGet, tracePath(heaviestTrace(digits))).body), 3<<20)
		for _, run := range runsOf(s, heaviestTrace(digits)) {
			assert.Len(t, run.Frames, maxTraceSteps+1)
			assert.Greater(t, len(run.Exact), 3, "the first steps are always exact")
		}
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	s := newSite(t)
	for changes, want := range map[string]string{
		"rule=adam":                          "rule is",
		"rule=nesterov&rule=nesterov":        "rule is",
		"steps=201":                          "steps is",
		"steps=0":                            "steps is",
		"steps=1.5":                          "steps is",
		"lr=0":                               "lr is",
		"lr=":                                "lr:",
		"lr=0,5":                             "lr:",
		"lr=1/0":                             "lr:",
		"lr=1e-999":                          "lr has too many digits",
		"lr=" + strings.Repeat("1", 100_000): "lr:",
		"momentum=1":                         "momentum is",
		"rule=descent&momentum=-1":           "momentum is",
		"start=1":                            "start has 1 values",
		"start=1&start=NaN":                  "start[1]:",
		"center=1e7&center=0":                "center[0] is",
		"curvature=1&curvature=-1":           "curvature[1] is",
	} {
		got := s.send(http.MethodGet, tracePath(changes))
		assert.Equal(t, http.StatusBadRequest, got.status, want)
		assert.Contains(t, got.body, `{"error":"`+want)
	}
}

func TestTheCommandPrintsTheSameRun(t *testing.T) {
	for _, run := range runsOf(newSite(t), allRules+"&lr=0.3&start=−2&start=1&velocity=-1/3&velocity=0") {
		output, err := servertest.Command(t, strings.Fields(run.Command)[1:]...).CombinedOutput()
		require.NoError(t, err, string(output))
		last := run.Exact[4].X
		assert.Contains(t, string(output), fmt.Sprintf("k=4 x=(%s,%s)", last[0].RatString(), last[1].RatString()))
	}
}
