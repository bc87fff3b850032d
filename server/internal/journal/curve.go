package journal

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

const (
	defaultBuckets = 1024
	maxBuckets     = 4096
	// maxAllBuckets and maxCurves bound an answer, and the memory that it takes to make one.
	maxAllBuckets = 20_000
	maxCurves     = 256
)

// Curves sums up each number over a range of steps, in buckets.
func (j Journal) Curves(
	ctx context.Context, objects store.Objects, request *pb.GetCurveRequest,
) (*pb.GetCurveResponse, error) {
	if err := checkCurveRequest(request); err != nil {
		return nil, err
	}
	first, last := j.Range()
	first = max(first, request.GetFirst())
	if request.Last != nil {
		last = min(last, request.GetLast())
	}
	c := newChart(request.GetMetrics())
	for first < last && last>>c.shift-first>>c.shift >= uint64(cmp.Or(request.GetBuckets(), defaultBuckets)) {
		c.shift++
	}
	if err := j.Scan(ctx, objects, first, last, c.add); err != nil {
		return nil, err
	}
	return c.finish(), nil
}

func checkCurveRequest(request *pb.GetCurveRequest) error {
	switch {
	case request.GetBuckets() > maxBuckets:
		return fault.Limit("%d buckets were asked for, and the limit is %d", request.GetBuckets(), maxBuckets)
	case len(request.GetMetrics()) > maxCurves:
		return fault.Limit("%d metrics were asked for, and the limit is %d", len(request.GetMetrics()), maxCurves)
	case request.Last != nil && request.GetFirst() > request.GetLast():
		return fault.Invalid("the range begins at step %d, after its end at step %d", request.GetFirst(),
			request.GetLast())
	}
	return nil
}

// chart is the curves of an answer while they are being made.
type chart struct {
	// A bucket spans 1<<shift steps.
	shift   uint
	builtIn [4]curve
	metrics map[string]*curve
	// closed says that metrics holds all that are wanted.
	closed, moreMetrics bool
	buckets             int
}

func newChart(metrics []string) *chart {
	c := &chart{metrics: map[string]*curve{}, closed: len(metrics) > 0}
	for i, name := range []string{"lr", "gradient_norm", "velocity_norm", "displacement_norm"} {
		c.builtIn[i].name = name
	}
	for _, name := range metrics {
		c.metrics[name] = &curve{name: name}
	}
	return c
}

func (c *chart) add(row *Row) bool {
	if row.HasNorms {
		c.set(&c.builtIn[0], row.Step, row.LR)
		for i, norm := range row.Norms {
			c.set(&c.builtIn[i+1], row.Step, norm)
		}
	}
	for _, metric := range row.Metrics {
		if found := c.curveOf(metric.Name); found != nil {
			c.set(found, row.Step, metric.Value)
		}
	}
	c.fit()
	return true
}

// curveOf returns nil for a metric that is left out.
func (c *chart) curveOf(metric string) *curve {
	found := c.metrics[metric]
	switch {
	case found != nil || c.closed:
	case len(c.metrics) == maxCurves:
		c.moreMetrics = true
	default:
		found = &curve{name: metric}
		c.metrics[metric] = found
	}
	return found
}

// set holds a value back until the next step's, since a later row of its own step replaces it.
func (c *chart) set(to *curve, step uint64, value float64) {
	if to.step != step {
		c.flush(to)
	}
	to.step, to.value, to.pending = step, value, true
}

func (c *chart) flush(to *curve) {
	if !to.pending {
		return
	}
	to.pending = false
	if n := len(to.buckets); n == 0 || to.buckets[n-1].firstStep>>c.shift != to.step>>c.shift {
		to.buckets = append(to.buckets, bucket{firstStep: to.step, min: math.Inf(1), max: math.Inf(-1)})
		c.buckets++
	}
	to.buckets[len(to.buckets)-1].add(to.step, to.value)
}

func (c *chart) all() []*curve {
	all := []*curve{&c.builtIn[0], &c.builtIn[1], &c.builtIn[2], &c.builtIn[3]}
	for _, name := range slices.Sorted(maps.Keys(c.metrics)) {
		all = append(all, c.metrics[name])
	}
	return all
}

// fit widens the buckets until they are few enough.
func (c *chart) fit() {
	for c.buckets > maxAllBuckets {
		c.shift++
		c.buckets = 0
		for _, each := range c.all() {
			each.widen(c.shift)
			c.buckets += len(each.buckets)
		}
	}
}

func (c *chart) finish() *pb.GetCurveResponse {
	all := c.all()
	for _, each := range all {
		c.flush(each)
	}
	c.fit()
	response := &pb.GetCurveResponse{BucketSteps: 1 << c.shift, MoreMetrics: c.moreMetrics}
	for i, each := range all {
		if len(each.buckets) > 0 {
			response.Curves = append(response.Curves, each.describe(i >= len(c.builtIn)))
		}
	}
	return response
}

type curve struct {
	name    string
	buckets []bucket
	// The latest value is in no bucket while it is pending.
	step    uint64
	value   float64
	pending bool
}

func (c *curve) widen(shift uint) {
	wider := c.buckets[:0]
	for _, b := range c.buckets {
		if n := len(wider); n > 0 && wider[n-1].firstStep>>shift == b.firstStep>>shift {
			wider[n-1].merge(b)
		} else {
			wider = append(wider, b)
		}
	}
	c.buckets = wider
}

func (c *curve) describe(metric bool) *pb.Curve {
	out := &pb.Curve{Name: c.name, Metric: metric}
	for _, b := range c.buckets {
		if b.finite == 0 {
			b.min, b.max, b.mean = math.NaN(), math.NaN(), math.NaN()
		}
		out.FirstSteps, out.LastSteps = append(out.FirstSteps, b.firstStep), append(out.LastSteps, b.lastStep)
		out.Min, out.Max = append(out.Min, b.min), append(out.Max, b.max)
		out.Mean, out.Last = append(out.Mean, b.mean), append(out.Last, b.last)
		if b.notFinite > 0 {
			out.NotFinite = append(out.NotFinite, &pb.NotFinite{FirstStep: b.firstNotFinite, Count: b.notFinite})
		}
	}
	return out
}

type bucket struct {
	firstStep, lastStep       uint64
	min, max, mean, last      float64
	finite                    uint64
	notFinite, firstNotFinite uint64
}

func (b *bucket) add(step uint64, value float64) {
	one := bucket{lastStep: step, last: value, min: value, max: value, mean: value, finite: 1}
	if math.IsNaN(value) || math.IsInf(value, 0) {
		one = bucket{lastStep: step, last: value, notFinite: 1, firstNotFinite: step}
	}
	b.merge(one)
}

// merge takes in a bucket of later steps.
func (b *bucket) merge(later bucket) {
	b.lastStep, b.last = later.lastStep, later.last
	if b.notFinite == 0 {
		b.firstNotFinite = later.firstNotFinite
	}
	b.notFinite += later.notFinite
	if later.finite == 0 {
		return
	}
	b.finite += later.finite
	b.min, b.max = min(b.min, later.min), max(b.max, later.max)
	// Not a sum, which the values of a run that blows up would overflow.
	share := float64(later.finite) / float64(b.finite)
	b.mean = min(max(b.mean*(1-share)+later.mean*share, b.min), b.max)
}
