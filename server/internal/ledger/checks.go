package ledger

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	// MaxMetrics is the most named numbers that a step records.
	MaxMetrics     = 64
	maxMetricBytes = 128
)

// CheckMetrics refuses metrics that are too many or too long to record with every step.
func CheckMetrics(metrics map[string]float64) error {
	if len(metrics) > MaxMetrics {
		return fault.Limit("the step has %d metrics, and the limit is %d", len(metrics), MaxMetrics)
	}
	for name := range metrics {
		if name == "" || len(name) > maxMetricBytes {
			return fault.Invalid("the metric name %.130q is not 1 to %d bytes", name, maxMetricBytes)
		}
	}
	return nil
}

// CheckPosition refuses a request that was made for another state than the current one.
func CheckPosition(name string, claimed, current *pb.Position, timelineCause string) error {
	return checkPosition(name, claimed, current, timelineCause, "read its state again and compute the gradient there")
}

// CheckSavePosition is CheckPosition for a save.
func CheckSavePosition(name string, claimed, current *pb.Position, timelineCause string) error {
	return checkPosition(name, claimed, current, timelineCause,
		"another process has changed it, so load its state again")
}

func checkPosition(name string, claimed, current *pb.Position, timelineCause, remedy string) error {
	var refusal *fault.Error
	switch {
	case claimed.GetTimeline() != "" && claimed.GetTimeline() != current.GetTimeline():
		refusal = fault.New(pb.Reason_REASON_TIMELINE_CHANGED, "session %q is on a new timeline (%s), at step %d; %s",
			name, timelineCause, current.GetStep(), remedy).With("cause", timelineCause)
	case claimed.GetStep() != current.GetStep():
		refusal = fault.New(pb.Reason_REASON_STALE_STEP, "the request is for step %d, but session %q is at step %d; %s",
			claimed.GetStep(), name, current.GetStep(), remedy)
	default:
		return nil
	}
	return refusal.With("step", current.GetStep()).With("timeline", current.GetTimeline())
}
