package machine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/state"
)

func TestNewNamesReplaceThoseThatHaveBeenGoneLongest(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(2)}, "steady", "killed", "polite", "waiting")
	for i := len(s.members); i < state.MaxWorkers; i++ {
		name := fmt.Sprint("busy-", i)
		s.members[name] = &storagev1.Member{Writer: name, Since: timestamppb.New(s.now)}
		s.actors[name] = &actor{}
	}
	s.send("waiting")
	s.freeze("waiting")
	s.pass(time.Second)
	s.freeze("killed")
	s.pass(time.Second)
	s.leave("polite")
	s.pass(40 * time.Second)

	s.join("steady")
	require.Contains(t, s.members, "killed", "a name that is known needs no room")
	s.join("first")
	require.NotContains(t, s.members, "killed")
	require.Contains(t, s.members, "polite")
	s.join("second")
	require.NotContains(t, s.members, "polite")
	require.Len(t, s.members, state.MaxWorkers)

	require.Empty(t, s.m.MakeRoom(s.now, "third"), "the others are alive, or in the round")
	err := machine.NewAccount(s.session()).Seat(s.now, "third", "third")
	require.True(t, fault.Has(err, pb.Reason_REASON_LIMIT), err)
}
