package registry

import (
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/store/local"
)

func createIdle(t *testing.T, g *Registry, name string) *history.Run {
	memory := g.NewMemory()
	description := &pb.State{Rule: "adam", Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{0}}}}
	attempt, err := memory.Load(description, false)
	require.NoError(t, err)
	_, err = attempt.Finish()
	require.NoError(t, err)
	state := attempt.Commit()
	defer state.Release()
	entry, err := g.Create(t.Context(), name, history.Seed{State: state, Request: &history.Request{}}, memory)
	require.NoError(t, err)
	defer entry.Release()
	return entry.Run
}

// A round that its deadline closes grows its session, which nobody may be using by then.
func TestIdleSessionsThatGrowAtOnceDoNotWaitForEachOther(t *testing.T) {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	defer files.Close()
	g := New(Options{
		Options: history.Options{Store: files, Logger: slog.New(slog.DiscardHandler)},
		Scratch: scratch.New("", 0), MemoryBudget: 3 * sessionOverhead, MaxSessionBytes: sessionOverhead,
	})
	runs := []*history.Run{createIdle(t, g, "a"), createIdle(t, g, "b")}

	var changing sync.WaitGroup
	changing.Add(len(runs))
	results := make(chan error)
	for _, run := range runs {
		go func() {
			results <- run.Annotate(t.Context(), &history.Request{}, func(*storagev1.Ledger, *history.Note) error {
				changing.Done()
				changing.Wait()
				return run.Pool().Admit(sessionOverhead)
			})
		}()
	}
	var errs []error
	for range runs {
		select {
		case err := <-results:
			errs = append(errs, err)
		case <-time.After(5 * time.Second):
			require.FailNow(t, "each session waits to unload the other")
		}
	}
	require.Contains(t, errs, nil, "one of them gets the room")
	require.NoError(t, g.Close())
}
