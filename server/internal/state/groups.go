package state

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/internal/fault"
)

const maxGroups = 4096

// hyperparameter ties a field of the message to one of optimizer.Hyperparameters.
type hyperparameter[T any] struct {
	name  string
	sent  **T
	value *T
}

// tie pairs the fields of the two forms. The flag bias_correction is left to the caller, as its sense differs.
func tie(sent *pb.Hyperparameters, h *optimizer.Hyperparameters) ([9]hyperparameter[float64], [4]hyperparameter[bool]) {
	return [...]hyperparameter[float64]{
			{"lr", &sent.Lr, &h.LR},
			{"momentum", &sent.Momentum, &h.Momentum},
			{"dampening", &sent.Dampening, &h.Dampening},
			{"weight_decay", &sent.WeightDecay, &h.WeightDecay},
			{"beta1", &sent.Beta1, &h.Beta1},
			{"beta2", &sent.Beta2, &h.Beta2},
			{"eps", &sent.Eps, &h.Eps},
			{"lr_decay", &sent.LrDecay, &h.LRDecay},
			{"initial_accumulator", &sent.InitialAccumulator, &h.InitialAccumulator},
		}, [...]hyperparameter[bool]{
			{"nesterov", &sent.Nesterov, &h.Nesterov},
			{"maximize", &sent.Maximize, &h.Maximize},
			{"amsgrad", &sent.Amsgrad, &h.AMSGrad},
			{"bias_correction", &sent.BiasCorrection, &h.NoBiasCorrection},
		}
}

func change(rule optimizer.Rule, h *optimizer.Hyperparameters, sent *pb.Hyperparameters) error {
	if sent == nil {
		return nil
	}
	numbers, flags := tie(sent, h)
	if err := take(rule, numbers[:]); err != nil {
		return err
	}
	if err := take(rule, flags[:]); err != nil {
		return err
	}
	if sent.BiasCorrection != nil {
		h.NoBiasCorrection = !sent.GetBiasCorrection()
	}
	return nil
}

func take[T any](rule optimizer.Rule, fields []hyperparameter[T]) error {
	for _, field := range fields {
		if *field.sent == nil {
			continue
		}
		if uses := rule.Uses(); !slices.Contains(uses, field.name) {
			return fmt.Errorf("%s is set, but rule %s does not use it: it takes %s", field.name, rule, strings.Join(uses, ", "))
		}
		*field.value = **field.sent
	}
	return nil
}

func give[T any](uses []string, fields []hyperparameter[T]) {
	for _, field := range fields {
		if slices.Contains(uses, field.name) {
			*field.sent = field.value
		}
	}
}

// DescribeGroups returns the hyperparameters that the rule reads.
func (s *State) DescribeGroups() []*pb.Hyperparameters {
	uses := s.Rule.Uses()
	described := make([]*pb.Hyperparameters, len(s.Groups))
	for i, h := range s.Groups {
		described[i] = &pb.Hyperparameters{}
		h.NoBiasCorrection = !h.NoBiasCorrection // The message points into this copy, and has the other sense.
		numbers, flags := tie(described[i], &h)
		give(uses, numbers[:])
		give(uses, flags[:])
	}
	return described
}

// ChangedGroups returns the state's groups with changes to all of them, and then to each by index.
func (s *State) ChangedGroups(all *pb.Hyperparameters, each []*pb.Hyperparameters) ([]optimizer.Hyperparameters, error) {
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

// slotsOf returns which slots a rule can hold, under any hyperparameters.
func slotsOf(rule optimizer.Rule) (can [MaxSecondMoment + 1]bool) {
	can[Parameters] = true
	everything := optimizer.Hyperparameters{Momentum: 0.5, AMSGrad: true}
	can[Velocity], can[SecondMoment], can[MaxSecondMoment] = rule.Plan(everything, optimizer.Progress{}).Writes()
	return can
}
