package ledger

import (
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	maxSeries = 1024
	// maxSeriesValues keeps a save's note within one frame of a record.
	maxSeriesValues = 1 << 20
)

// Save is a kept state of a session without a rule.
type Save = storagev1.Save

// LastSave returns the current state's entry, or nil if the session has a rule.
func (l *Ledger) LastSave() *Save {
	if saves := l.GetSaves(); len(saves) > 0 {
		return saves[len(saves)-1]
	}
	return nil
}

// WithoutSaves returns the ledger that follows a note which drops these saves.
func (l *Ledger) WithoutSaves(dropped []uint64) *Ledger {
	next := l.shallowCopy()
	next.Saves = savesAfter(l.GetSaves(), &Note{DropSaves: dropped})
	return next
}

func savesAfter(before []*Save, note *Note) []*Save {
	if note.GetSave() == nil && len(note.GetDropSaves()) == 0 {
		return before
	}
	kept := slices.DeleteFunc(slices.Clone(before), func(save *Save) bool {
		return slices.Contains(note.GetDropSaves(), save.GetSeq())
	})
	if note.GetSave() != nil {
		kept = append(kept, note.GetSave())
	}
	return kept
}

// Series gathers the metrics that come with a save.
type Series struct {
	// First and Last bound the steps that they may be of.
	First, Last uint64
	// List has one entry for each name.
	List   []*pb.MetricSeries
	values int
}

// Add takes over more values of a metric.
func (s *Series) Add(more *pb.MetricSeries) error {
	name, steps := more.GetName(), more.GetSteps()
	if err := CheckMetrics(map[string]float64{name: 0}); err != nil {
		return err
	}
	if len(steps) != len(more.GetValues()) {
		return fault.Invalid("metric %q has %d steps and %d values", name, len(steps), len(more.GetValues()))
	}
	if len(steps) == 0 {
		return nil
	}
	index := slices.IndexFunc(s.List, func(series *pb.MetricSeries) bool { return series.GetName() == name })
	if index < 0 {
		index = len(s.List)
		s.List = append(s.List, &pb.MetricSeries{Name: name})
	}
	s.values += len(steps)
	if len(s.List) > maxSeries || s.values > maxSeriesValues {
		return fault.Limit("a save takes at most %d values of %d metrics; save more often, or log less",
			maxSeriesValues, maxSeries)
	}
	series, least := s.List[index], s.First
	if count := len(series.GetSteps()); count > 0 {
		least = series.GetSteps()[count-1] + 1
	}
	for _, step := range steps {
		if step < least || step > s.Last {
			return fault.Invalid("metric %q has a value at step %d; its steps must ascend, from %d to %d",
				name, step, s.First, s.Last)
		}
		least = step + 1
	}
	series.Steps, series.Values = append(series.Steps, steps...), append(series.Values, more.GetValues()...)
	return nil
}

// AtLast returns the metrics of the save's own step.
func (s *Series) AtLast() map[string]float64 {
	metrics := map[string]float64{}
	for _, series := range s.List {
		if last := len(series.GetSteps()) - 1; series.GetSteps()[last] == s.Last {
			metrics[series.GetName()] = series.GetValues()[last]
		}
	}
	return metrics
}
