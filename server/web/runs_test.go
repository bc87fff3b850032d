package web

import (
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
)

func stepsAfter(s *site, previous stepColumns) stepColumns {
	path := "/api/sessions/run/steps"
	if n := len(previous.Steps); n > 0 {
		path += fmt.Sprintf("?after=%.0f&timeline=%s", previous.Steps[n-1], previous.Timeline)
	}
	return getJSON[stepColumns](s, path)
}

func TestTheListNamesForksAndComesInPages(t *testing.T) {
	s := newSite(t)
	parent := s.create("a")
	s.train(parent, 3)
	_, err := parent.Fork(t.Context(), "b", client.ForkOptions{At: client.AtStep(2)})
	require.NoError(t, err)

	listed := getJSON[sessionPage](s, "/api/sessions").Sessions
	require.Len(t, listed, 2)
	assert.Equal(t, listedSession{Name: "a", Rule: "momentum", Step: 3, Updated: listed[0].Updated}, listed[0])
	assert.Equal(t, listedSession{Name: "b", Rule: "momentum", Step: 2, Updated: listed[1].Updated, Parent: "a", ParentStep: 2}, listed[1])
	assert.Equal(t, listed[1:], getJSON[sessionPage](s, "/api/sessions?page=a").Sessions)
}

func TestStepsComeAsColumns(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	s.train(run, 2)
	s.train(run, 1, client.WithLR(0.25), client.WithMetric("accuracy", 0.5))

	got := stepsAfter(s, stepColumns{})
	assert.Equal(t, numbers{1, 2, 3}, got.Steps)
	assert.Equal(t, numbers{0.5, 0.5, 0.25}, got.LR)
	assert.Equal(t, numbers{1, 1, 1}, got.Gradient)
	assert.Equal(t, numbers{1, 1.5, 1.75}, got.Velocity)
	assert.Equal(t, numbers{0.5, 0.75, 0.4375}, got.Displacement)
	assert.Equal(t, map[string]*metricColumn{"loss": {numbers{1, 2, 3}, numbers{1, 2, 3}}, "accuracy": {numbers{3}, numbers{0.5}}}, got.Metrics)
	assert.False(t, got.More)
}

func TestMetricsThatAreNotFiniteStayValidJSON(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	for _, loss := range []float64{math.NaN(), math.Inf(1), math.Inf(-1), 1e300} {
		s.train(run, 1, client.WithMetric("loss", loss))
	}
	got := getJSON[struct {
		Metrics map[string]struct{ Values []any }
	}](s, "/api/sessions/run/steps")
	assert.Equal(t, []any{"NaN", "Infinity", "-Infinity", 1e300}, got.Metrics["loss"].Values)
}

func TestALongHistoryComesWholeInBoundedAnswers(t *testing.T) {
	s := newSite(t)
	// The largest summaries there are, so that ListSteps cuts its pages by size.
	var metrics []client.StepOption
	for i := range 63 {
		metrics = append(metrics, client.WithMetric(fmt.Sprintf("%0128d", i), 1))
	}
	const steps = 1200
	s.train(s.create("run"), steps, metrics...)

	var losses numbers
	answers := 0
	for got := (stepColumns{More: true}); got.More; answers++ {
		got = stepsAfter(s, got)
		require.False(t, got.Restart)
		losses = append(losses, got.Metrics["loss"].Values...)
	}
	assert.Equal(t, 2, answers)
	require.Len(t, losses, steps)
	for i, loss := range losses {
		require.Equal(t, float64(i+1), loss)
	}
}

func TestStepsContinueOnlyFromTheSameHistory(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*site, *client.Session) error
		next   numbers // nil for a restart
	}{
		"more steps": {func(s *site, run *client.Session) error { s.train(run, 2); return nil }, numbers{6, 7}},
		"nothing":    {func(*site, *client.Session) error { return nil }, numbers{}},
		"new parameters": {func(s *site, run *client.Session) error {
			_, err := run.Amend(t.Context(), client.WithParameters(unitGradient))
			s.train(run, 1)
			return err
		}, numbers{6}},
		"a rewind": {func(_ *site, run *client.Session) error { return run.Rewind(t.Context(), client.AtStep(2)) }, nil},
		"a rewind that has caught up": {func(s *site, run *client.Session) error {
			err := run.Rewind(t.Context(), client.AtStep(2))
			s.train(run, 4)
			return err
		}, nil},
		"another session of the name": {func(s *site, run *client.Session) error {
			err := run.Delete(t.Context())
			s.train(s.create("run"), 6)
			return err
		}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			run := s.create("run")
			s.train(run, 5)
			before := stepsAfter(s, stepColumns{})
			require.NoError(t, c.change(s, run))
			after := stepsAfter(s, before)
			assert.Equal(t, c.next == nil, after.Restart)
			assert.ElementsMatch(t, c.next, after.Steps)
		})
	}
}

func TestOnlyTheLastRoundsNameTheirWorkers(t *testing.T) {
	s := newSite(t)
	worker := s.create("run", client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 1}}), client.AsWorker("a"))
	s.train(worker, shownRounds+5, client.WithWeight(3))
	rounds := stepsAfter(s, stepColumns{}).Rounds
	require.Len(t, rounds, shownRounds)
	assert.Equal(t, closedRound{Step: 6, Weights: map[string]float64{"a": 3}}, rounds[0])
}

func TestBadRequestsAboutSessions(t *testing.T) {
	s := newSite(t)
	s.create("run")
	for path, want := range map[string]struct {
		status  int
		message string
	}{
		"absent":                 {http.StatusNotFound, "absent"},
		"absent/steps":           {http.StatusNotFound, "absent"},
		"absent/tensors":         {http.StatusNotFound, "absent"},
		"a%2Fb":                  {http.StatusBadRequest, "a/b"},
		"%FF":                    {http.StatusBadRequest, "name"},
		strings.Repeat("a", 200): {http.StatusBadRequest, "120"},
		"run/steps?after=-1":     {http.StatusBadRequest, "step number"},
	} {
		got := s.send(http.MethodGet, "/api/sessions/"+path)
		assert.Equal(t, want.status, got.status, path)
		assert.Contains(t, got.body, want.message, path)
	}
}
