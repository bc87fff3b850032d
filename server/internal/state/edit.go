package state

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

const (
	// MaxExtra is the size limit of the harness state, and of each worker's.
	MaxExtra = 1 << 20
	// MaxWorkers is the most worker names in a session.
	MaxWorkers = 4096

	maxRank = 32
	// recordBytes is roughly what a state and its spare spend on keeping track of one tensor or group.
	recordBytes = 1 << 10
	// maxDescription lets a state's description, harness state and first chunks share a 4 MiB message.
	maxDescription = 1536 << 10
	// maxCount keeps counters exact in JSON.
	maxCount = 1 << 53
)

// Edit is all of a change but its chunks.
type Edit = storagev1.Edit

// edit applies to a successor everything that needs no values.
func (s *State) edit(edit *Edit) error {
	groups, err := s.ChangedGroups(edit.GetHyperparameters(), edit.GetGroups())
	if err != nil {
		return err
	}
	sameSlots := func(a, b optimizer.Hyperparameters) bool { return a == b || s.writes(a) == s.writes(b) }
	mayGrow := len(edit.GetAddTensors()) > 0 || len(edit.GetWorkerExtra()) > 0 || len(edit.GetExtra()) > len(s.Extra) ||
		!slices.EqualFunc(groups, s.Groups, sameSlots) || s.gainsHeld(edit)
	s.setGroups(groups)
	if err := s.removeTensors(edit.GetRemoveTensors()); err != nil {
		return err
	}
	if len(s.Tensors)+len(edit.GetAddTensors()) == 0 {
		return fault.Invalid("the change removes every tensor; keep or add one, or delete the session")
	}
	if len(edit.GetAddTensors()) > 0 {
		if err := s.addTensors(edit.GetAddTensors()); err != nil {
			return err
		}
	}
	if edit.Extra != nil {
		if err := CheckExtra(edit.GetExtra()); err != nil {
			return err
		}
		s.Extra = edit.GetExtra()
	}
	if err := s.setWorkerExtra(edit.GetWorkerExtra()); err != nil {
		return err
	}
	if mayGrow {
		return s.admit(edit)
	}
	return nil
}

// writes returns the slots that an update writes in a group with these hyperparameters.
func (s *State) writes(h optimizer.Hyperparameters) optimizer.SlotSet {
	return s.Rule.Plan(h, optimizer.Progress{}).Writes()
}

// CheckExtra refuses harness state that is too large.
func CheckExtra(extra []byte) error {
	if len(extra) > MaxExtra {
		return fault.Limit("the harness state has %d bytes, and the limit is %d; keep large arrays as buffers",
			len(extra), MaxExtra)
	}
	return nil
}

func (s *State) setWorkerExtra(changes map[string][]byte) error {
	if len(changes) == 0 {
		return nil
	}
	merged := make(map[string][]byte, len(s.WorkerExtra))
	maps.Copy(merged, s.WorkerExtra)
	for worker, extra := range changes {
		if err := cmp.Or(fault.CheckName("worker", worker), CheckExtra(extra)); err != nil {
			return err
		}
		merged[worker] = extra
		if len(extra) == 0 {
			delete(merged, worker)
		}
	}
	if len(merged) > MaxWorkers {
		return fault.Limit("%d workers have harness state, and the limit is %d", len(merged), MaxWorkers)
	}
	s.WorkerExtra = merged
	return nil
}

// removeTensors keeps the order of the tensors that remain.
func (s *State) removeTensors(names []string) error {
	if len(names) == 0 {
		return nil
	}
	s.index = maps.Clone(s.index)
	for _, name := range names {
		if _, found := s.index[name]; !found {
			return fault.Invalid("the session has no tensor %.600q to remove, or it is listed twice", name)
		}
		delete(s.index, name)
	}
	remaining := make([]Tensor, 0, len(s.index))
	for _, t := range s.Tensors {
		if _, stays := s.index[t.Name]; stays {
			s.index[t.Name] = len(remaining)
			remaining = append(remaining, t)
		} else {
			t.eachBlock((*block).release)
		}
	}
	s.Tensors = remaining
	return nil
}

func (p *Pool) checkTensorCount(count int) error {
	if most := p.MaxTensors; most > 0 && count > most {
		return fault.Limit("the session would have %d tensors, and this server's limit is %d; join small tensors, "+
			"or raise --max-tensors", count, most)
	}
	return nil
}

func (s *State) addTensors(added []*pb.Tensor) error {
	if err := s.pool.checkTensorCount(len(s.Tensors) + len(added)); err != nil {
		return err
	}
	index := make(map[string]int, len(s.Tensors)+len(added))
	maps.Copy(index, s.index)
	s.index = index
	for _, described := range added {
		t, err := s.newTensor(described)
		if err != nil {
			return err
		}
		s.index[t.Name], s.Tensors = len(s.Tensors), append(s.Tensors, t)
	}
	// Only what never changes is measured, or steps could make a state that is refused when it is loaded.
	fixed := s.Describe().GetTensors()
	for _, t := range fixed {
		t.Updates, t.ProbeMomentum = 0, nil
	}
	if size := proto.Size(&pb.State{Tensors: fixed}); size > maxDescription {
		return fault.Limit("the names and shapes of %d tensors take %d bytes, and the limit is %d; use fewer "+
			"tensors or shorter names",
			len(s.Tensors), size, maxDescription)
	}
	return nil
}

func (s *State) newTensor(described *pb.Tensor) (Tensor, error) {
	name, dtype := described.GetName(), cmp.Or(described.GetDtype(), tensor.Float64)
	_, repeated := s.index[name]
	count, countable := tensor.Count(dtype, described.GetShape())
	err := fault.CheckTensorName(name)
	switch momentum := described.GetProbeMomentum(); {
	case err != nil:
	case repeated:
		err = fault.Invalid("tensor %q is declared twice; a tied weight is one tensor", name)
	case tensor.Size(dtype) == 0:
		err = fault.Invalid("tensor %q has the unknown type %d", name, dtype)
	case !described.GetBuffer() && dtype != tensor.Float32 && dtype != tensor.Float64:
		err = fault.Invalid("tensor %q is %s; send float32 or float64, or mark it as a buffer",
			name, tensor.TypeName(dtype))
	case len(described.GetShape()) > maxRank:
		err = fault.Limit("tensor %q has %d dimensions, and the limit is %d", name, len(described.GetShape()), maxRank)
	case !countable && tensor.IsPacked(dtype):
		err = fault.Invalid("tensor %q is %s, and the shape %v does not fill whole bytes",
			name, tensor.TypeName(dtype), described.GetShape())
	case !countable:
		err = fault.Limit("tensor %q has the shape %v, which is past any limit on size", name, described.GetShape())
	case int(described.GetGroup()) >= max(len(s.Groups), 1):
		err = fault.Invalid("tensor %q is in group %d, but the last group is %d",
			name, described.GetGroup(), len(s.Groups)-1)
	case described.GetUpdates() > maxCount:
		err = fault.Invalid("tensor %q has had %d updates, and the limit is 2^53", name, described.GetUpdates())
	case described.ProbeMomentum != nil && (!s.Rule.Probes() || math.IsNaN(momentum) || momentum < 0 || momentum >= 1):
		err = fault.Invalid("tensor %q has the probe momentum %v; it needs a rule that probes, and to be at least 0 "+
			"and less than 1", name, momentum)
	}
	if err != nil {
		return Tensor{}, err
	}
	spec := &Spec{
		Name: name, DType: dtype, Shape: described.GetShape(), Count: count, Group: int(described.GetGroup()),
		Buffer: described.GetBuffer(),
	}
	t := Tensor{Spec: spec, Updates: described.GetUpdates(), ProbeMomentum: described.GetProbeMomentum()}
	if described.ProbeMomentum == nil {
		s.issueProbe(&t)
	}
	return t, nil
}

// issueProbe makes the tensor's next probe with its group's present momentum.
func (s *State) issueProbe(t *Tensor) {
	if s.Has(t, Probe) {
		t.ProbeMomentum = s.Groups[t.Group].Momentum
	}
}

// admit asks for room for the state as it will be once every tensor has been updated.
func (s *State) admit(edit *Edit) error {
	writes := make([]optimizer.SlotSet, len(s.Groups))
	for i, h := range s.Groups {
		writes[i] = s.writes(h)
	}
	var total int64
	description := len(s.Extra) + recordBytes*(len(s.Tensors)+len(s.Groups))
	for _, t := range s.Tensors {
		description += len(t.Name)
		slots := t.written() | optimizer.SlotParameters.Set()
		if !t.Buffer {
			slots |= writes[t.Group]
		}
		for range slots.All() {
			total = min(total+t.Bytes(), 1<<60)
		}
		if t.Holds(Held) || t.isQuantizedBy(edit) {
			total = min(total+t.Bytes(), 1<<60)
		}
	}
	for _, extra := range s.WorkerExtra {
		total += int64(len(extra))
	}
	if err := s.pool.Admit(total); err != nil {
		return err
	}
	return s.pool.Reserve(Description, int64(description))
}
