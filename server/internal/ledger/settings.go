package ledger

import (
	"cmp"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// CheckSettings refuses settings that make no sense for a rule, and returns them as they are stored, which is
// without any field that this server does not know.
func CheckSettings(settings *pb.Settings, rule optimizer.Rule) (*pb.Settings, error) {
	durability := cmp.Or(settings.GetDurability(), pb.Durability_DURABILITY_STEP)
	if _, known := pb.Durability_name[int32(durability)]; !known {
		return nil, fault.Invalid("the durability %d is unknown", durability)
	}
	retention, err := checkRetention(settings.GetRetention())
	if err != nil {
		return nil, err
	}
	rounds, err := checkRounds(settings.GetRounds(), rule)
	if err != nil {
		return nil, err
	}
	return &pb.Settings{Durability: durability, Retention: retention, Rounds: rounds}, nil
}

func checkRetention(retention *pb.Retention) (*pb.Retention, error) {
	if retention == nil {
		return nil, nil
	}
	if retention.Snapshots != nil && retention.GetSnapshots() == 0 {
		return nil, fault.Invalid("retention must keep at least 1 snapshot")
	}
	return &pb.Retention{Bytes: retention.Bytes, Snapshots: retention.Snapshots}, nil
}

func checkRounds(rounds *pb.Rounds, rule optimizer.Rule) (*pb.Rounds, error) {
	if rounds == nil {
		return nil, nil
	}
	workers, deadline := rounds.GetWorkers(), rounds.GetDeadline()
	switch {
	case workers < 1 || workers > state.MaxWorkers:
		return nil, fault.Invalid("workers is %d, but must be from 1 to %d", workers, state.MaxWorkers)
	case rounds.Quorum != nil && (rounds.GetQuorum() < 1 || rounds.GetQuorum() > workers):
		return nil, fault.Invalid("the quorum is %d, but must be from 1 to the number of workers, %d",
			rounds.GetQuorum(), workers)
	case deadline != nil && (!deadline.IsValid() || deadline.AsDuration() < 0):
		return nil, fault.Invalid("the deadline is %v, but must not be negative", deadline.AsDuration())
	case rounds.GetMaxStaleness() > 0 && rule.Probes():
		return nil, fault.Invalid("max_staleness is %d, but rule nesterov needs each gradient at the current probe; "+
			"use 0, or rule sgd with nesterov", rounds.GetMaxStaleness())
	}
	stored := &pb.Rounds{Workers: workers, Quorum: rounds.Quorum, MaxStaleness: rounds.GetMaxStaleness()}
	if deadline != nil {
		stored.Deadline = durationpb.New(deadline.AsDuration())
	}
	return stored, nil
}
