package web

import (
	"net/http"
	"strconv"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// An answer ends with the ListSteps page that takes it past this many numbers.
	maxNumbersPerAnswer = 100_000
	// shownRounds is how many of an answer's last steps come with their contributors.
	shownRounds = 40
)

// stepColumns is a stretch of a session's history, in the columns that charts take.
type stepColumns struct {
	// Restart says that the step to continue from is no longer in the history, so what the visitor has is void.
	Restart bool `json:"restart"`
	// More says that later steps may be waiting.
	More bool `json:"more"`
	// Timeline is that of the last step, to send with the next request.
	Timeline string `json:"timeline"`

	Steps        numbers `json:"steps"`
	Times        numbers `json:"times"` // milliseconds since 1970
	LR           numbers `json:"lr"`
	Gradient     numbers `json:"gradient"`
	Velocity     numbers `json:"velocity"`
	Displacement numbers `json:"displacement"`
	// Metrics have steps of their own, since a step may record any of them.
	Metrics map[string]*metricColumn `json:"metrics"`
	Rounds  []closedRound            `json:"rounds"`

	count int
}

type metricColumn struct {
	Steps  numbers `json:"steps"`
	Values numbers `json:"values"`
}

type closedRound struct {
	Step    uint64             `json:"step"`
	Weights map[string]float64 `json:"weights"`
}

// listSteps returns the steps above "after". With "timeline", that of the step numbered "after", it also checks
// that they continue from that very step. The session's own timeline would not tell: an amendment renews it and
// leaves the history alone, and a rewind may come between any two calls.
func (p *page) listSteps(r *http.Request) (any, error) {
	query := r.URL.Query()
	after, err := strconv.ParseUint(query.Get("after"), 10, 64)
	if err != nil && query.Has("after") {
		return nil, invalid("after is %.32q, but must be a step number", query.Get("after"))
	}
	columns := &stepColumns{Timeline: query.Get("timeline"), Metrics: map[string]*metricColumn{}, Rounds: []closedRound{}, More: true}
	for columns.More && columns.count < maxNumbersPerAnswer {
		request := &pb.ListStepsRequest{Session: sessionName(r), After: new(after)}
		continuing := columns.Timeline != "" && after > 0
		if continuing {
			request.After = new(after - 1)
		}
		listed, err := p.Client.ListSteps(r.Context(), request, anySize)
		if err != nil {
			return nil, err
		}
		steps := listed.GetSteps()
		if continuing {
			if len(steps) == 0 || steps[0].GetPosition().GetStep() != after || steps[0].GetPosition().GetTimeline() != columns.Timeline {
				return &stepColumns{Restart: true}, nil
			}
			steps = steps[1:]
		}
		for _, step := range steps {
			columns.add(step)
			after = step.GetPosition().GetStep()
		}
		// A short page is the end, or was cut by its size. Either way the visitor's next poll goes on from it.
		columns.More = len(steps) >= fewSteps
	}
	return columns, nil
}

// fewSteps is fewer than ListSteps returns of the largest summaries. Waiting for an empty page instead would
// chase a fast run forever.
const fewSteps = 16

func (c *stepColumns) add(summary *pb.StepSummary) {
	step := summary.GetPosition().GetStep()
	c.Timeline = summary.GetPosition().GetTimeline()
	c.Steps = append(c.Steps, float64(step))
	c.Times = append(c.Times, float64(summary.GetTime().AsTime().UnixMilli()))
	c.LR = append(c.LR, summary.GetLr())
	c.Gradient = append(c.Gradient, summary.GetGradientNorm())
	c.Velocity = append(c.Velocity, summary.GetVelocityNorm())
	c.Displacement = append(c.Displacement, summary.GetDisplacementNorm())
	for name, value := range summary.GetMetrics() {
		column := c.Metrics[name]
		if column == nil {
			column = &metricColumn{}
			c.Metrics[name] = column
		}
		column.Steps, column.Values = append(column.Steps, float64(step)), append(column.Values, value)
	}
	c.count += 6 + 2*len(summary.GetMetrics()) + len(summary.GetContributors())
	if len(summary.GetContributors()) > 0 {
		round := closedRound{Step: step, Weights: map[string]float64{}}
		for _, contributor := range summary.GetContributors() {
			round.Weights[contributor.GetWorker()] = contributor.GetWeight()
		}
		c.Rounds = append(c.Rounds[max(0, len(c.Rounds)+1-shownRounds):], round)
	}
}
