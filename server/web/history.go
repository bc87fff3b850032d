package web

import (
	"math"
	"net/http"
	"strconv"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// chartPoints is about one for every two pixels of the widest chart.
	chartPoints = 600
	// recentSteps is enough for the pace, and for each worker's row of rounds.
	recentSteps = 40
)

type curves struct {
	Series []line `json:"series"`
}

// line is a curve as charts take it. Each point is one step and its own value, and stands for the steps before it.
type line struct {
	Name   string `json:"name"`
	Metric bool   `json:"metric"`
	// From is the first step that has a value.
	From   uint64   `json:"from"`
	Steps  []uint64 `json:"steps"`
	Values numbers  `json:"values"`
	// Mean, Min and Max are left out if each point stands for one step.
	Mean numbers `json:"mean,omitempty"`
	Min  numbers `json:"min,omitempty"`
	Max  numbers `json:"max,omitempty"`
	// Broken holds the first and last step of each stretch whose values are not finite.
	Broken [][2]uint64 `json:"broken,omitempty"`
}

// getCurves returns every curve of a session, over the steps from "first" to "last".
func (p *page) getCurves(r *http.Request) (any, error) {
	first, err := stepIn(r, "first")
	if err != nil {
		return nil, err
	}
	last, err := stepIn(r, "last")
	if err != nil {
		return nil, err
	}
	request := &pb.GetCurveRequest{Session: sessionName(r), First: first, Last: last, Buckets: chartPoints}
	found, err := p.Client.GetCurve(r.Context(), request)
	result := curves{Series: []line{}}
	for _, curve := range found.GetCurves() {
		if len(curve.GetLastSteps()) > 0 {
			result.Series = append(result.Series, lineOf(curve, found.GetBucketSteps()))
		}
	}
	return result, err
}

func stepIn(r *http.Request, name string) (*uint64, error) {
	if !r.URL.Query().Has(name) {
		return nil, nil
	}
	text := r.URL.Query().Get(name)
	step, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return nil, invalid("%s is %.32q, but must be a step number", name, text)
	}
	return &step, nil
}

func lineOf(curve *pb.Curve, bucketSteps uint64) line {
	l := line{
		Name: curve.GetName(), Metric: curve.GetMetric(), From: curve.GetFirstSteps()[0],
		Steps: curve.GetLastSteps(), Values: curve.GetLast(), Broken: brokenStretches(curve),
	}
	if bucketSteps > 1 {
		l.Mean, l.Min, l.Max = curve.GetMean(), curve.GetMin(), curve.GetMax()
	}
	return l
}

// brokenStretches joins the buckets through which values stay not finite.
func brokenStretches(curve *pb.Curve) (stretches [][2]uint64) {
	firsts, lasts, bucket := curve.GetFirstSteps(), curve.GetLastSteps(), 0
	for _, broken := range curve.GetNotFinite() {
		first := broken.GetFirstStep()
		for lasts[bucket] < first {
			bucket++
		}
		last := first + broken.GetCount() - 1
		if value := curve.GetLast()[bucket]; math.IsNaN(value) || math.IsInf(value, 0) {
			last = lasts[bucket]
		}
		n := len(stretches)
		if n > 0 && first == firsts[bucket] && stretches[n-1][1] == lasts[bucket-1] {
			stretches[n-1][1] = last
		} else {
			stretches = append(stretches, [2]uint64{first, last})
		}
	}
	return stretches
}

func (p *page) listRecentSteps(r *http.Request) (any, error) {
	return p.Client.ListSteps(r.Context(), &pb.ListStepsRequest{Session: sessionName(r), Limit: recentSteps}, anySize)
}

func (p *page) listWorkers(r *http.Request) (any, error) {
	return p.Client.ListWorkers(r.Context(), &pb.ListWorkersRequest{Session: sessionName(r)}, anySize)
}
