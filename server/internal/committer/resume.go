package committer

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
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
)

// maxDifferences is how many differences a refusal spells out.
const maxDifferences = 5

// originAfterUpload keeps the origin for a state that continues the same run, such as a harness's checkpoint.
func originAfterUpload(origin *storagev1.Origin, uploaded *state.State) *storagev1.Origin {
	lacks := func(name string) bool {
		_, found := uploaded.Find(name)
		return !found
	}
	if origin.GetRule() != string(uploaded.Rule) || len(origin.GetGroups()) > len(uploaded.Groups) ||
		slices.ContainsFunc(origin.GetTensors(), lacks) {
		return uploaded.Origin()
	}
	return origin
}

// CheckResume refuses to resume with a rule, tensors or hyperparameters other than those at creation. Tensors
// and groups that were added since may be named or not. The wanted state needs no values.
func (s *Session) CheckResume(ctx context.Context, wanted *state.State) error {
	view, err := s.View(ctx)
	if err != nil {
		return err
	}
	differences := differ(view.Ledger.GetOrigin(), view.State, wanted)
	if len(differences) == 0 {
		return nil
	}
	if more := len(differences) - maxDifferences; more > 0 {
		differences = append(differences[:maxDifferences], fmt.Sprintf("and %d more", more))
	}
	return fault.New(pb.Reason_REASON_RESUME_MISMATCH,
		"session %q was created otherwise: %s; resume it as it was created, "+
			"ask to override, or choose another session name",
		s.name, strings.Join(differences, "; "))
}

// changedSince returns how a wanted group differs from its declaration, as values and in words. A fork's program may
// declare the fork's own hyperparameters, or still those of the session that it was forked from.
func changedSince(origin *storagev1.Origin, index int, wanted *pb.Hyperparameters) (*pb.Hyperparameters, []string) {
	for _, earlier := range origin.GetEarlier() {
		if groups := earlier.GetGroups(); index < len(groups) && proto.Equal(groups[index], wanted) {
			return &pb.Hyperparameters{}, nil
		}
	}
	return state.Difference(origin.GetGroups()[index], wanted)
}

func differ(origin *storagev1.Origin, held, wanted *state.State) []string {
	if origin.GetRule() != string(wanted.Rule) {
		return []string{fmt.Sprintf("its rule is %s, not %s", origin.GetRule(), wanted.Rule)}
	}
	if wanted.IsSaved() { // Its tensors are the script's to compare.
		return nil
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
		_, words := changedSince(origin, i, group)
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
func (s *Session) Override(ctx context.Context, request *ledger.Request, wanted *state.State) error {
	_, err := s.change(ctx, request, func(c *change) error {
		view, note, err := c.takeTurnToReplace()
		if err != nil {
			return err
		}
		if err := s.checkSameKind(view.State, wanted); err != nil {
			return err
		}
		merged, err := s.merge(view, wanted)
		if err != nil {
			return err
		}
		defer merged.Release()
		note.Origin = wanted.Origin()
		return c.replace(replacement{
			state: merged, kind: "override", cause: "a resume with another rule, tensors or hyperparameters",
			unfinished: view.Ledger.Unfinished(),
		}, note)
	})
	return err
}

// merge returns the wanted state with what still fits of the current one. It needs the turn.
func (s *Session) merge(view *View, wanted *state.State) (*state.State, error) {
	current, origin, description := view.State, view.Ledger.GetOrigin(), wanted.Describe()
	sameRule := current.Rule == wanted.Rule
	description.Step, description.Extra, description.WorkerExtra = current.Step, current.Extra, current.WorkerExtra
	for i, group := range current.DescribeGroups()[:min(len(current.Groups), len(wanted.Groups))] {
		if sameRule && i < len(origin.GetGroups()) {
			changed, _ := changedSince(origin, i, description.GetGroups()[i])
			proto.Merge(group, changed)
			description.Groups[i] = group
		}
	}
	kept := make([]*state.Tensor, len(wanted.Tensors))
	for i, t := range wanted.Tensors {
		j, found := current.Find(t.Name)
		if found && current.Tensors[j].Fits(t.Spec) {
			kept[i] = &current.Tensors[j]
		}
		if kept[i] != nil && sameRule {
			description.Tensors[i].Updates = kept[i].Updates
		}
		description.Tensors[i].ProbeMomentum = nil
	}
	return s.pool.Assemble(description, func(i int, slot pb.Slot) *state.Tensor {
		if slot != state.Parameters && !sameRule {
			return &wanted.Tensors[i]
		}
		return cmp.Or(kept[i], &wanted.Tensors[i])
	}, nil)
}
