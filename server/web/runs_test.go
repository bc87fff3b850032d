package web

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
)

func TestTheListNamesForksAndComesInPages(t *testing.T) {
	s := newSite(t)
	parent := s.create("a")
	s.train(parent, 3)
	_, err := parent.Fork(t.Context(), "b", client.ForkOptions{At: client.AtStep(2)})
	require.NoError(t, err)

	listed := getJSON[sessionPage](s, "/api/sessions").Sessions
	require.Len(t, listed, 2)
	a, b := listed[0], listed[1]
	assert.Equal(t, []any{"a", "momentum", uint64(3), ""}, []any{a.Name, a.Rule, a.Step, a.Parent})
	assert.Equal(t, []any{"b", uint64(2), "a", a.ID}, []any{b.Name, b.ParentStep, b.Parent, b.ParentID})
	assert.NotEqual(t, a.ID, b.ID)
	assert.Equal(t, listed[1:], getJSON[sessionPage](s, "/api/sessions?page=a").Sessions)
}

func TestCurvesHoldEachStepsOwnValues(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	s.train(run, 2)
	s.train(run, 1, client.WithLR(0.25), client.WithMetric("lr", 7))

	all := []uint64{1, 2, 3}
	assert.Equal(t, []line{
		{Name: "lr", From: 1, Steps: all, Values: numbers{0.5, 0.5, 0.25}},
		{Name: "gradient_norm", From: 1, Steps: all, Values: numbers{1, 1, 1}},
		{Name: "velocity_norm", From: 1, Steps: all, Values: numbers{1, 1.5, 1.75}},
		{Name: "displacement_norm", From: 1, Steps: all, Values: numbers{0.5, 0.75, 0.4375}},
		{Name: "loss", Metric: true, From: 1, Steps: all, Values: numbers{1, 2, 3}},
		{Name: "lr", Metric: true, From: 3, Steps: []uint64{3}, Values: numbers{7}},
	}, getJSON[curves](s, "/api/sessions/run/curve").Series)
	assert.Equal(t, []uint64{2}, getJSON[curves](s, "/api/sessions/run/curve?first=2&last=2").Series[0].Steps)
}

func TestValuesThatAreNotFiniteStayValidJSONAndFormStretches(t *testing.T) {
	s := newSite(t)
	s.record(s.create("run"), math.NaN(), math.Inf(1), 1e300, math.Inf(-1))
	loss := getJSON[struct {
		Series []struct{ Values, Broken []any }
	}](s, "/api/sessions/run/curve").Series[4]
	assert.Equal(t, []any{"NaN", "Infinity", 1e300, "-Infinity"}, loss.Values)
	assert.Equal(t, "[[1 2] [4 4]]", fmt.Sprint(loss.Broken))
}

func TestALongCurveComesInFewPointsThatKeepItsExtremes(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	s.train(run, 700)
	s.record(run, 1e9)
	s.train(run, 600)

	loss := getJSON[curves](s, "/api/sessions/run/curve").Series[4]
	assert.LessOrEqual(t, len(loss.Steps), chartPoints)
	assert.Equal(t, []float64{1, 1e9}, []float64{slices.Min(loss.Min), slices.Max(loss.Max)})
	assert.Equal(t, 1301.0, loss.Values[len(loss.Values)-1])
}

func TestBadRequestsAboutSessions(t *testing.T) {
	s := newSite(t)
	s.create("run")
	for path, want := range map[string]struct {
		status  int
		message string
	}{
		"absent":                 {http.StatusNotFound, "absent"},
		"absent/curve":           {http.StatusNotFound, "absent"},
		"absent/tensors":         {http.StatusNotFound, "absent"},
		"a%2Fb":                  {http.StatusBadRequest, "a/b"},
		"%FF":                    {http.StatusBadRequest, "name"},
		strings.Repeat("a", 200): {http.StatusBadRequest, "120"},
		"run/curve?first=-1":     {http.StatusBadRequest, "step number"},
	} {
		got := s.send(http.MethodGet, "/api/sessions/"+path)
		assert.Equal(t, want.status, got.status, path)
		assert.Contains(t, got.body, want.message, path)
	}
}
