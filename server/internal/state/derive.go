package state

import (
	"bytes"
	"cmp"
	"errors"
	"maps"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

// Assemble builds a state from a description, taking the slots of each tensor from where source says. Convert
// may be nil, or alter each piece on its way.
func (p *Pool) Assemble(
	description *pb.State, source func(index int, slot pb.Slot) *Tensor, convert func(*Tensor, Piece) error,
) (*State, error) {
	attempt, err := p.Load(description, false)
	if err != nil {
		return nil, err
	}
	defer attempt.Abort()
	for index := range description.GetTensors() {
		for _, slot := range StoredSlots {
			t := source(index, slot)
			if t == nil || !t.Holds(slot) {
				continue
			}
			add := func(data []byte, offset int64) error {
				piece := Piece{Tensor: index, Slot: slot, Offset: offset, Data: data}
				if convert != nil {
					if err := convert(t, piece); err != nil {
						return err
					}
				}
				return attempt.Apply(piece)
			}
			if t.Count == 0 {
				err = add(nil, 0)
			} else {
				err = t.Scan(slot, add)
			}
			if err != nil {
				return nil, err
			}
		}
	}
	if _, err := attempt.Finish(); err != nil {
		return nil, err
	}
	return attempt.Commit(), nil
}

// Derive returns a copy of the state in another pool, with changes that may be nil.
func (s *State) Derive(pool *Pool, changes *pb.Changes) (*State, error) {
	description, err := s.describeChanged(changes)
	if err != nil {
		return nil, err
	}
	if s.IsSaved() && pool == s.pool {
		return s.withChanges(description)
	}
	rule := optimizer.Rule(description.GetRule())
	source := func(index int, slot pb.Slot) *Tensor {
		if slot != Parameters && changes.GetZeroVelocity() {
			return nil
		}
		return &s.Tensors[index]
	}
	return pool.Assemble(description, source, func(t *Tensor, p Piece) (err error) {
		if p.Slot != Velocity || rule == s.Rule {
			return nil
		}
		if lr := s.Groups[t.Group].LR; t.DType == tensor.Float32 {
			err = optimizer.ConvertVelocity(tensor.View[float32](p.Data), s.Rule, rule, lr)
		} else {
			err = optimizer.ConvertVelocity(tensor.View[float64](p.Data), s.Rule, rule, lr)
		}
		if bad, ok := errors.AsType[*optimizer.NotFiniteError](err); ok {
			bad.Index += int(p.Offset)
			return fault.NotFinite(t.Name, int64(bad.Index), "%v", bad)
		} else if err != nil {
			return fault.Invalid("tensor %q: %v", t.Name, err)
		}
		return nil
	})
}

func (s *State) describeChanged(changes *pb.Changes) (*pb.State, error) {
	if s.IsSaved() {
		return s.changedSaved(changes)
	}
	rule, err := optimizer.ParseRule(cmp.Or(changes.GetRule(), string(s.Rule)))
	switch convert, zero := changes.GetConvertVelocity(), changes.GetZeroVelocity(); {
	case err != nil:
		return nil, fault.Invalid("%.400v", err)
	case convert && zero:
		return nil, fault.Invalid("ask either to convert the velocity or to zero it, not both")
	case convert && !s.Rule.ConvertsTo(rule):
		return nil, fault.Invalid("velocity converts only between the rules momentum and heavy-ball, not from %s to %s",
			s.Rule, rule)
	case rule != s.Rule && !convert && !zero:
		return nil, fault.Invalid("the state is of rule %s, and its velocity means something else under %s; "+
			"ask for zero velocity or, between momentum and heavy-ball, to convert it", s.Rule, rule)
	}
	changed := &State{Rule: rule, Groups: s.Groups}
	if rule != s.Rule {
		changed.Groups = make([]optimizer.Hyperparameters, len(s.Groups))
		for i, h := range s.Groups {
			changed.Groups[i] = rule.Inherit(h)
		}
	}
	if len(changes.GetGroups()) > len(s.Groups) {
		return nil, fault.Invalid("there are changes for %d groups, but the state has %d",
			len(changes.GetGroups()), len(s.Groups))
	}
	changed.Groups, err = changed.ChangedGroups(changes.GetHyperparameters(), changes.GetGroups())
	if err != nil {
		return nil, err
	}
	description := s.Describe()
	description.Rule, description.Groups = string(rule), changed.DescribeGroups()
	description.WorkerExtra = s.WorkerExtra
	for _, t := range description.GetTensors() {
		if changes.GetZeroVelocity() {
			t.Updates = 0
		}
		// The new session issues its own first probe.
		if rule != s.Rule || changed.Groups[t.GetGroup()].Momentum != s.Groups[t.GetGroup()].Momentum {
			t.ProbeMomentum = nil
		}
	}
	return description, nil
}

var errDiffers = errors.New("the slots differ")

// Equal reports whether two states are the same bit for bit, whatever the order of their tensors.
func (s *State) Equal(other *State) (bool, error) {
	mine, theirs := &pb.State{Groups: s.DescribeGroups()}, &pb.State{Groups: other.DescribeGroups()}
	if s.Rule != other.Rule || s.Step != other.Step || len(s.Tensors) != len(other.Tensors) ||
		!proto.Equal(mine, theirs) ||
		!bytes.Equal(s.Extra, other.Extra) || !maps.EqualFunc(s.WorkerExtra, other.WorkerExtra, bytes.Equal) {
		return false, nil
	}
	if s.IsSaved() && s.Values == other.Values {
		return true, nil
	}
	piece := make([]byte, PieceBytes)
	for _, t := range s.Tensors {
		index, found := other.Find(t.Name)
		u := &other.Tensors[index]
		if !found || !t.Fits(u.Spec) || t.Group != u.Group || t.Updates != u.Updates ||
			t.ProbeMomentum != u.ProbeMomentum {
			return false, nil
		}
		for _, slot := range StoredSlots {
			if t.Holds(slot) != u.Holds(slot) {
				return false, nil
			} else if !t.Holds(slot) {
				continue
			}
			err := t.Scan(slot, func(data []byte, offset int64) error {
				if err := u.Read(slot, piece[:len(data)], offset); err != nil || bytes.Equal(data, piece[:len(data)]) {
					return err
				}
				return errDiffers
			})
			if errors.Is(err, errDiffers) {
				return false, nil
			} else if err != nil {
				return false, err
			}
		}
	}
	return true, nil
}
