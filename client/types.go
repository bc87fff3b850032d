package client

import (
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

type (
	// Hyperparameters are those of one group of tensors. A nil field keeps its value, or at creation takes
	// the rule's default: &client.Hyperparameters{Lr: new(0.1), Momentum: new(0.9)}.
	Hyperparameters = pb.Hyperparameters
	// Info describes a session without its values.
	Info = pb.Session
	// Position is a step number and the timeline that it belongs to.
	Position = pb.Position
	// Commit acknowledges a step.
	Commit = pb.Commit
	// StepSummary is what the server records about a step: norms, metrics and contributors.
	StepSummary = pb.StepSummary
	// Contributor is one worker's part in a step.
	Contributor = pb.Contributor
	// Checkpoint is a named state that is kept until it is deleted.
	Checkpoint = pb.Checkpoint
	// Changes are made to a state on its way into a new session.
	Changes = pb.Changes
	// Retention bounds a session's history. A nil field keeps its value.
	Retention = pb.Retention
	// Round says who has contributed to the open round, and who is missing.
	Round = pb.Round
	// Joined tells a worker what became of the contributions of its name's previous holder.
	Joined = pb.JoinResponse
	// Inspection shows what one step did to a slice of one tensor.
	Inspection = pb.InspectStepResponse
	// Verification lists what is damaged in a session, and names the last good step.
	Verification = pb.VerifySessionResponse
	// Recovery describes a recovered session, and says where its damaged files are.
	Recovery = pb.RecoverSessionResponse
	// Durability says when a session's steps reach the disk.
	Durability = pb.Durability
)

const (
	// DurableSteps syncs each step before acknowledging it. It is the default.
	DurableSteps = pb.Durability_DURABILITY_STEP
	// DurableCheckpoints writes only at checkpoints and at a clean stop. A crash loses the steps since.
	DurableCheckpoints = pb.Durability_DURABILITY_CHECKPOINT
)

// Settings say how a session is stored and shared. The zero value has the defaults.
type Settings struct {
	Durability Durability
	Retention  *Retention
	// Rounds is set if several workers make each step together.
	Rounds *Rounds
}

// Rounds says when the contributions of several workers become one step.
type Rounds struct {
	// A round closes as soon as this many have contributed.
	Workers uint32
	// It also closes with this many, once the deadline has passed or the others have left. Workers if 0.
	Quorum uint32
	// Deadline counts from a round's first contribution.
	Deadline time.Duration
	// A contribution computed up to this many steps ago still counts.
	MaxStaleness uint32
}

// SettingsOf returns a copy of a session's settings, to change for a fork or for [Handle.SetRounds].
func SettingsOf(info *Info) Settings {
	stored := info.GetSettings()
	settings := Settings{Durability: stored.GetDurability(), Retention: &Retention{}}
	proto.Merge(settings.Retention, stored.GetRetention())
	if r := stored.GetRounds(); r != nil {
		settings.Rounds = &Rounds{r.GetWorkers(), r.GetQuorum(), r.GetDeadline().AsDuration(), r.GetMaxStaleness()}
	}
	return settings
}

func (s *Settings) message() *pb.Settings {
	if s == nil {
		return nil
	}
	return &pb.Settings{Durability: s.Durability, Retention: s.Retention, Rounds: s.Rounds.message()}
}

func (r *Rounds) message() *pb.Rounds {
	if r == nil {
		return nil
	}
	rounds := &pb.Rounds{Workers: r.Workers, MaxStaleness: r.MaxStaleness}
	if r.Quorum != 0 {
		rounds.Quorum = new(r.Quorum)
	}
	if r.Deadline != 0 {
		rounds.Deadline = durationpb.New(r.Deadline)
	}
	return rounds
}

// Point selects a kept state of a session. The zero Point is the current state.
type Point struct{ message *pb.Point }

// Current selects the state that the session has now.
func Current() Point { return Point{} }

// LastWhole selects the last state that ended an iteration, which is the current one unless that is [Unfinished].
func LastWhole() Point { return Point{&pb.Point{Point: &pb.Point_Whole{Whole: true}}} }

// AtStep selects the state after the given number of steps.
func AtStep(step uint64) Point { return Point{&pb.Point{Point: &pb.Point_Step{Step: step}}} }

// AtCheckpoint selects a checkpoint's state.
func AtCheckpoint(name string) Point {
	return Point{&pb.Point{Point: &pb.Point_Checkpoint{Checkpoint: name}}}
}
