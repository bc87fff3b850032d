package round

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// assignFragments returns the fragment of each tensor. From the largest down, each goes to the fragment that has
// least so far. The result depends only on names and sizes, so a fork or an import has the same.
func assignFragments(tensors []state.Tensor, count int) []int {
	assigned := make([]int, len(tensors))
	if count == 1 {
		return assigned
	}
	largestFirst := make([]int, len(tensors))
	for i := range largestFirst {
		largestFirst[i] = i
	}
	slices.SortFunc(largestFirst, func(a, b int) int {
		bySize := cmp.Compare(tensors[b].Bytes(), tensors[a].Bytes())
		return cmp.Or(bySize, strings.Compare(tensors[a].Name, tensors[b].Name))
	})
	loads := make([]int64, count)
	for _, i := range largestFirst {
		assigned[i] = slices.Index(loads, slices.Min(loads))
		loads[assigned[i]] += tensors[i].Bytes()
	}
	return assigned
}

func describeFragments(current *state.State, rounds *pb.Rounds) []*pb.Fragment {
	if rounds.GetFragments() < 2 {
		return nil
	}
	fragments := make([]*pb.Fragment, rounds.GetFragments())
	for i := range fragments {
		fragments[i] = &pb.Fragment{}
	}
	for i, fragment := range assignFragments(current.Tensors, len(fragments)) {
		fragments[fragment].Tensors = append(fragments[fragment].Tensors, current.Tensors[i].Name)
	}
	return fragments
}

func warnAboutTensors(current *state.State, rounds *pb.Rounds) []string {
	var warnings []string
	if int(rounds.GetFragments()) > len(current.Tensors) {
		warnings = append(warnings, fmt.Sprintf("some of the %d fragments are empty, since a tensor is never split, "+
			"and the session has %d", rounds.GetFragments(), len(current.Tensors)))
	}
	isWide := func(t state.Tensor) bool { return !t.Buffer && t.DType != tensor.Float32 }
	wide := slices.IndexFunc(current.Tensors, isWide)
	if tensor.BlockBits(rounds.GetWire()) > 0 && wide >= 0 {
		warnings = append(warnings, fmt.Sprintf("only float32 tensors are quantized, so %q and others of its type "+
			"travel whole", current.Tensors[wide].Name))
	}
	return warnings
}

// layout is which tensors a round takes, and where their values lie in a contribution's buffer.
type layout struct {
	// tensors is all of the session's. Their values must not be read.
	tensors []state.Tensor
	// starts is by tensor, and negative for one outside the round's fragment.
	starts   []int64
	bytes    int64
	fragment int
}

func newLayout(current *state.State, rounds *pb.Rounds, step uint64) *layout {
	fragments := settings.Fragments(rounds)
	l := &layout{tensors: current.Tensors, starts: make([]int64, len(current.Tensors)), fragment: int(step % fragments)}
	for i, fragment := range assignFragments(l.tensors, int(fragments)) {
		l.starts[i] = -1
		if fragment == l.fragment {
			l.starts[i] = l.bytes
			l.bytes += aligned(l.tensors[i].Bytes())
		}
	}
	return l
}

func aligned(bytes int64) int64 { return (bytes + 7) &^ 7 }

func (l *layout) takes(index int) bool { return l.starts[index] >= 0 }

// scope ends a sentence about the tensors that a contribution must have.
func (l *layout) scope() string {
	if !slices.Contains(l.starts, -1) {
		return ""
	}
	return " of the step's fragment, and join again if tensors have been added or removed"
}

// check refuses a layout that was made for other tensors than a state has.
func (l *layout) check(current *state.State) error {
	for i, t := range current.Tensors {
		if i >= len(l.tensors) || l.tensors[i].Name != t.Name || !l.tensors[i].Fits(t.Spec) {
			return changedTensor(t.Name)
		}
	}
	if len(l.tensors) > len(current.Tensors) {
		return changedTensor(l.tensors[len(current.Tensors)].Name)
	}
	return nil
}

func changedTensor(name string) error {
	return fault.Invalid("tensor %q was added, changed or removed during the round; read the state again", name)
}

func slotOf(t *state.Spec) pb.Slot {
	if t.Buffer {
		return state.Parameters
	}
	return state.Gradient
}
