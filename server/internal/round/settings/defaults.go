// Package settings checks, changes and compares the settings of rounds, and knows their defaults.
package settings

import (
	"cmp"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// Never is a wait without a limit. It is short enough to be added to a time.
	Never = 200 * 365 * 24 * time.Hour
	// DefaultWorkerTimeout is that of an elastic session.
	DefaultWorkerTimeout = 30 * time.Second

	defaultWaitFor = 30 * time.Minute
	defaultTrim    = 0.2
)

// IsElastic reports whether the number of workers is open.
func IsElastic(rounds *pb.Rounds) bool { return rounds.GetWorkers() == 0 }

// Quorum returns the fewest contributions that close a round.
func Quorum(rounds *pb.Rounds) int { return int(cmp.Or(rounds.GetQuorum(), rounds.GetWorkers())) }

// Deadline returns how long after its first contribution a round is content with its quorum.
func Deadline(rounds *pb.Rounds) time.Duration {
	if rounds.GetDeadline() == nil && IsElastic(rounds) {
		return Never
	}
	return min(rounds.GetDeadline().AsDuration(), Never)
}

// WorkerTimeout returns how long a worker may be silent and still be waited for.
func WorkerTimeout(rounds *pb.Rounds) time.Duration {
	if rounds.GetWorkerTimeout() == nil && IsElastic(rounds) {
		return DefaultWorkerTimeout
	}
	return min(cmp.Or(rounds.GetWorkerTimeout().AsDuration(), Never), Never)
}

// WaitFor returns how long a contribution may wait in its round.
func WaitFor(rounds *pb.Rounds, header *pb.StepHeader) time.Duration {
	switch {
	case header.GetWaitFor() != nil:
		return min(header.GetWaitFor().AsDuration(), Never)
	case IsElastic(rounds):
		return defaultWaitFor
	default:
		return Never
	}
}

// Trim returns the share that the trimmed mean drops at each end.
func Trim(rounds *pb.Rounds) float64 {
	if rounds.Trim == nil {
		return defaultTrim
	}
	return rounds.GetTrim()
}

// Fragments returns how many rounds make a pass over the model.
func Fragments(rounds *pb.Rounds) uint64 { return uint64(max(1, rounds.GetFragments())) }
