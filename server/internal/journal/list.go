package journal

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/store"
)

const (
	maxListedSteps = 1000
	maxListedBytes = 2 << 20
)

// List returns a page of summaries, in which the rows of each step are merged.
func (j Journal) List(
	ctx context.Context, objects store.Objects, request *pb.ListStepsRequest,
) ([]*pb.StepSummary, error) {
	limit := int(min(cmp.Or(request.GetLimit(), maxListedSteps), maxListedSteps))
	var first uint64
	var err error
	switch {
	case request.After != nil:
		first = min(request.GetAfter(), math.MaxUint64-1) + 1
	case !request.GetFromStart():
		first, err = j.firstOfLatest(ctx, objects, limit)
	}
	if err != nil {
		return nil, err
	}
	var page []*pb.StepSummary
	bytes := 0
	err = j.Scan(ctx, objects, first, math.MaxUint64, func(row *Row) bool {
		summary := row.summary()
		bytes += proto.Size(summary)
		if n := len(page); n > 0 && page[n-1].GetPosition().GetStep() == row.Step {
			proto.Merge(page[n-1], &pb.StepSummary{Metrics: summary.GetMetrics()})
			return true
		}
		if len(page) == limit || len(page) > 0 && bytes > maxListedBytes {
			return false
		}
		page = append(page, summary)
		return true
	})
	return page, err
}

// firstOfLatest returns the step at which the latest so many begin. Saves leave gaps, so it counts them.
func (j Journal) firstOfLatest(ctx context.Context, objects store.Objects, count int) (uint64, error) {
	oldest, newest := j.Range()
	for span := uint64(count); ; span *= 4 {
		from := newest - min(newest, span-1)
		var steps []uint64
		err := j.Scan(ctx, objects, from, newest, func(row *Row) bool {
			steps = append(steps, row.Step)
			return true
		})
		steps = slices.Compact(steps)
		if len(steps) >= count {
			return steps[len(steps)-count], err
		} else if err != nil || from <= oldest {
			return from, err
		}
	}
}

// Complete returns the summary of which a receipt holds the brief form, or that form if the row cannot be read.
func (j Journal) Complete(ctx context.Context, objects store.Objects, brief *pb.StepSummary) *pb.StepSummary {
	full, step := brief, brief.GetPosition().GetStep()
	_ = j.Scan(ctx, objects, step, step, func(row *Row) bool {
		if row.Time == brief.GetTime().AsTime().UnixNano() {
			full = row.summary()
			proto.Merge(full, brief)
		}
		return true
	})
	return full
}

func (row *Row) summary() *pb.StepSummary {
	summary := &pb.StepSummary{}
	_ = proto.Unmarshal(row.Round, summary) // It has passed its checksum.
	summary.Position = &pb.Position{Step: row.Step, Timeline: row.Timeline}
	summary.Time = timestamppb.New(time.Unix(0, row.Time))
	if row.HasNorms {
		summary.Lr = row.LR
		summary.GradientNorm, summary.VelocityNorm, summary.DisplacementNorm = row.Norms[0], row.Norms[1], row.Norms[2]
	}
	if len(row.Metrics) > 0 {
		summary.Metrics = make(map[string]float64, len(row.Metrics))
	}
	for _, metric := range row.Metrics {
		summary.Metrics[metric.Name] = metric.Value
	}
	return summary
}
