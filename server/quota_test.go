package server_test

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

func (h *harness) granted(grant access.Grant) *harness {
	token, err := access.Create(h.config.Tokens, grant)
	require.NoError(h.t, err)
	return h.with(token)
}

func TestATeamAtItsQuotaIsRefusedBesideOneWhoseStepsNeverFail(t *testing.T) {
	const size, quota = 10_000, 16 << 20 // A step stores 80 kB.
	h := startWithTokens(t, server.Config{SnapshotRecords: 20})
	full := h.granted(access.Grant{Name: "full", Role: access.Admin, Prefix: "a.", MaxBytes: quota})
	colleague, other := h.as("colleague", access.Worker, "a.run"), h.as("other", access.Worker, "b.")
	ones := slices.Repeat([]float64{1}, size)
	state := vector("momentum", 1, 0, ones...)
	full.create("a.run", state)
	full.create("a.old", state)
	other.create("b.run", state)

	var neighbour sync.WaitGroup
	var ended atomic.Bool
	defer neighbour.Wait()
	defer ended.Store(true)
	neighbour.Go(func() {
		for step := uint64(0); !ended.Load() || step < quota/(8*size)+10; step++ {
			if !assert.NoError(t, second(other.tryStep(&pb.StepHeader{Session: "b.run", Step: step}, values("w", ones...)))) {
				return
			}
		}
	})

	var steps uint64
	step := func(h *harness) error {
		_, err := h.tryStep(&pb.StepHeader{Session: "a.run", Step: steps}, values("w", ones...))
		if err == nil {
			steps++
		}
		return err
	}
	for step(full) == nil {
		require.Less(t, steps, uint64(2*quota/(8*size)))
	}
	assert.Greater(t, steps, uint64(quota/(8*size)/2))
	for _, err := range []error{
		step(full), step(colleague),
		second(full.tryCreate(&pb.CreateSessionRequest{Session: "a.new", State: state})),
		second(full.tryUpload(&pb.UploadStateRequest{Session: "a.run", State: state})),
		second(full.Fork(full.ctx, &pb.ForkRequest{Session: "a.run", NewSession: "a.new"})),
		second(full.CreateCheckpoint(full.ctx, &pb.CreateCheckpointRequest{Session: "a.run", Name: "x"})),
		second(full.Rewind(full.ctx, &pb.RewindRequest{Session: "a.run", To: atStep(1)})),
	} {
		assert.Equal(t, "a.", refused(t, err, "LIMIT", `"a.*"`, "quota of 16 MiB", "optstate retention")["quota"])
	}
	assert.GreaterOrEqual(t, h.metric(`optstate_quota_bytes{prefix="a.*"}`), float64(quota))
	assert.EqualValues(t, quota, h.metric(`optstate_quota_max_bytes{prefix="a.*"}`))

	assert.EqualValues(t, 1-float64(steps), full.w("a.run", nil)[0], "it can still read, and has lost nothing")
	require.NoError(t, second(full.tryCreate(&pb.CreateSessionRequest{Session: "a.run", State: state, Resume: true})))
	require.NoError(t, second(full.DeleteSession(full.ctx, &pb.DeleteSessionRequest{Session: "a.old"})))
	less := &pb.Retention{Bytes: new(uint64(1 << 20))}
	require.NoError(t, second(full.UpdateSession(full.ctx, &pb.UpdateSessionRequest{Session: "a.run", Retention: less})))
	require.NoError(t, step(full))
}

func TestAQuotaCountsSessionsExactly(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	team := h.granted(access.Grant{Name: "team", Role: access.Worker, Prefix: "a.", MaxSessions: 3, MaxBytes: 1 << 20})
	large := vector("momentum", 1, 0, make([]float64, 200_000)...)
	refused(t, second(team.tryCreate(&pb.CreateSessionRequest{Session: "a.large", State: large})), "LIMIT", "needs at least 1.5 MiB")

	var creators sync.WaitGroup
	var created atomic.Int32
	for i := range 12 {
		creators.Go(func() {
			if _, err := team.tryCreate(&pb.CreateSessionRequest{Session: fmt.Sprint("a.", i), State: counter()}); err == nil {
				created.Add(1)
			}
		})
	}
	creators.Wait()
	require.EqualValues(t, 3, created.Load())
	h.create("b.run", counter())

	listing, err := team.ListSessions(team.ctx, &pb.ListSessionsRequest{WithQuotas: true})
	require.NoError(t, err)
	require.Len(t, listing.GetQuotas(), 1)
	assert.EqualValues(t, 3, listing.GetQuotas()[0].GetSessions())
	stranger := h.as("stranger", access.Read, "b.")
	hidden, err := stranger.ListSessions(stranger.ctx, &pb.ListSessionsRequest{WithQuotas: true})
	require.NoError(t, err)
	assert.Empty(t, hidden.GetQuotas())

	fork := &pb.ForkRequest{Session: listing.GetSessions()[0].GetName(), NewSession: "a.fork"}
	refused(t, second(team.Fork(team.ctx, fork)), "LIMIT", "3 sessions", "--max-sessions")
	require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: listing.GetSessions()[1].GetName()})))
	require.NoError(t, second(team.Fork(team.ctx, fork)))
}

func TestSavesCountAgainstAQuota(t *testing.T) {
	h := startWithTokens(t, server.Config{})
	team := h.granted(access.Grant{Name: "team", Role: access.Worker, Prefix: "a.", MaxBytes: 4 << 20})
	team.createSaved("a.run", nil)
	save := func(step uint64, size int) error {
		requests := blobs{"w": blob(step, size)}.requests(saveHeader("a.run", step-1, step))
		return second(team.trySave(append(requests, commitRequest())...))
	}
	refused(t, save(1, 5<<20), "LIMIT", "the save has at least 5.0 MiB")
	step := uint64(1)
	for ; save(step, 3<<20) == nil; step++ {
		require.Less(t, step, uint64(4))
	}
	refused(t, save(step, 3<<20), "LIMIT", "quota of 4.0 MiB")
	team.requireSaved("a.run", nil, blobs{"w": blob(step-1, 3<<20)})
}
