package state

import (
	"math"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/parts"
)

// NoRule is the rule of a session that advances by saves. Its tensors are all buffers, and their values lie in the
// store and never in the pool.
const NoRule optimizer.Rule = "none"

// blockRecordBytes is roughly what a saved state spends on keeping track of one block of 4 MiB.
const blockRecordBytes = 128

// IsSaved reports whether the state is one of a session without a rule.
func (s *State) IsSaved() bool { return s.Rule == NoRule }

// Saved returns a state with stored values, which it retains. Changes are those that wait for the script.
func (p *Pool) Saved(values *parts.Values, extra []byte, changes []*pb.Hyperparameters) (*State, error) {
	description := &pb.State{Step: values.Manifest.GetStep(), Extra: extra, Groups: changes}
	for _, t := range values.Tensors {
		description.Tensors = append(description.Tensors, &pb.Tensor{Name: t.Name, Dtype: t.DType, Shape: t.Shape})
	}
	s, err := p.describeSaved(description)
	if err != nil {
		return nil, err
	}
	s.attach(values.Retain())
	return s, nil
}

// OpenSaved is Saved for a manifest that was read from the store.
func (p *Pool) OpenSaved(manifest *parts.Manifest, extra []byte, changes []*pb.Hyperparameters) (*State, error) {
	values, err := p.Shelf.Open(manifest)
	if err != nil {
		return nil, err
	}
	defer values.Release()
	return p.Saved(values, extra, changes)
}

// describeSaved returns a state that has no values yet.
func (p *Pool) describeSaved(description *pb.State) (*State, error) {
	s := &State{Rule: NoRule, Step: description.GetStep(), Extra: description.GetExtra(), pool: p}
	if s.Step > maxCount {
		return nil, fault.Invalid("the state is at step %d, and the limit is 2^53", s.Step)
	}
	if len(description.GetWorkerExtra()) > 0 {
		return nil, errNoWorkers
	}
	if err := CheckExtra(s.Extra); err != nil {
		return nil, err
	}
	if err := s.setChanges(description.GetGroups()); err != nil {
		return nil, err
	}
	buffers := make([]*pb.Tensor, len(description.GetTensors()))
	for i, t := range description.GetTensors() {
		buffers[i] = &pb.Tensor{Name: t.GetName(), Dtype: t.GetDtype(), Shape: t.GetShape(), Buffer: true}
	}
	if err := s.addTensors(buffers); err != nil {
		return nil, err
	}
	var bytes, overhead int64
	for _, t := range s.Tensors {
		bytes = min(bytes+t.Bytes(), 1<<60)
		overhead += recordBytes + int64(len(t.Name))
	}
	if err := p.AdmitSaved(bytes, len(s.Tensors)); err != nil {
		return nil, err
	}
	return s.Retain(), p.Reserve(Description, overhead+int64(len(s.Extra))+blockRecordBytes*min(bytes>>22, 1<<19))
}

var errNoWorkers = fault.Invalid("a session without a rule has no workers, so it keeps no harness state for them")

// AdmitSaved refuses a saved state that is past the server's limits.
func (p *Pool) AdmitSaved(bytes int64, tensors int) error {
	if p.MaxSavedBytes > 0 && bytes > p.MaxSavedBytes {
		return fault.Limit("the state has at least %d bytes, and this server's limit is %d; raise --max-session-bytes",
			bytes, p.MaxSavedBytes)
	}
	return p.checkTensorCount(tensors)
}

// attach takes over the values of the state's tensors, which are in the same order.
func (s *State) attach(values *parts.Values) {
	s.Values = values
	for i := range s.Tensors {
		s.Tensors[i].saved, s.Tensors[i].savedIndex = values, i
	}
}

// setChanges keeps hyperparameters for the script to take up. Only the script knows which of them it has.
func (s *State) setChanges(changes []*pb.Hyperparameters) (err error) {
	if len(changes) > maxGroups {
		return fault.Limit("there are %d groups, and the limit is %d", len(changes), maxGroups)
	}
	for _, group := range changes {
		group.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
			if number, isNumber := value.Interface().(float64); isNumber && (!(number >= 0) || math.IsInf(number, 0)) {
				err = fault.Invalid("%s is %v, but must be finite and at least 0", field.Name(), number)
			}
			return err == nil
		})
		if err != nil {
			return err
		}
	}
	if slices.ContainsFunc(changes, func(group *pb.Hyperparameters) bool { return proto.Size(group) > 0 }) {
		s.changes = changes
	}
	return nil
}

// changedSaved describes a saved state with more changes. The first of its groups is for all, and the rest are by
// index.
func (s *State) changedSaved(changes *pb.Changes) (*pb.State, error) {
	if rule := changes.GetRule(); rule != "" && rule != string(NoRule) {
		return nil, fault.Invalid("the state was saved by its script, and cannot go on under the rule %.100s; "+
			"export its weights with --weights, and import those", rule)
	}
	if changes.GetConvertVelocity() || changes.GetZeroVelocity() {
		return nil, fault.Invalid("the state was saved by its script, so the server cannot tell its velocity; " +
			"reset the optimizer in the script")
	}
	groups := make([]*pb.Hyperparameters, max(len(s.changes), 1+len(changes.GetGroups())))
	for i := range groups {
		groups[i] = &pb.Hyperparameters{}
		if i < len(s.changes) {
			proto.Merge(groups[i], s.changes[i])
		}
		if i == 0 {
			proto.Merge(groups[i], changes.GetHyperparameters())
			continue
		}
		given := changes.GetHyperparameters().ProtoReflect()
		given.Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
			groups[i].ProtoReflect().Clear(field)
			return true
		})
		if i <= len(changes.GetGroups()) {
			proto.Merge(groups[i], changes.GetGroups()[i-1])
		}
	}
	description := s.Describe()
	description.Groups = groups
	return description, nil
}

// withChanges returns a saved state of the same pool with other changes, which shares the values.
func (s *State) withChanges(description *pb.State) (*State, error) {
	return s.pool.Saved(s.Values, s.Extra, description.GetGroups())
}

// saving is how an attempt builds a saved state: the pieces go to the store as they come.
type saving struct {
	// writer is nil until it is needed, since a state that is only described has no shelf.
	writer *parts.Writer
	// shards is by tensor, and current is the one whose pieces are coming.
	shards  []*parts.Shard
	current *parts.Incoming
}

func (p *Pool) loadSaved(description *pb.State) (*Attempt, error) {
	next, err := p.describeSaved(description)
	if err != nil {
		return nil, err
	}
	a := &Attempt{Intake: NewIntake(next), next: next, saving: &saving{shards: make([]*parts.Shard, len(next.Tensors))}}
	a.unspecified = Parameters
	return a, nil
}

// replaySave is Replay for a save, whose state is whole from the start.
func (s *State) replaySave(edit *Edit) (*Attempt, error) {
	next, err := s.pool.OpenSaved(edit.GetSave(), edit.GetExtra(), nil)
	if err != nil {
		return nil, err
	}
	return &Attempt{Intake: NewIntake(&State{}), next: next, saving: &saving{}}, nil
}

func (a *Attempt) openWriter() (err error) {
	p := a.next.pool
	if p.Shelf == nil {
		p.Shelf, err = p.NewShelf()
	}
	if a.saving.writer == nil && err == nil {
		a.saving.writer, err = p.Shelf.NewWriter(nil)
	}
	return err
}

func (a *Attempt) declare(index int) (*parts.Incoming, error) {
	if err := a.openWriter(); err != nil {
		return nil, err
	}
	t := a.next.Tensors[index]
	a.saving.shards[index] = &parts.Shard{Name: t.Name, Dtype: t.DType, Shape: t.Shape}
	return a.saving.writer.Declare(a.saving.shards[index], nil)
}

func (a *Attempt) applySaved(p Piece, first bool) (err error) {
	s := a.saving
	if len(p.Data) == 0 {
		return nil
	}
	if first || s.shards[p.Tensor] == nil {
		if s.current != nil && s.current.Missing > 0 {
			return fault.Invalid("tensor %q begins before the last has ended; a session without a rule takes its "+
				"tensors one after another", a.next.Tensors[p.Tensor].Name)
		}
		s.current, err = a.declare(p.Tensor)
		if err != nil {
			return err
		}
	}
	return s.writer.Write(s.current, p.Data)
}

func (a *Attempt) finishSaved() error {
	if a.next.Values != nil {
		return nil
	}
	if err := a.openWriter(); err != nil {
		return err
	}
	for index, t := range a.next.Tensors {
		if a.saving.shards[index] != nil {
			continue
		}
		if t.Count > 0 {
			return fault.Invalid("tensor %q is declared, but its values were not sent", t.Name)
		}
		if _, err := a.declare(index); err != nil {
			return err
		}
	}
	manifest, err := a.saving.writer.Finish()
	if err != nil {
		return err
	}
	manifest.Step, manifest.Shards = a.next.Step, a.saving.shards
	values, err := a.next.pool.Shelf.Open(manifest)
	if err != nil {
		return err
	}
	a.next.attach(values)
	return nil
}

func (s *saving) close() {
	if s != nil && s.writer != nil {
		s.writer.Close()
	}
}

// refuseStep says how a session without a rule advances.
func refuseStep() error {
	return fault.Invalid("the session has no rule, so it takes saves and not steps; save its new state instead")
}
