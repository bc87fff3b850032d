package settings

import (
	"math"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

const maxFragments = 64

// Check refuses settings that make no sense for a rule, and returns them as they are stored.
func Check(rounds *pb.Rounds, rule optimizer.Rule) (*pb.Rounds, error) {
	for _, err := range []error{checkClosing(rounds), checkAggregate(rounds), checkTransfer(rounds, rule)} {
		if err != nil {
			return nil, err
		}
	}
	stored := known(rounds)
	if rounds.GetDeclared() != nil {
		stored.Declared = known(rounds.GetDeclared())
	}
	return stored, nil
}

// Declare returns the settings of a new session. Those of a fork or an import stay declared as its source's were, so
// that the same workers can join it.
func Declare(rounds *pb.Rounds) *pb.Rounds {
	if rounds == nil || rounds.GetDeclared() != nil {
		return rounds
	}
	declared := known(rounds)
	declared.Declared = known(rounds)
	return declared
}

// Inherit returns the settings of a fork. If they are its parent's, then so is their declaration.
func Inherit(rounds, parents *pb.Rounds) *pb.Rounds {
	if rounds != nil && parents != nil && proto.Equal(known(rounds), known(parents)) {
		return parents
	}
	return rounds
}

// known copies settings without their declaration, and without unknown fields, which could be of any size.
func known(rounds *pb.Rounds) *pb.Rounds {
	copied := proto.CloneOf(rounds)
	copied.Declared = nil
	copied.ProtoReflect().SetUnknown(nil)
	for _, duration := range []*durationpb.Duration{copied.GetDeadline(), copied.GetWorkerTimeout()} {
		if duration != nil {
			duration.ProtoReflect().SetUnknown(nil)
		}
	}
	return copied
}

// CheckDuration refuses a negative or malformed duration. It may be nil.
func CheckDuration(name string, duration *durationpb.Duration) error {
	if duration != nil && (!duration.IsValid() || duration.AsDuration() < 0) {
		return fault.Invalid("%s is %v, but must not be negative", name, duration.AsDuration())
	}
	return nil
}

func checkClosing(rounds *pb.Rounds) error {
	workers, quorum := rounds.GetWorkers(), rounds.GetQuorum()
	switch {
	case workers == 0 && rounds.Quorum == nil:
		return fault.Invalid("rounds need workers or a quorum: give workers for a fixed number, from 1 to %d, "+
			"or for any number of workers give only a quorum", state.MaxWorkers)
	case workers > state.MaxWorkers:
		return fault.Invalid("workers is %d, but must be from 1 to %d; for any number of workers, give only a quorum",
			workers, state.MaxWorkers)
	case workers == 0 && (quorum < 1 || quorum > state.MaxWorkers):
		return fault.Invalid("the quorum is %d, but must be from 1 to %d", quorum, state.MaxWorkers)
	case workers > 0 && rounds.Quorum != nil && (quorum < 1 || quorum > workers):
		return fault.Invalid("the quorum is %d, but must be from 1 to the number of workers, %d", quorum, workers)
	}
	if err := CheckDuration("the deadline", rounds.GetDeadline()); err != nil {
		return err
	}
	return CheckDuration("worker_timeout", rounds.GetWorkerTimeout())
}

func checkAggregate(rounds *pb.Rounds) error {
	within := func(value, low, limit float64) bool { return value >= low && value < limit } // Never a NaN.
	_, known := pb.Aggregate_name[int32(rounds.GetAggregate())]
	switch outlier := rounds.GetOutlier(); {
	case !known:
		return fault.Invalid("the aggregate %d is unknown; use mean, median or trimmed", rounds.GetAggregate())
	case !within(rounds.GetTrim(), 0, 0.5):
		return fault.Invalid("trim is %v, but must be at least 0 and below 0.5", rounds.GetTrim())
	case !within(rounds.GetClip(), 0, math.Inf(1)):
		return fault.Invalid("clip is %v, but must be finite and above 0, or 0 for none", rounds.GetClip())
	case !within(rounds.GetMaxWeight(), 0, math.Inf(1)):
		return fault.Invalid("max_weight is %v, but must be finite and above 0, or 0 for none", rounds.GetMaxWeight())
	case outlier != 0 && (outlier == 1 || !within(outlier, 1, math.Inf(1))):
		return fault.Invalid("outlier is %v, but must be finite and above 1, or 0 for none", outlier)
	}
	return nil
}

func checkTransfer(rounds *pb.Rounds, rule optimizer.Rule) error {
	staleness, quantized := rounds.GetMaxStaleness(), rounds.GetWire() != pb.DType_D_TYPE_UNSPECIFIED
	switch {
	case staleness > 0 && rule.Probes():
		return fault.Invalid("max_staleness is %d, but rule nesterov needs each gradient at the current probe; "+
			"use 0, or rule sgd with nesterov", staleness)
	case quantized && tensor.BlockBits(rounds.GetWire()) == 0:
		return fault.Invalid("a session's wire must be int8 or int4 in blocks, not %s; each worker chooses half "+
			"precision for itself", tensor.TypeName(rounds.GetWire()))
	case quantized && rule.Probes():
		return fault.Invalid("a quantized wire carries the parameters, but rule nesterov needs each gradient at the " +
			"probe; use rule sgd with nesterov")
	case rounds.GetFragments() > maxFragments:
		return fault.Invalid("fragments is %d, and the limit is %d", rounds.GetFragments(), maxFragments)
	case rounds.GetFragments() > 1 && staleness > 0:
		return fault.Invalid("max_staleness is %d, but with fragments the next round takes other tensors; use 0",
			staleness)
	}
	return nil
}

var fields = (&pb.Rounds{}).ProtoReflect().Descriptor().Fields()

// alwaysReplaced are the fields that a request without a list replaces even if it does not set them.
var alwaysReplaced = []protoreflect.Name{"workers", "quorum", "deadline", "max_staleness"}

// Update returns the settings that a request leads to. They have yet to be checked.
func Update(session string, current *pb.Rounds, request *pb.UpdateSessionRequest) (*pb.Rounds, error) {
	if request.GetRounds() == nil && len(request.GetRoundFields()) == 0 && !request.GetRedeclare() {
		return current, nil
	}
	if current == nil {
		return nil, fault.Invalid("session %q was created without workers; fork it into one that has them", session)
	}
	updated, given := proto.CloneOf(current), request.GetRounds().ProtoReflect()
	for _, name := range request.GetRoundFields() {
		if name == "declared" || fields.ByName(protoreflect.Name(name)) == nil {
			return nil, fault.Invalid("rounds have no setting %.130q", name)
		}
	}
	for i := range fields.Len() {
		field := fields.Get(i)
		replaced := slices.Contains(request.GetRoundFields(), string(field.Name()))
		if len(request.GetRoundFields()) == 0 && request.GetRounds() != nil {
			replaced = given.Has(field) || slices.Contains(alwaysReplaced, field.Name())
		}
		switch {
		case !replaced || field.Name() == "declared":
		case given.Has(field):
			updated.ProtoReflect().Set(field, given.Get(field))
		default:
			updated.ProtoReflect().Clear(field)
		}
	}
	if updated.GetWire() != current.GetWire() || Fragments(updated) != Fragments(current) {
		return nil, fault.Invalid("wire and fragments are fixed at creation; fork the session into one with others")
	}
	if request.GetRedeclare() {
		updated.Declared = known(updated)
	}
	return updated, nil
}
