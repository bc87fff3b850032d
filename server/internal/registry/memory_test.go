package registry

import (
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/store/local"
)

func createIdle(t *testing.T, g *Registry, name string) *committer.Session {
	memory := g.NewMemory()
	description := &pb.State{Rule: "adam", Tensors: []*pb.Tensor{{Name: "w", Shape: []uint64{0}}}}
	attempt, err := memory.Load(description, false)
	require.NoError(t, err)
	_, err = attempt.Finish()
	require.NoError(t, err)
	state := attempt.Commit()
	defer state.Release()
	entry, err := g.Create(t.Context(), name, committer.Seed{State: state, Request: &ledger.Request{}}, memory)
	require.NoError(t, err)
	defer entry.Release()
	return entry.Run
}

func openRegistry(t *testing.T, budget int64) *Registry {
	files, err := local.Open(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { _ = files.Close() })
	return New(Options{
		Options: committer.Options{Store: files, Logger: slog.New(slog.DiscardHandler)},
		Scratch: scratch.New("", 0), MemoryBudget: budget, MaxSessionBytes: sessionOverhead, MaxWait: 50 * time.Millisecond,
	})
}

func TestANewSessionWaitsForRoomThatIsBeingFreed(t *testing.T) {
	g := openRegistry(t, 3*sessionOverhead)
	large := createIdle(t, g, "large")
	require.NoError(t, large.Pool().Admit(sessionOverhead))
	busy, finish := make(chan struct{}), make(chan struct{})
	results := make(chan error, 3)
	go func() { // Unloading waits for this.
		results <- large.Annotate(t.Context(), &ledger.Request{}, func(*ledger.Ledger, *ledger.Note) error {
			close(busy)
			<-finish
			return nil
		})
	}()
	<-busy
	for range 2 {
		go func() { results <- g.NewMemory().Admit(0) }()
	}
	require.Eventually(t, func() bool { return g.Usage().Waiting == 2 }, time.Minute, time.Millisecond)
	close(finish)
	for range cap(results) {
		require.NoError(t, <-results)
	}
	require.NoError(t, g.Close())
}

// A round that its deadline closes grows its session, which nobody may be using by then.
func TestIdleSessionsThatGrowAtOnceDoNotWaitForEachOther(t *testing.T) {
	g := openRegistry(t, 3*sessionOverhead)
	runs := []*committer.Session{createIdle(t, g, "a"), createIdle(t, g, "b")}

	var changing sync.WaitGroup
	changing.Add(len(runs))
	results := make(chan error)
	for _, run := range runs {
		go func() {
			results <- run.Annotate(t.Context(), &ledger.Request{}, func(*ledger.Ledger, *ledger.Note) error {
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
