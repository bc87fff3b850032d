package machine

import (
	"cmp"
	"time"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

const (
	// never is a wait without a limit. It is short enough to be added to a time.
	never = 200 * 365 * 24 * time.Hour

	defaultWorkerTimeout = 30 * time.Second
	defaultWaitFor       = 30 * time.Minute
)

func isElastic(rounds *pb.Rounds) bool { return rounds.GetWorkers() == 0 }

func quorumOf(rounds *pb.Rounds) int { return int(cmp.Or(rounds.GetQuorum(), rounds.GetWorkers())) }

// deadlineOf returns how long after its first contribution a round is content with its quorum.
func deadlineOf(rounds *pb.Rounds) time.Duration {
	if rounds.GetDeadline() == nil && isElastic(rounds) {
		return never
	}
	return min(rounds.GetDeadline().AsDuration(), never)
}

func workerTimeoutOf(rounds *pb.Rounds) time.Duration {
	if rounds.GetWorkerTimeout() == nil && isElastic(rounds) {
		return defaultWorkerTimeout
	}
	return min(cmp.Or(rounds.GetWorkerTimeout().AsDuration(), never), never)
}

func waitForOf(rounds *pb.Rounds, header *pb.StepHeader) time.Duration {
	switch {
	case header.GetWaitFor() != nil:
		return min(header.GetWaitFor().AsDuration(), never)
	case isElastic(rounds):
		return defaultWaitFor
	default:
		return never
	}
}

// FragmentsOf returns how many rounds make a pass over the model.
func FragmentsOf(rounds *pb.Rounds) uint64 { return uint64(max(1, rounds.GetFragments())) }
