package settings

import (
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
)

// Agree refuses a worker that expects a setting which the session neither has nor was declared with. A session of
// version 0.1.0 has no declaration, and may have been changed since, so only its fixed settings are compared.
func Agree(session, worker string, rounds, expected *pb.Rounds) error {
	var differences []string
	for i := range fields.Len() {
		field := fields.Get(i)
		if field.Name() == "declared" || !expected.ProtoReflect().Has(field) {
			continue
		}
		declared, given := rounds.GetDeclared(), inWords(expected, field)
		if field.Name() == "wire" || field.Name() == "fragments" { // Only a fork can have others than were declared.
			declared = rounds
		}
		if declared != nil && given != inWords(declared, field) && given != inWords(rounds, field) {
			differences = append(differences, fmt.Sprintf("%s is %s for the worker, and %s for the session",
				field.Name(), given, inWords(declared, field)))
		}
	}
	if differences == nil {
		return nil
	}
	return fault.New(pb.Reason_REASON_RESUME_MISMATCH, "worker %q cannot join session %q: %s; give the worker the "+
		"session's settings, or change those with `optstate rounds %s`", worker, session,
		strings.Join(differences, "; "), session).With("worker", worker)
}

// inWords returns the value that a setting has in effect, so that a default equals the same value spelled out.
func inWords(rounds *pb.Rounds, field protoreflect.FieldDescriptor) string {
	var value any
	switch field.Name() {
	case "quorum":
		value = Quorum(rounds)
	case "deadline":
		value = Deadline(rounds)
	case "worker_timeout":
		value = WorkerTimeout(rounds)
	case "aggregate":
		name := max(rounds.GetAggregate(), pb.Aggregate_AGGREGATE_MEAN).String()
		value = strings.ToLower(strings.TrimPrefix(name, "AGGREGATE_"))
	case "trim":
		value = Trim(rounds)
	case "wire":
		value = strings.TrimPrefix(tensor.TypeName(rounds.GetWire()), "block_")
	case "fragments":
		value = Fragments(rounds)
	default:
		value = rounds.ProtoReflect().Get(field).Interface()
	}
	switch words := fmt.Sprint(value); words {
	case "0", "0s", "unspecified", Never.String():
		return "unset"
	default:
		return words
	}
}

// Warnings names the settings that have no effect.
func Warnings(rounds *pb.Rounds) []string {
	var warnings []string
	needsAll := !IsElastic(rounds) && Quorum(rounds) == int(rounds.GetWorkers())
	const remedy = "has no effect, since every round needs all %d workers; give a lower quorum too"
	if needsAll && Deadline(rounds) > 0 {
		warnings = append(warnings, fmt.Sprintf("the deadline "+remedy, rounds.GetWorkers()))
	}
	if needsAll && WorkerTimeout(rounds) != Never {
		warnings = append(warnings, fmt.Sprintf("worker_timeout "+remedy, rounds.GetWorkers()))
	}
	if rounds.Trim != nil && rounds.GetAggregate() != pb.Aggregate_AGGREGATE_TRIMMED {
		warnings = append(warnings, "trim has no effect, since the aggregate is not trimmed")
	}
	return warnings
}
