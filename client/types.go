package client

import (
	"google.golang.org/protobuf/proto"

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

// SettingsOf returns a copy of a session's settings, to change for a fork or for [Handle.SetRounds].
func SettingsOf(info *Info) Settings {
	stored := info.GetSettings()
	settings := Settings{Durability: stored.GetDurability(), Retention: &Retention{}}
	proto.Merge(settings.Retention, stored.GetRetention())
	settings.Rounds = roundsOf(stored.GetRounds())
	return settings
}

func (s *Settings) message() *pb.Settings {
	if s == nil {
		return nil
	}
	return &pb.Settings{Durability: s.Durability, Retention: s.Retention, Rounds: s.Rounds.message()}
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
