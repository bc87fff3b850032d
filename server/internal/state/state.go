// Package state is one run's state and the way it changes: Begin, Apply for each chunk, then Commit or
// Abort. Live steps, rounds, uploads and replay all go this way. It knows neither gRPC nor files.
//
// A State never changes once committed. An attempt writes to spare memory and commits a new State that shares
// what it did not touch, so steps are atomic and readers need no lock against them.
package state

import (
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/parts"
)

// State is a run at one moment. Whoever is handed one must Release it.
type State struct {
	Rule        optimizer.Rule
	Step        uint64
	Groups      []optimizer.Hyperparameters
	Tensors     []Tensor
	Extra       []byte
	WorkerExtra map[string][]byte
	// Values is set for a saved state.
	Values *parts.Values

	// changes stand in a saved state for its groups.
	changes []*pb.Hyperparameters
	// described is the groups as messages, which successors share until a hyperparameter changes.
	described []*pb.Hyperparameters
	index     map[string]int
	pool      *Pool
	refs      atomic.Int32
}

// Spec is what never changes about a tensor.
type Spec struct {
	Name   string
	DType  pb.DType
	Shape  []uint64
	Count  int64
	Group  int
	Buffer bool
}

// Tensor is a tensor as it is in one State, and is readable while that State is retained.
type Tensor struct {
	*Spec
	Updates       uint64
	ProbeMomentum float64
	// blocks is indexed by place. One that has never been written is nil, and reads as zeros.
	blocks [storedPlaces]*block
	// saved takes their place in a saved state.
	saved      *parts.Values
	savedIndex int
}

// Retain keeps the state readable until one more Release.
func (s *State) Retain() *State {
	s.refs.Add(1)
	return s
}

// Release may be called on nil.
func (s *State) Release() {
	if s != nil && s.refs.Add(-1) == 0 {
		s.eachBlock((*block).release)
		s.Values.Release()
	}
}

func (s *State) eachBlock(visit func(*block)) {
	for i := range s.Tensors {
		s.Tensors[i].eachBlock(visit)
	}
}

func (t *Tensor) eachBlock(visit func(*block)) {
	for _, b := range t.blocks {
		if b != nil {
			visit(b)
		}
	}
}

// counterpart returns this state's version of tensor number index of a related state, or nil if it has none.
func (s *State) counterpart(related *State, index int) *Tensor {
	if s == nil {
		return nil
	}
	spec := related.Tensors[index].Spec
	if index >= len(s.Tensors) || s.Tensors[index].Spec != spec {
		index = s.index[spec.Name] // Removals have moved it.
	}
	if index >= len(s.Tensors) || s.Tensors[index].Spec != spec {
		return nil
	}
	return &s.Tensors[index]
}

// successor returns a state with the same contents, whose fields and blocks may be replaced.
func (s *State) successor() *State {
	next := &State{
		Rule: s.Rule, Step: s.Step, Groups: s.Groups, Tensors: slices.Clone(s.Tensors),
		Extra: s.Extra, WorkerExtra: s.WorkerExtra, described: s.described, index: s.index, pool: s.pool,
	}
	next.eachBlock((*block).retain)
	return next.Retain()
}

// Find returns the index of a tensor.
func (s *State) Find(name string) (int, bool) {
	i, ok := s.index[name]
	return i, ok
}

// Size returns the number of elements in all tensors, and the bytes in all slots that have been written.
func (s *State) Size() (elements, bytes int64) {
	for i := range s.Tensors {
		elements += s.Tensors[i].Count
	}
	if s.Values != nil {
		return elements, s.Values.Bytes
	}
	s.eachBlock(func(b *block) { bytes += b.size })
	return elements, bytes
}

// Describe returns the state without its values and its workers' harness state.
func (s *State) Describe() *pb.State {
	description := &pb.State{Rule: string(s.Rule), Step: s.Step, Groups: s.DescribeGroups(), Extra: s.Extra}
	for _, t := range s.Tensors {
		described := &pb.Tensor{
			Name: t.Name, Dtype: t.DType, Shape: t.Shape, Group: uint32(t.Group), Buffer: t.Buffer, Updates: t.Updates,
		}
		if s.Has(&t, Probe) {
			described.ProbeMomentum = new(t.ProbeMomentum)
		}
		description.Tensors = append(description.Tensors, described)
	}
	return description
}

// Workers returns the names that have harness state, in order.
func (s *State) Workers() []string { return slices.Sorted(maps.Keys(s.WorkerExtra)) }

// Has reports whether a tensor of this state has a slot to send.
func (s *State) Has(t *Tensor, slot pb.Slot) bool {
	if slot == Probe {
		return s.Rule.Probes() && !t.Buffer
	}
	return t.Holds(slot)
}

// Holds reports whether a stored slot has been written.
func (t *Tensor) Holds(slot pb.Slot) bool {
	return t.block(slot) != nil || t.saved != nil && slot == Parameters
}

// block returns nil for a slot that has not been written, or is not stored.
func (t *Tensor) block(slot pb.Slot) *block {
	if place, _ := placeOf(slot); place != gradientPlace {
		return t.blocks[place]
	}
	return nil
}

// written returns the rule's slots that have been written.
func (t *Tensor) written() (slots optimizer.SlotSet) {
	for slot := range optimizer.SlotCount {
		if t.blocks[slot] != nil {
			slots |= slot.Set()
		}
	}
	return slots
}

// Bytes returns the size of one slot.
func (s *Spec) Bytes() int64 { return s.Count * s.ElementSize() }

func (s *Spec) ElementSize() int64 { return int64(tensor.Size(s.DType)) }

func (s *Spec) String() string {
	kind := "tensor"
	if s.Buffer {
		kind = "buffer"
	}
	return fmt.Sprintf("%s %s of shape %v in group %d", tensor.TypeName(s.DType), kind, s.Shape, s.Group)
}

// Fits reports whether the values of one tensor can stand in the other.
func (s *Spec) Fits(other *Spec) bool {
	return s.DType == other.DType && s.Buffer == other.Buffer && slices.Equal(s.Shape, other.Shape)
}

// Read fills dst with the elements of a stored slot or the probe, from an index on. Until there are held weights,
// they read as the parameters.
func (t *Tensor) Read(slot pb.Slot, dst []byte, index int64) error {
	if slot == Held && !t.Holds(Held) {
		slot = Parameters
	}
	if t.saved != nil && slot == Parameters {
		return t.saved.Read(t.savedIndex, nil, dst, index*t.ElementSize())
	}
	if slot != Probe {
		return t.block(slot).read(dst, index*t.ElementSize())
	}
	velocity := bufpool.Get(len(dst))
	defer bufpool.Put(velocity)
	if err := t.Read(Velocity, *velocity, index); err != nil {
		return err
	}
	if err := t.Read(Parameters, dst, index); err != nil {
		return err
	}
	if t.DType == tensor.Float32 {
		probe[float32](dst, *velocity, t.ProbeMomentum)
	} else {
		probe[float64](dst, *velocity, t.ProbeMomentum)
	}
	return nil
}

func probe[T optimizer.Float](x, v []byte, momentum float64) {
	optimizer.Probe(tensor.View[T](x), tensor.View[T](x), tensor.View[T](v), momentum)
}

// PieceBytes is the size in which whole slots are scanned: large enough to be cheap, and within the cache.
const PieceBytes = 256 << 10

// Scan hands a whole slot to visit, piece by piece.
func (t *Tensor) Scan(slot pb.Slot, visit func(data []byte, index int64) error) error {
	buffer := bufpool.Get(int(min(t.Bytes(), PieceBytes)))
	defer bufpool.Put(buffer)
	for offset := int64(0); offset < t.Bytes(); offset += PieceBytes {
		data, index := (*buffer)[:min(PieceBytes, t.Bytes()-offset)], offset/t.ElementSize()
		if err := t.Read(slot, data, index); err != nil {
			return err
		}
		if err := visit(data, index); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tensor) progress() optimizer.Progress {
	return optimizer.Progress{Updates: t.Updates, ProbeMomentum: t.ProbeMomentum}.Holding(t.written())
}
