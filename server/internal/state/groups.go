package state

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

const maxGroups = 4096

var hyperparameterFields = (&pb.Hyperparameters{}).ProtoReflect().Descriptor().Fields()

// change sets what a message holds. Its fields have the names that the rules use.
func change(rule optimizer.Rule, h *optimizer.Hyperparameters, sent *pb.Hyperparameters) (err error) {
	sent.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		err = rule.Set(h, string(field.Name()), value.Interface())
		return err == nil
	})
	return err
}

// DescribeGroups returns the hyperparameters that the rule reads.
func (s *State) DescribeGroups() []*pb.Hyperparameters {
	if s.IsSaved() {
		return s.changes
	}
	uses := s.Rule.Uses()
	described := make([]*pb.Hyperparameters, len(s.Groups))
	for i := range s.Groups {
		described[i] = &pb.Hyperparameters{}
		message := described[i].ProtoReflect()
		for _, name := range uses {
			message.Set(hyperparameterFields.ByName(protoreflect.Name(name)),
				protoreflect.ValueOf(s.Groups[i].Get(name)))
		}
	}
	return described
}

// SharedGroups is DescribeGroups for a caller that only reads the result, as the answer to every step does.
func (s *State) SharedGroups() []*pb.Hyperparameters {
	if s.described == nil {
		return s.DescribeGroups()
	}
	return s.described
}

func (s *State) setGroups(groups []optimizer.Hyperparameters) {
	changed := !slices.Equal(groups, s.Groups)
	s.Groups = groups
	if changed {
		s.described = s.DescribeGroups()
	}
}

// ChangedGroups returns the state's groups with changes to all of them, and then to each by index.
func (s *State) ChangedGroups(
	all *pb.Hyperparameters, each []*pb.Hyperparameters,
) ([]optimizer.Hyperparameters, error) {
	if all == nil && len(each) == 0 && len(s.Groups) > 0 {
		return s.Groups, nil
	}
	if len(each) > maxGroups {
		return nil, fault.Limit("there are %d groups, and the limit is %d", len(each), maxGroups)
	}
	groups := slices.Clone(s.Groups)
	for len(groups) < max(len(each), 1) {
		groups = append(groups, s.Rule.Defaults())
	}
	for i := range groups {
		err := change(s.Rule, &groups[i], all)
		if err == nil && i < len(each) {
			err = change(s.Rule, &groups[i], each[i])
		}
		if err == nil {
			err = s.Rule.Validate(groups[i])
		}
		if err != nil && len(groups) > 1 {
			return nil, fault.Invalid("group %d: %v", i, err)
		} else if err != nil {
			return nil, fault.Invalid("%v", err)
		}
	}
	return groups, nil
}

// Difference returns the fields of after that are not as in before, and says in words how they differ.
func Difference(before, after *pb.Hyperparameters) (*pb.Hyperparameters, []string) {
	changed := proto.CloneOf(after)
	var words []string
	after.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		if was := before.ProtoReflect().Get(field); was.Equal(value) {
			changed.ProtoReflect().Clear(field)
		} else {
			words = append(words, fmt.Sprintf("%s was %v and is now %v", field.Name(), was, value))
		}
		return true
	})
	slices.Sort(words)
	return changed, words
}
