package ledger

import (
	"maps"
	"math"
	"regexp"
	"slices"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	maxBestMetrics = 8
	// These are the values of Retention.keep_best.
	lowest, highest, off = "min", "max", "off"
)

var notInNames = regexp.MustCompile(`[^A-Za-z0-9._-]`)

func bestName(metric string) string { return "best." + notInNames.ReplaceAllString(metric, "_") }

// checkBest returns keep_best as it is stored.
func checkBest(wanted map[string]string) (map[string]string, error) {
	stored, byName := map[string]string{}, map[string]string{}
	for _, metric := range slices.Sorted(maps.Keys(wanted)) {
		direction, name := wanted[metric], bestName(metric)
		switch {
		case direction == off:
			continue
		case direction != lowest && direction != highest:
			return nil, fault.Invalid(
				`keep_best has %.20q for the metric %.130q; give "min" or "max", or "off" to stop`,
				direction, metric)
		case metric == "" || len(metric) > maxMetricBytes || fault.CheckName("checkpoint", name) != nil:
			return nil, fault.Invalid(
				"keep_best has the metric %.130q, whose name is empty or too long for a checkpoint's",
				metric)
		case byName[name] != "":
			return nil, fault.Invalid("keep_best has the metrics %q and %q, which would share the checkpoint %s",
				byName[name], metric, name)
		case len(stored) == maxBestMetrics:
			return nil, fault.Limit("keep_best has more than %d metrics, which is the limit", maxBestMetrics)
		}
		stored[metric], byName[name] = direction, metric
	}
	return stored, nil
}

// unjudgedAfter returns the values of keep_best's metrics that wait for the end of their iteration.
func (l *Ledger) unjudgedAfter(note *Note) map[string]float64 {
	if note.GetFinishes() {
		return nil
	}
	unjudged := l.GetUnjudgedMetrics()
	if note.GetLastWhole() == nil {
		return unjudged
	}
	for metric := range l.GetSettings().GetRetention().GetKeepBest() {
		if value, has := note.GetSummary().GetMetrics()[metric]; has {
			unjudged = merged(unjudged, map[string]float64{metric: value})
		}
	}
	return unjudged
}

// NewBests returns, for a note that ends an iteration, the checkpoints that keep_best must move, with their values.
func (l *Ledger) NewBests(note *Note) map[string]float64 {
	var bests map[string]float64
	for metric, direction := range l.GetSettings().GetRetention().GetKeepBest() {
		value, has := note.GetSummary().GetMetrics()[metric]
		if !has {
			value, has = l.GetUnjudgedMetrics()[metric]
		}
		if !has || math.IsNaN(value) || math.IsInf(value, 0) {
			continue
		}
		name := bestName(metric)
		held := l.Checkpoint(name).GetCheckpoint()
		if held == nil || held.Value == nil ||
			direction == lowest && value < held.GetValue() || direction == highest && value > held.GetValue() {
			bests = merged(bests, map[string]float64{name: value})
		}
	}
	return bests
}

// MoveBests makes a note move the checkpoints that NewBests returned.
func MoveBests(note *Note, bests map[string]float64, to *Mark) {
	for _, name := range slices.Sorted(maps.Keys(bests)) {
		isNamed := func(added *storagev1.Checkpoint) bool { return added.GetCheckpoint().GetName() == name }
		note.AddCheckpoints = slices.DeleteFunc(note.GetAddCheckpoints(), isNamed) // A save may ask for it too.
		note.DeleteCheckpoints = append(note.DeleteCheckpoints, name)
		AddCheckpoint(note, name, to).Value = new(bests[name])
	}
}
