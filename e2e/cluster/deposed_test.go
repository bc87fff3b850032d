//go:build cluster && linux

package cluster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

var unlogged = client.WithSettings(client.Settings{Durability: client.DurableCheckpoints})

// Two servers without etcd show what a node does that has lost a session and has not been told.
func TestADeposedOwner(t *testing.T) {
	store, location := clustertest.StartS3(t, "127.0.0.1", t.TempDir()), clustertest.NewLocation()
	deposed, successor := clustertest.NewServer(t, store.Address, location), clustertest.NewServer(t, store.Address, location)
	deposed.Start()
	successor.Start()
	here, there := servertest.Connect(t, deposed.Address), servertest.Connect(t, successor.Address)
	start := func(t *testing.T) *client.State { return servertest.NewTwin(t, optimizer.SGD, 10).Start }
	// step retries as any client may, and moves nothing.
	step := func(t *testing.T, header *pb.StepHeader) (answer *pb.StepResponse, err error) {
		for range 2 {
			stream, openErr := bare(t, deposed).Step(t.Context())
			require.NoError(t, openErr)
			require.NoError(t, stream.Send(&pb.StepRequest{Header: header}))
			if answer, err = stream.Recv(); !isUnavailable(err) {
				break
			}
		}
		return answer, err
	}

	t.Run("reads what is current", func(t *testing.T) {
		old := servertest.Create(t, here, "read", start(t))
		servertest.Train(t, servertest.Open(t, there, "read"), 2)
		listed, err := here.Sessions(t.Context(), "read")
		require.NoError(t, err)
		assert.EqualValues(t, 2, listed[0].GetPosition().GetStep())
		require.NoError(t, old.Refresh(t.Context()))
		assert.EqualValues(t, 2, old.StepCount())
	})
	t.Run("does not refuse a step that is current", func(t *testing.T) {
		servertest.Create(t, here, "refusal", start(t))
		servertest.Train(t, servertest.Open(t, there, "refusal"), 2)
		answer, err := step(t, &pb.StepHeader{Session: "refusal", Step: 2})
		require.NoError(t, err)
		assert.EqualValues(t, 3, answer.GetCommit().GetPosition().GetStep())
	})
	t.Run("answers a repeat with what is current", func(t *testing.T) {
		servertest.Create(t, here, "repeat", start(t))
		header := &pb.StepHeader{Session: "repeat", Id: &pb.RequestId{Writer: "w", Number: 1}}
		_, err := step(t, header)
		require.NoError(t, err)
		servertest.Train(t, servertest.Open(t, there, "repeat"), 2)
		answer, err := step(t, header)
		require.NoError(t, err)
		assert.True(t, answer.GetCommit().GetRepeated())
		assert.EqualValues(t, 3, answer.GetCommit().GetPosition().GetStep())
	})
	t.Run("leaves the next session of the name alone", func(t *testing.T) {
		old := servertest.Create(t, here, "reborn", start(t))
		info, err := old.Info(t.Context())
		require.NoError(t, err)
		require.NoError(t, there.Handle("reborn").Delete(t.Context()))
		reborn := servertest.Create(t, there, "reborn", start(t))
		_, err = bare(t, deposed).DeleteSession(t.Context(), &pb.DeleteSessionRequest{Session: "reborn", SessionId: info.GetId()})
		assert.ErrorContains(t, err, "no session")
		_, err = old.Step(t.Context(), servertest.NextGradient(old))
		assert.ErrorIs(t, err, client.ErrTimelineChanged)
		servertest.Train(t, reborn, 1)
	})
	t.Run("soon stops taking unlogged steps, and says that they are lost", func(t *testing.T) {
		old := servertest.Create(t, here, "unlogged", start(t), unlogged)
		servertest.Train(t, old, 2)
		_, err := old.Checkpoint(t.Context(), "two")
		require.NoError(t, err)
		servertest.Train(t, old, 1)
		require.EqualValues(t, 2, servertest.Open(t, there, "unlogged").StepCount())
		require.Eventually(t, func() bool {
			_, err = old.Step(t.Context(), servertest.NextGradient(old))
			return err != nil
		}, recovery, 20*time.Millisecond)
		assert.ErrorIs(t, err, client.ErrTimelineChanged)
	})
}

func TestUnloggedStepsAreHandedOver(t *testing.T) {
	f := startFleet(t, "--lease", "4s")
	twin := servertest.NewTwin(t, optimizer.Nesterov, modelSize)
	s := servertest.Create(t, f.connect(0), "run", twin.Start, unlogged)
	servertest.Train(t, s, 3)
	owner, other := f.owner(s.Handle)
	listed, err := servertest.Connect(t, other.Address).Sessions(t.Context(), "")
	require.NoError(t, err)
	assert.EqualValues(t, 3, listed[0].GetPosition().GetStep())
	answer, err := bare(t, other.Process).ListSessions(t.Context(), &pb.ListSessionsRequest{})
	require.NoError(t, err)
	assert.EqualValues(t, 3, answer.GetSessions()[0].GetPosition().GetStep(), "only the owner knows")

	owner.Stop()
	servertest.Train(t, s, 3)
	owner.Start()
	owner, other = f.owner(s.Handle)
	owner.etcd.Refuse(true)
	owner.etcd.Cut()
	awaitNodes(t, other, 2)
	servertest.Train(t, s, 3)
	twin.RequireSame(s, 9)
}
