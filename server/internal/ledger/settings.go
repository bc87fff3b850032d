package ledger

import (
	"cmp"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	roundsettings "github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// CheckSettings refuses settings that make no sense for a rule, and returns them as they are stored, which is
// without any field that this server does not know.
func CheckSettings(settings *pb.Settings, rule optimizer.Rule) (*pb.Settings, error) {
	durability := cmp.Or(settings.GetDurability(), pb.Durability_DURABILITY_STEP)
	if _, known := pb.Durability_name[int32(durability)]; !known {
		return nil, fault.Invalid("the durability %d is unknown", durability)
	}
	if rule == state.NoRule && (durability != pb.Durability_DURABILITY_STEP || settings.GetRounds() != nil) {
		return nil, fault.Invalid("a session without a rule has no workers, and makes every save durable; " +
			"leave out the rounds and the durability")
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
	best, err := checkBest(retention.GetKeepBest())
	stored := &pb.Retention{Bytes: retention.Bytes, Snapshots: retention.Snapshots, KeepBest: best}
	if retention.GetKeepEvery() > 0 {
		stored.KeepEvery = retention.KeepEvery
	}
	return stored, err
}

func checkRounds(rounds *pb.Rounds, rule optimizer.Rule) (*pb.Rounds, error) {
	if rounds == nil {
		return nil, nil
	}
	return roundsettings.Check(rounds, rule)
}
