package server_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
)

// gatedStore holds the commit of each large record until it is given a verdict.
type gatedStore struct {
	store.Store
	verdicts chan error
}

type gatedLog struct {
	store.Log
	verdicts chan error
}

type gatedRecord struct {
	store.RecordWriter
	verdicts chan error
	bytes    int
}

func startGated(t *testing.T) (*harness, chan<- error) {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	verdicts := make(chan error)
	h := start(t, server.Config{Store: gatedStore{files, verdicts}})
	t.Cleanup(func() { close(verdicts) })
	return h, verdicts
}

func (s gatedStore) Create(name string) (store.Log, error) {
	log, err := s.Store.Create(name)
	return gatedLog{log, s.verdicts}, err
}

func (l gatedLog) Append(urgent bool) (store.RecordWriter, error) {
	record, err := l.Log.Append(urgent)
	return &gatedRecord{RecordWriter: record, verdicts: l.verdicts}, err
}

func (r *gatedRecord) Write(label, data []byte) error {
	r.bytes += len(data)
	return r.RecordWriter.Write(label, data)
}

func (r *gatedRecord) Commit(note, summary []byte) error {
	if r.bytes >= 1<<20 {
		if err := <-r.verdicts; err != nil {
			r.Abort()
			return err
		}
	}
	return r.RecordWriter.Commit(note, summary)
}

func TestARoundsValuesTravelWhileItIsStoredAndCountOnlyIfItIs(t *testing.T) {
	const size = 150_000
	h, verdicts := startGated(t)
	h.createWith("fed", vector("momentum", 1, 0, make([]float64, size)...), &pb.Settings{Rounds: &pb.Rounds{Workers: 2}})
	gradient := func(value float64) *pb.Chunk { return values("w", slices.Repeat([]float64{value}, size)...) }

	for _, verdict := range []error{store.ErrFull, nil} {
		first, _ := h.contribute(from("a", 0, 1), gradient(1))
		last := h.open(h.ctx, &pb.StepRequest{Header: from("b", 0, 1), Chunks: []*pb.Chunk{gradient(3)}})
		var early *pb.StepResponse
		for len(early.GetChunks()) == 0 {
			var err error
			early, err = first.Recv()
			require.NoError(t, err)
			require.Nil(t, early.GetCommit())
		}
		require.Equal(t, -2.0, early.GetChunks()[0].GetValues()[0])

		if verdicts <- verdict; verdict != nil {
			refused(t, second(readAnswer(first)), "DISK_FULL")
			refused(t, second(readAnswer(last)), "DISK_FULL")
			require.Zero(t, h.w("fed", nil)[0])
			continue
		}
		rest, want := h.answered(first), slices.Repeat([]float64{-2}, size)
		require.EqualValues(t, 1, rest.GetPosition().GetStep())
		require.True(t, slices.Equal(want, gather(append(early.GetChunks(), rest.chunks...), "w", pb.Slot_SLOT_PARAMETERS)))
		require.True(t, slices.Equal(want, h.answered(last).parameters("w")))
	}
}
