package state

import (
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/internal/storagev1"
)

// Origin returns what a resume must match, for a session that is created from the state.
func (s *State) Origin() *storagev1.Origin {
	if s.IsSaved() { // Its tensors are the script's to change.
		return &storagev1.Origin{Rule: string(s.Rule)}
	}
	origin := &storagev1.Origin{Rule: string(s.Rule), Groups: s.DescribeGroups()}
	for _, t := range s.Tensors {
		origin.Tensors = append(origin.Tensors, t.Name)
	}
	return origin
}

// maxEarlierOrigins bounds what a long chain of forks remembers. The first of them always stays.
const maxEarlierOrigins = 16

// OriginAfter returns the origin of a state that was derived from another, so that the program that made the first
// resumes the second, as it is or with only the derivation's changes, wherever its schedule had got to.
func OriginAfter(origin *storagev1.Origin, before, after *State) *storagev1.Origin {
	if before.Rule != after.Rule {
		return after.Origin()
	}
	derived := proto.CloneOf(origin)
	was, now := before.DescribeGroups(), after.DescribeGroups()
	for i, group := range derived.GetGroups()[:min(len(derived.GetGroups()), len(now))] {
		changed, _ := Difference(was[i], now[i])
		proto.Merge(group, changed)
	}
	if !proto.Equal(derived, origin) {
		derived.Earlier = append(derived.Earlier, &storagev1.Origin{Groups: origin.GetGroups()})
	}
	if len(derived.GetEarlier()) > maxEarlierOrigins {
		derived.Earlier = slices.Delete(derived.Earlier, 1, 2)
	}
	return derived
}
