package server_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server"
)

// grid is a tensor of uint16 with three dimensions.
type grid struct {
	shape []uint64
	data  []byte
}

func newGrid(seed uint64, shape ...uint64) grid {
	return grid{shape, blob(seed, int(2*shape[0]*shape[1]*shape[2]))}
}

func (g grid) cut(box *pb.Box) (data []byte) {
	at, sizes := box.GetOffsets(), box.GetSizes()
	for i := range sizes[0] {
		for j := range sizes[1] {
			start := ((at[0]+i)*g.shape[1]+at[1]+j)*g.shape[2] + at[2]
			data = append(data, g.data[2*start:2*(start+sizes[2])]...)
		}
	}
	return data
}

// split cuts a box in two along a random dimension, and the halves again. Some pieces are empty.
func split(random *rand.Rand, box *pb.Box, depth int) []*pb.Box {
	if depth == 0 {
		return []*pb.Box{box}
	}
	d := random.IntN(3)
	low := &pb.Box{Offsets: box.GetOffsets(), Sizes: slices.Clone(box.GetSizes())}
	high := &pb.Box{Offsets: slices.Clone(box.GetOffsets()), Sizes: slices.Clone(box.GetSizes())}
	low.Sizes[d] = random.Uint64N(box.GetSizes()[d] + 1)
	high.Offsets[d] += low.GetSizes()[d]
	high.Sizes[d] -= low.GetSizes()[d]
	return append(split(random, low, depth-1), split(random, high, depth-1)...)
}

func (g grid) whole() *pb.Box { return &pb.Box{Offsets: make([]uint64, 3), Sizes: g.shape} }

func (h *harness) ticket() string {
	response, err := h.GetTicket(h.ctx, &pb.GetTicketRequest{Session: "run"})
	require.NoError(h.t, err)
	return response.GetTicket()
}

func (h *harness) tryContribute(ticket string, g grid, box *pb.Box) (string, error) {
	requests := []*pb.SaveRequest{{
		Header:  &pb.SaveHeader{Session: "run", Ticket: ticket, Contribute: true},
		Tensors: []*pb.SavedTensor{{Name: "w", Dtype: pb.DType_D_TYPE_UINT16, Shape: g.shape, Shard: box}},
	}}
	for data := range slices.Chunk(g.cut(box), 1<<20) {
		requests = append(requests, &pb.SaveRequest{Data: data})
	}
	response, err := h.trySave(append(requests, commitRequest())...)
	return response.GetContribution(), err
}

func (h *harness) contributeShard(ticket string, g grid, box *pb.Box) string {
	contribution, err := h.tryContribute(ticket, g, box)
	require.NoError(h.t, err)
	return contribution
}

func (h *harness) commitShards(ticket string, step uint64, contributions ...string) error {
	header := saveHeader("run", step-1, step)
	header.Ticket = ticket
	return second(h.trySave(&pb.SaveRequest{Header: header, Commit: &pb.SaveCommit{Contributions: contributions}}))
}

func (h *harness) requireBox(ticket string, g grid, box *pb.Box) {
	h.t.Helper()
	_, got, err := h.tryRead(&pb.LoadRequest{Session: "run", Ticket: ticket, Reads: []*pb.Read{{Tensor: "w", Box: box}}})
	require.NoError(h.t, err)
	require.True(h.t, bytes.Equal(g.cut(box), got), "the block %v of %v", box, g.shape)
}

func TestShardsAreReadBackInAnyOtherCut(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	random := rand.New(rand.NewPCG(1, 2))
	for step := uint64(1); step <= 20; step++ {
		g := newGrid(step, 1+random.Uint64N(6), 1+random.Uint64N(6), 1+random.Uint64N(6))
		if step == 20 { // Its shards have several blocks, and its reads several messages.
			g = newGrid(step, 9, 701, 1003)
		}
		ticket := h.ticket()
		var contributions []string
		for _, box := range split(random, g.whole(), 1+random.IntN(3)) {
			contributions = append(contributions, h.contributeShard(ticket, g, box))
		}
		require.NoError(t, h.commitShards(ticket, step, contributions...))
		for _, box := range append(split(random, g.whole(), 2), g.whole()) {
			h.requireBox("", g, box)
		}

		whole := &pb.State{Rule: "none", Step: step, Tensors: []*pb.Tensor{{Name: "w", Dtype: pb.DType_D_TYPE_UINT16, Shape: g.shape}}}
		requests := []*pb.CreateSessionRequest{{Session: "whole", State: whole}}
		for offset := 0; offset < len(g.data); offset += 1 << 20 {
			chunk := &pb.Chunk{Tensor: "w", Offset: uint64(offset / 2), Data: g.data[offset:min(offset+1<<20, len(g.data))]}
			requests = append(requests, &pb.CreateSessionRequest{State: &pb.State{Chunks: []*pb.Chunk{chunk}}})
		}
		require.NoError(t, second(h.tryCreate(requests...)))
		require.Equal(t, h.digest("whole", nil), h.digest("run", nil))
		require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "whole"})))
	}
}

var (
	upperHalf = &pb.Box{Offsets: []uint64{0, 0, 0}, Sizes: []uint64{2, 50, 50}}
	lowerHalf = &pb.Box{Offsets: []uint64{2, 0, 0}, Sizes: []uint64{2, 50, 50}}
)

func TestAShardedSaveIsWholeOrRefused(t *testing.T) {
	h := start(t, server.Config{})
	h.createSaved("run", &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))})
	g := newGrid(1, 4, 50, 50)
	ticket := h.ticket()
	upper, lower := h.contributeShard(ticket, g, upperHalf), h.contributeShard(ticket, g, lowerHalf)
	refused(t, h.commitShards(ticket, 1, upper), "INVALID", "every process")
	refused(t, h.commitShards(ticket, 1, upper, upper), "INVALID", "twice")
	middle := h.contributeShard(ticket, g, &pb.Box{Offsets: []uint64{1, 0, 0}, Sizes: []uint64{2, 50, 50}})
	refused(t, h.commitShards(ticket, 1, upper, middle), "INVALID", "twice")
	other := h.contributeShard(ticket, newGrid(1, 5, 50, 50), lowerHalf)
	refused(t, h.commitShards(ticket, 1, upper, other), "INVALID", "[5 50 50]")

	h.restart() // Loading collects, and must spare the save in flight.
	require.NoError(t, second(h.UpdateSession(h.ctx, &pb.UpdateSessionRequest{Session: "run", Retention: &pb.Retention{}})))
	require.NoError(t, h.commitShards(ticket, 1, upper, lower))
	refused(t, h.commitShards(ticket, 2, upper, lower), "STALE_STEP", "ticket")
	h.restart()
	h.requireBox("", g, g.whole())
	assert.Len(t, partFiles(t, h.config.Data), 4, "the values and the manifest of each half that counted")
	refused(t, second(h.tryContribute(ticket, g, upperHalf)), "STALE_STEP", "ticket")
	_, _, err := h.tryRead(&pb.LoadRequest{Session: "run", Reads: []*pb.Read{{Tensor: "w", Box: &pb.Box{Offsets: []uint64{3, 0, 0}, Sizes: lowerHalf.GetSizes()}}}})
	refused(t, err, "INVALID", "no block")
}

func TestAnyNodeWritesAndReadsShardsOnS3(t *testing.T) {
	endpoint, location := clustertest.StartFakeS3(t), clustertest.NewLocation()
	endpoint.SetEnv(t)
	owner, other := startAt(t, location, server.Config{}), startAt(t, location, server.Config{})
	owner.createSaved("run", &pb.Retention{Bytes: new(uint64(0)), Snapshots: new(uint32(1))})
	values := func() (keys []string) {
		return slices.DeleteFunc(endpoint.Keys(t, location), func(key string) bool {
			return !bytes.Contains([]byte(key), []byte("/share-")) || key[len(key)-1] == 'm'
		})
	}
	g := newGrid(1, 4, 50, 50)
	for step := uint64(1); step <= 3; step++ {
		g.data[0]++ // Only the upper half changes.
		ticket := owner.ticket()
		upper, lower := owner.contributeShard(ticket, g, upperHalf), other.contributeShard(ticket, g, lowerHalf)
		require.NoError(t, owner.commitShards(ticket, step, upper, lower))
		other.requireBox(owner.ticket(), g, g.whole())
	}
	require.NoError(t, second(owner.UpdateSession(owner.ctx, &pb.UpdateSessionRequest{Session: "run", Retention: &pb.Retention{}})))
	assert.Len(t, values(), 2)

	large := blobs{"w": blob(2, 9<<20)}
	other.save("run", 4, large) // That takes the session over.
	require.NoError(t, second(other.Fork(other.ctx, &pb.ForkRequest{Session: "run", NewSession: "fork"})))
	require.NoError(t, second(other.DeleteSession(other.ctx, &pb.DeleteSessionRequest{Session: "run"})))
	owner.requireSaved("fork", nil, large)
	assert.Empty(t, owner.verify("fork").GetProblems())
	assert.Empty(t, values())
}

// A model of 70B parameters has about as many shards on 64 ranks. Long names make up for their lack of blocks.
func TestAManifestMayOutgrowAFrame(t *testing.T) {
	if !servertest.Long() {
		t.Skip("it takes several seconds")
	}
	const ranks, tensors = 64, 2200
	h := start(t, server.Config{})
	h.createSaved("run", nil)
	name := func(i int) string { return fmt.Sprintf("%0220d", i) }
	ticket := h.ticket()
	var contributions []string
	for rank := range uint64(ranks) {
		request := &pb.SaveRequest{Header: &pb.SaveHeader{Session: "run", Ticket: ticket, Contribute: true}, Commit: &pb.SaveCommit{}}
		for i := range tensors {
			shard := byteTensor(name(i), make([]byte, ranks))
			shard.Shard = &pb.Box{Offsets: []uint64{rank}, Sizes: []uint64{1}}
			request.Tensors, request.Data = append(request.Tensors, shard), append(request.Data, byte(rank))
		}
		response, err := h.trySave(request)
		require.NoError(t, err)
		contributions = append(contributions, response.GetContribution())
	}
	require.NoError(t, h.commitShards(ticket, 1, contributions...))
	h.restart()
	assert.Empty(t, h.verify("run").GetProblems())
	_, got, err := h.tryRead(&pb.LoadRequest{Session: "run", Reads: []*pb.Read{{Tensor: name(7), Box: &pb.Box{Offsets: []uint64{61}, Sizes: []uint64{3}}}}})
	require.NoError(t, err)
	assert.Equal(t, []byte{61, 62, 63}, got)
	assert.Greater(t, h.show("run").GetStoredBytes(), uint64(32<<20))
}
