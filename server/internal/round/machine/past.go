package machine

import (
	"slices"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/round/settings"
)

const (
	// recentRounds is how many rounds of each fragment say what is usual.
	recentRounds = 5
	// enoughToShift is a number of workers that can make larger norms the usual ones, however many others there are.
	enoughToShift = 3
	// mostOpenings is for how many rounds the machine knows when they opened.
	mostOpenings = 4096
)

// closedRound is what the machine keeps of a step. All of it comes from the stored summary, so a restart changes no
// decision.
type closedRound struct {
	// step is the one that it started from.
	step   uint64
	closed time.Time
	// counted holds the norms that went into it.
	counted  []float64
	outliers []*pb.Contributor
}

// Memory returns how many of the session's last steps the machine has a use for.
func Memory(rounds *pb.Rounds) int { return recentRounds * int(settings.Fragments(rounds)) }

// Recall replaces what the machine knows of past rounds with the last steps of the observed session, in order.
func (m *Machine) Recall(summaries []*pb.StepSummary) {
	m.past, m.openings, m.alarm.known = nil, nil, false
	for _, summary := range summaries {
		m.remember(summary)
	}
}

func (m *Machine) remember(summary *pb.StepSummary) {
	round := closedRound{step: summary.GetPosition().GetStep() - 1, closed: summary.GetTime().AsTime()}
	if len(m.past) > 0 && m.past[len(m.past)-1].step >= round.step { // It was recalled while it was being stored.
		return
	}
	var longest time.Duration
	for _, c := range summary.GetContributors() {
		round.counted = append(round.counted, c.GetNorm())
		longest = max(longest, c.GetLateness().AsDuration())
	}
	for _, c := range summary.GetLeftOut() {
		if c.GetOutcome() == pb.Outcome_OUTCOME_OUTLIER {
			round.outliers = append(round.outliers, c)
		}
	}
	m.openings = append(m.openings[max(0, len(m.openings)+1-mostOpenings):], round.closed.Add(-longest))
	m.past = append(m.past[max(0, len(m.past)+1-Memory(m.session.Rounds)):], round)
}

// usualNorm returns what the norms of a round's entries are held against, or 0 if there is nothing to go by.
//
// An outlier stands for the norm that it was held against, so that no minority moves the median, however often it
// tries. But when whole rounds are left out, and most workers are in those, then training itself has changed: their
// own norms stand, and within three rounds they are the usual ones.
func (m *Machine) usualNorm(now time.Time, entries []*Entry) float64 {
	fragments, step := settings.Fragments(m.session.Rounds), m.session.Position.GetStep()
	recent := slices.DeleteFunc(slices.Clone(m.past), func(r closedRound) bool {
		return r.step%fragments != step%fragments
	})
	shifted := map[string]bool{}
	for _, round := range recent {
		for _, outlier := range round.outliers {
			if len(round.counted) == 0 {
				shifted[outlier.GetWorker()] = true
			}
		}
	}
	mostShifted := len(shifted) >= enoughToShift || len(shifted) > 0 && 2*len(shifted) > m.expected(now)
	var norms []float64
	for _, round := range recent {
		norms = append(norms, round.counted...)
		for _, outlier := range round.outliers {
			if mostShifted && len(round.counted) == 0 {
				norms = append(norms, outlier.GetNorm())
			} else {
				norms = append(norms, outlier.GetUsualNorm())
			}
		}
	}
	if usual := lowerMedian(norms); usual > 0 {
		return usual
	}
	norms = nil
	for _, e := range entries {
		norms = append(norms, e.norm)
	}
	return lowerMedian(norms)
}

// usualDuration returns how long recent rounds took, or 0.
func (m *Machine) usualDuration() time.Duration {
	var gaps []time.Duration
	for i := 1; i < len(m.past); i++ {
		gaps = append(gaps, m.past[i].closed.Sub(m.past[i-1].closed))
	}
	return lowerMedian(gaps)
}

// lowerMedian ignores values that are not above 0, and reorders the rest. Of two middle values it takes the lower,
// since their mean would let one huge value of two pass.
func lowerMedian[T float64 | time.Duration](values []T) T {
	values = slices.DeleteFunc(values, func(value T) bool { return value <= 0 })
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[(len(values)-1)/2]
}

// lateness returns how long after the first contribution to its round an entry was complete.
func (m *Machine) lateness(e *Entry) time.Duration {
	opened := e.completed
	if len(m.in) > 0 {
		opened = m.opened
	}
	if e.phase != admitted && m.isStale(e) && len(m.openings) > 0 {
		behind := min(m.session.Position.GetStep()-e.Header.GetStep(), uint64(len(m.openings)))
		opened = m.openings[len(m.openings)-int(behind)]
	}
	return max(0, e.completed.Sub(opened))
}
