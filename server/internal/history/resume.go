package history

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// originAfterUpload keeps the origin for a state that continues the same run, such as a harness's checkpoint.
func originAfterUpload(origin *storagev1.Origin, state *state.State) *storagev1.Origin {
	lacks := func(name string) bool {
		_, found := state.Find(name)
		return !found
	}
	if origin.GetRule() != string(state.Rule) || len(origin.GetGroups()) > len(state.Groups) || slices.ContainsFunc(origin.GetTensors(), lacks) {
		return state.Origin()
	}
	return origin
}

// CheckResume refuses to resume with a rule, tensors or hyperparameters other than those at creation. Tensors
// and groups that were added since may be named or not. The wanted state needs no values.
func (r *Run) CheckResume(ctx context.Context, wanted *state.State) error {
	var differences []string
	if err := r.Consult(ctx, func(ledger *storagev1.Ledger, state *state.State) {
		differences = differ(ledger.GetOrigin(), state, wanted)
	}); err != nil || len(differences) == 0 {
		return err
	}
	if len(differences) > 5 {
		differences = append(differences[:5], fmt.Sprintf("and %d more", len(differences)-5))
	}
	return fault.New(pb.Reason_REASON_RESUME_MISMATCH, "session %q was created otherwise: %s; resume it as it was created, ask to override, or choose another session name",
		r.name, strings.Join(differences, "; "))
}

func differ(origin *storagev1.Origin, held, wanted *state.State) []string {
	if origin.GetRule() != string(wanted.Rule) {
		return []string{fmt.Sprintf("its rule is %s, not %s", origin.GetRule(), wanted.Rule)}
	}
	var differences []string
	for _, t := range wanted.Tensors {
		if i, found := held.Find(t.Name); !found {
			differences = append(differences, fmt.Sprintf("it has no tensor %q", t.Name))
		} else if has := held.Tensors[i]; !has.Fits(t.Spec) || has.Group != t.Group {
			differences = append(differences, fmt.Sprintf("%q is a %v, not a %v", t.Name, has.Spec, t.Spec))
		}
	}
	for _, name := range origin.GetTensors() {
		_, remains := held.Find(name)
		if _, found := wanted.Find(name); remains && !found {
			differences = append(differences, fmt.Sprintf("its tensor %q is missing", name))
		}
	}
	if len(wanted.Groups) < len(origin.GetGroups()) || len(wanted.Groups) > len(held.Groups) {
		return append(differences, fmt.Sprintf("it had %d groups, not %d", len(origin.GetGroups()), len(wanted.Groups)))
	}
	for i, group := range wanted.DescribeGroups()[:len(origin.GetGroups())] {
		_, words := state.Difference(origin.GetGroups()[i], group)
		for _, difference := range words {
			if len(wanted.Groups) > 1 {
				difference = fmt.Sprintf("in group %d, %s", i, difference)
			}
			differences = append(differences, difference)
		}
	}
	return differences
}

// Override continues the run with the wanted state's rule, tensors and hyperparameters. What still fits is
// kept, and so are the changes that steps made to hyperparameters that are wanted as they were at creation.
func (r *Run) Override(ctx context.Context, request *Request, wanted *state.State) error {
	m, _, err := r.beginMutation(ctx, request, true)
	if m == nil {
		return err
	}
	defer m.end()
	current, description := r.state, wanted.Describe()
	sameRule := current.Rule == wanted.Rule
	description.Step, description.Extra, description.WorkerExtra = current.Step, current.Extra, current.WorkerExtra
	for i, group := range current.DescribeGroups()[:min(len(current.Groups), len(wanted.Groups))] {
		if created := r.ledger.GetOrigin().GetGroups(); sameRule && i < len(created) {
			changed, _ := state.Difference(created[i], description.GetGroups()[i])
			proto.Merge(group, changed)
			description.Groups[i] = group
		}
	}
	kept := make([]*state.Tensor, len(wanted.Tensors))
	for i, t := range wanted.Tensors {
		if j, found := current.Find(t.Name); found && current.Tensors[j].Fits(t.Spec) {
			if kept[i] = &current.Tensors[j]; sameRule {
				description.Tensors[i].Updates = kept[i].Updates
			}
		}
		description.Tensors[i].ProbeMomentum = nil
	}
	merged, err := r.pool.Assemble(description, func(i int, slot pb.Slot) *state.Tensor {
		if slot != state.Parameters && !sameRule {
			return &wanted.Tensors[i]
		}
		return cmp.Or(kept[i], &wanted.Tensors[i])
	}, nil)
	if err != nil {
		return err
	}
	defer merged.Release()
	m.note.Origin = wanted.Origin()
	return m.replace(merged, nil, "override", "a resume with another rule, tensors or hyperparameters")
}
