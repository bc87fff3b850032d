package history

import (
	"cmp"
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// CheckSettings refuses settings that make no sense for a rule, and returns them as they are stored.
func CheckSettings(settings *pb.Settings, rule optimizer.Rule) (*pb.Settings, error) {
	stored := &pb.Settings{Durability: cmp.Or(settings.GetDurability(), pb.Durability_DURABILITY_STEP)}
	if _, known := pb.Durability_name[int32(stored.GetDurability())]; !known {
		return nil, fault.Invalid("the durability %d is unknown", stored.GetDurability())
	}
	if retention := settings.GetRetention(); retention != nil {
		if retention.Snapshots != nil && retention.GetSnapshots() == 0 {
			return nil, fault.Invalid("retention must keep at least 1 snapshot")
		}
		stored.Retention = &pb.Retention{Bytes: retention.Bytes, Snapshots: retention.Snapshots}
	}
	rounds := settings.GetRounds()
	if rounds == nil {
		return stored, nil
	}
	switch deadline := rounds.GetDeadline(); {
	case rounds.GetWorkers() < 1 || rounds.GetWorkers() > state.MaxWorkers:
		return nil, fault.Invalid("workers is %d, but must be from 1 to %d", rounds.GetWorkers(), state.MaxWorkers)
	case rounds.Quorum != nil && (rounds.GetQuorum() < 1 || rounds.GetQuorum() > rounds.GetWorkers()):
		return nil, fault.Invalid("the quorum is %d, but must be from 1 to the number of workers, %d", rounds.GetQuorum(), rounds.GetWorkers())
	case deadline != nil && (!deadline.IsValid() || deadline.AsDuration() < 0):
		return nil, fault.Invalid("the deadline is %v, but must not be negative", deadline.AsDuration())
	case rounds.GetMaxStaleness() > 0 && rule == optimizer.Nesterov:
		return nil, fault.Invalid("max_staleness is %d, but rule nesterov needs each gradient at the current probe; use 0, or rule sgd with nesterov",
			rounds.GetMaxStaleness())
	}
	stored.Rounds = &pb.Rounds{Workers: rounds.GetWorkers(), Quorum: rounds.Quorum, MaxStaleness: rounds.GetMaxStaleness()}
	if deadline := rounds.GetDeadline(); deadline != nil {
		stored.Rounds.Deadline = durationpb.New(deadline.AsDuration())
	}
	return stored, nil
}

// Update changes the retention fields that are set, and the rounds if they are.
func (r *Run) Update(ctx context.Context, request *Request, retention *pb.Retention, rounds *pb.Rounds) error {
	m, _, err := r.beginMutation(ctx, request, false)
	if m == nil {
		return err
	}
	defer m.end()
	settings := proto.CloneOf(r.ledger.GetSettings())
	if rounds != nil && settings.GetRounds() == nil {
		return fault.Invalid("session %q was created without workers; fork it into one that has them", r.name)
	}
	proto.Merge(settings, &pb.Settings{Retention: retention})
	settings.Rounds = cmp.Or(rounds, settings.GetRounds())
	if m.note.Settings, err = CheckSettings(settings, r.state.Rule); err != nil {
		return err
	}
	return m.commit(retention != nil)
}
