package archive

import (
	"cmp"
	"context"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	defaultInspected = 16
	maxInspected     = 4096
)

// Inspect replays up to a step, and watches what that step does to a slice of one tensor.
func (a *Archive) Inspect(ctx context.Context, request *pb.InspectStepRequest) (*pb.InspectStepResponse, error) {
	step := request.GetStep()
	if step == 0 {
		return nil, fault.Invalid("step 0 is where the session began; the first step to inspect is 1")
	}
	if request.GetCount() > maxInspected {
		return nil, fault.Limit("%d elements were asked for, and the limit is %d", request.GetCount(), maxInspected)
	}
	var response *pb.InspectStepResponse
	err := a.withFiles(ctx, func() error {
		s, err := a.stretchInto(step)
		if err != nil {
			return err
		}
		found, err := a.replayFrom(ctx, s.seq, s.lastSeq, stopAfter(step-1))
		if err != nil {
			return err
		}
		defer func() { found.State.Release() }()
		response, err = a.inspectNext(ctx, found, request)
		return err
	})
	return response, err
}

// stretchInto finds the stretch that holds the record of a step.
func (a *Archive) stretchInto(step uint64) (stretch, error) {
	latest := a.latest()
	if latest.State.IsSaved() {
		return stretch{}, fault.Invalid("session %q has no rule, so the server has seen none of its gradients; "+
			"read the states that it saved instead", a.name)
	}
	nearest := uint64(0)
	for _, s := range a.stretches(latest) {
		if s.step < step && step <= s.lastStep {
			return s, nil
		}
		if s.step < s.lastStep && (nearest == 0 || s.lastStep < step) {
			nearest = min(max(step, s.step+1), s.lastStep)
		}
	}
	if nearest == 0 {
		return stretch{}, notKept(latest.State.Step, "the log of session %q holds no step to inspect", a.name)
	}
	return stretch{}, notKept(nearest, "the log of session %q does not hold step %d; the nearest that it holds is %d",
		a.name, step, nearest)
}

// inspectNext replays one record. A window of the state before it is copied first, since replay is in place.
func (a *Archive) inspectNext(
	ctx context.Context, found *replica, request *pb.InspectStepRequest,
) (*pb.InspectStepResponse, error) {
	name := request.GetTensor()
	if name == "" && len(found.State.Tensors) == 1 {
		name = found.State.Tensors[0].Name
	}
	w := window{
		name: name, offset: int64(min(request.GetOffset(), 1<<62)),
		count: int64(cmp.Or(request.GetCount(), defaultInspected)),
	}
	before, err := w.read(found.State)
	if err != nil {
		return nil, err
	}
	var probeMomentum *float64
	var declared *state.Spec
	if index, existed := found.State.Find(name); existed {
		t := &found.State.Tensors[index]
		declared = t.Spec
		if found.State.Has(t, state.Probe) {
			probeMomentum = new(t.ProbeMomentum)
		}
	}
	overlay := func(next *state.State, p state.Piece) {
		if index, known := next.Find(name); known && index == p.Tensor {
			if declared != next.Tensors[index].Spec { // The step declares it anew.
				declared, probeMomentum = next.Tensors[index].Spec, nil
				clear(before)
			}
			before[p.Slot] = w.overlay(before[p.Slot], next.Tensors[index].Spec, p)
		}
	}
	if err := a.replay(ctx, found, found.Seq+1, watcher{piece: overlay}); err != nil {
		return nil, err
	}
	index, known := found.State.Find(name)
	if !known && name == "" {
		return nil, fault.Invalid("the session has %d tensors, such as %q; name one",
			len(found.State.Tensors), found.State.Tensors[0].Name)
	} else if !known {
		return nil, fault.Invalid("the session has no tensor %.600q at step %d", name, request.GetStep())
	}
	t := &found.State.Tensors[index]
	if w.offset >= max(t.Count, 1) {
		return nil, fault.Invalid("tensor %q has %d elements, so there is none at offset %d",
			name, t.Count, request.GetOffset())
	}
	if tensor.IsOpaque(t.DType) {
		return nil, fault.Invalid("tensor %q is %s, whose values are stored but not shown", name,
			tensor.TypeName(t.DType))
	}
	after, err := w.read(found.State)
	if err != nil {
		return nil, err
	}
	group := found.State.Groups[t.Group]
	response := &pb.InspectStepResponse{
		Rule: string(found.State.Rule), Tensor: name, Offset: request.GetOffset(),
		Summary:         found.note.GetSummary(),
		Hyperparameters: found.State.DescribeGroups()[t.Group], Momentum: cmp.Or(group.Momentum, group.Beta1),
		PreviousParameters: before[state.Parameters], PreviousVelocity: before[state.Velocity],
		Gradient: before[state.Gradient], Parameters: after[state.Parameters], Velocity: after[state.Velocity],
	}
	if probeMomentum != nil {
		response.Momentum = *probeMomentum
	}
	if response.PreviousVelocity == nil {
		response.PreviousVelocity = make([]float64, len(response.GetVelocity()))
	}
	for i, x := range response.GetParameters() {
		response.Displacement = append(response.Displacement, x-response.GetPreviousParameters()[i])
	}
	for _, v := range response.GetPreviousVelocity()[:len(response.GetGradient())] {
		carry := response.GetMomentum() * v
		if t.DType == tensor.Float32 {
			carry = float64(float32(response.GetMomentum()) * float32(v))
		}
		response.Carry = append(response.Carry, carry)
	}
	return response, nil
}

// window is a slice of one tensor.
type window struct {
	name          string
	offset, count int64
}

func (w window) length(t *state.Spec) int64 { return max(0, min(w.count, t.Count-w.offset)) }

// read returns the window's parameters and velocity, or nothing if the state lacks the tensor.
func (w window) read(held *state.State) (map[pb.Slot][]float64, error) {
	values := map[pb.Slot][]float64{}
	index, found := held.Find(w.name)
	if !found || w.length(held.Tensors[index].Spec) == 0 {
		return values, nil
	}
	t := &held.Tensors[index]
	data := make([]byte, w.length(t.Spec)*t.ElementSize())
	for _, slot := range []pb.Slot{state.Parameters, state.Velocity} {
		if err := t.Read(slot, data, w.offset); err != nil {
			return nil, err
		}
		values[slot] = tensor.Values(data, t.DType)
	}
	return values, nil
}

// overlay copies what a piece holds of the window into values, which it makes if they are nil.
func (w window) overlay(values []float64, t *state.Spec, p state.Piece) []float64 {
	if values == nil {
		values = make([]float64, w.length(t))
	}
	size := t.ElementSize()
	from, to := max(w.offset, p.Offset), min(w.offset+w.length(t), p.Offset+int64(len(p.Data))/size)
	if from < to {
		tensor.ToValues(values[from-w.offset:to-w.offset], p.Data[(from-p.Offset)*size:(to-p.Offset)*size], t.DType)
	}
	return values
}
