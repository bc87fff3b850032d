package s3_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/storetest"
)

// pauseAt runs meanwhile just before the first request that matches reaches the store.
func (p *place) pauseAt(matches func(*http.Request) bool, meanwhile func()) {
	var once sync.Once
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		if matches(r) {
			once.Do(meanwhile)
		}
		store.ServeHTTP(w, r)
	})
}

// overtake takes the session over, and prunes all that went before.
func (p *place) overtake(t *testing.T) store.Log {
	log := storetest.Open(t, p.direct, "run")
	require.NoError(t, log.Rebase(1, nil, storetest.Writing([]byte("new"))))
	require.NoError(t, log.Prune(log.Last(), nil))
	require.NoError(t, storetest.Commit(log, "new"))
	return log
}

// recreate deletes the session, and makes another of its name.
func (p *place) recreate(t *testing.T) store.Log {
	require.NoError(t, p.direct.Delete("run"))
	log := storetest.Create(t, p.direct, "run", "new")
	require.NoError(t, storetest.Commit(log, "new"))
	return log
}

func TestADeposedOwnerIsHarmless(t *testing.T) {
	acts := map[string]func(store.SharedLog) error{
		"commit":   func(l store.SharedLog) error { return storetest.Commit(l, "old", storetest.Bytes(1, 5<<20)) },
		"rebase":   func(l store.SharedLog) error { return l.Rebase(9, nil, storetest.Writing([]byte("old"))) },
		"snapshot": func(l store.SharedLog) error { return l.Snapshot(3, 9, storetest.Writing([]byte("old"))) },
		"prune":    func(l store.SharedLog) error { return l.Prune(2, nil) },
		"delete":   store.SharedLog.Delete,
		"confirm":  store.SharedLog.Confirm,
		"replay": func(l store.SharedLog) error {
			_, err := storetest.Replay(l, 1, 3)
			return err
		},
	}
	successors := map[string]func(*place, *testing.T) store.Log{
		"pruning": (*place).overtake, "re-creation": (*place).recreate,
		"takeover": func(p *place, t *testing.T) store.Log { return storetest.Open(t, p.direct, "run") },
	}
	tests := map[string]func(*testing.T, *place){}
	for actName, act := range acts {
		for successorName, succeed := range successors {
			tests[actName+" after "+successorName] = func(t *testing.T, p *place) {
				old := storetest.Create(t, p.direct, "run", "base").(store.SharedLog)
				require.NoError(t, errors.Join(storetest.Commit(old, "a"), old.Snapshot(2, 1, storetest.Writing([]byte("a"))), storetest.Commit(old, "b")))
				require.NoError(t, old.Confirm())
				current := succeed(p, t)
				notes, seqs := storetest.Notes(t, current), storetest.Seqs(current)

				require.ErrorIs(t, act(old), store.ErrConflict)
				require.ErrorIs(t, storetest.Commit(old, "old"), store.ErrConflict)
				require.NoError(t, storetest.Commit(current, "next"))
				found := storetest.Open(t, p.direct, "run")
				assert.Equal(t, append(notes, "next"), storetest.Notes(t, found))
				assert.Equal(t, seqs, storetest.Seqs(found))
			}
		}
	}
	runAll(t, tests)
}

func TestPauses(t *testing.T) {
	runAll(t, map[string]func(*testing.T, *place){
		"a takeover into a pruned place fails": func(t *testing.T, p *place) {
			storetest.Create(t, p.direct, "run", "base")
			p.pauseAt(clustertest.IsCommit, func() { p.overtake(t) })
			_, err := p.gated.Open("run")
			require.ErrorIs(t, err, store.ErrUnavailable)
			assert.Equal(t, []string{"new"}, storetest.Notes(t, storetest.Open(t, p.gated, "run")))
		},
		"a takeover keeps the old owner's last commit": func(t *testing.T, p *place) {
			old := storetest.Create(t, p.direct, "run", "base")
			p.pauseAt(clustertest.IsCommit, func() { assert.NoError(t, old.Rebase(1, nil, storetest.Writing([]byte("last")))) })
			storetest.RequireSnapshot(t, storetest.Open(t, p.gated, "run"), 2, []byte("last"))
		},
		"a creation into a pruned place is not acknowledged": func(t *testing.T, p *place) {
			log, err := p.gated.Create("run")
			require.NoError(t, err)
			storetest.Create(t, p.direct, "run", "quicker")
			p.overtake(t)
			require.ErrorIs(t, log.Rebase(0, nil, storetest.Writing([]byte("late"))), store.ErrConflict)
			assert.Equal(t, []string{"new"}, storetest.Notes(t, storetest.Open(t, p.direct, "run")))
		},
		"a late sweep spares the next session": func(t *testing.T, p *place) {
			storetest.Create(t, p.direct, "run", "old")
			p.pauseAt(func(r *http.Request) bool { return r.URL.Query().Has("start-after") }, func() { storetest.Create(t, p.direct, "run", "new") })
			require.NoError(t, p.gated.Delete("run"))
			log := storetest.Open(t, p.direct, "run")
			storetest.RequireSnapshot(t, log, storetest.Seqs(log)[0], []byte("new"))
		},
	})
}

func TestLostMessages(t *testing.T) {
	// work returns how many of its changes were acknowledged.
	work := func(s store.Store) (done int, err error) {
		log, err := s.Create("run")
		for _, change := range []func() error{
			func() error { return log.Rebase(0, nil, storetest.Writing([]byte("base"))) },
			func() error { return storetest.Commit(log, "a") },
			func() error { return log.Rebase(0, nil, storetest.Writing([]byte("second"))) },
			func() error { return storetest.Commit(log, "b") },
		} {
			if err == nil {
				if err = change(); err == nil {
					done++
				}
			}
		}
		return done, err
	}
	stored := func(t *testing.T, s store.Store) int {
		log, err := s.Open("run")
		if errors.Is(err, store.ErrNotFound) {
			return 0
		}
		require.NoError(t, err)
		return 2*len(log.Snapshots()) - 1 + len(storetest.Notes(t, log))
	}
	tests := map[string]func(*testing.T, *place){
		"every write loses every reply": func(t *testing.T, p *place) {
			p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if r.Method == http.MethodPut {
					clustertest.LoseReply(w, r, store)
				}
				store.ServeHTTP(w, r)
			})
			log := storetest.Create(t, p.direct, "run", "base")
			require.NoError(t, storetest.Commit(log, "a"))
			log = storetest.Open(t, p.gated, "run")
			require.NoError(t, storetest.Commit(log, "b"))
			assert.Equal(t, []string{"a", "b"}, storetest.Notes(t, storetest.Open(t, p.direct, "run")))
			require.NoError(t, p.gated.Delete("run"))
			assert.Equal(t, []string{"v1/heads/run"}, p.keys(t, "v1/"))
		},
		"every write loses its first reply": func(t *testing.T, p *place) {
			var seen sync.Map
			p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if _, again := seen.LoadOrStore(r.Header.Get("Amz-Sdk-Invocation-Id"), true); !again && r.Method == http.MethodPut {
					clustertest.LoseReply(w, r, store)
				}
				store.ServeHTTP(w, r)
			})
			_, err := work(p.gated)
			require.NoError(t, err)
			assert.Equal(t, 4, stored(t, p.direct))
		},
	}
	for cut := range int32(15) { // All the requests of work.
		tests[fmt.Sprint("the store is lost at request ", cut)] = func(t *testing.T, p *place) {
			t.Parallel()
			var requests atomic.Int32
			p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if n := requests.Add(1) - 1; n > cut {
					clustertest.LoseRequest(w, r, store)
				} else if n == cut {
					clustertest.LoseReply(w, r, store)
				}
				store.ServeHTTP(w, r)
			})
			done, err := work(p.gated)
			require.Error(t, err)
			if errors.Is(err, store.ErrUnknown) {
				assert.ErrorIs(t, err, store.ErrConflict)
				assert.Contains(t, []int{done, done + 1}, stored(t, p.direct))
			} else {
				assert.ErrorIs(t, err, store.ErrUnavailable)
				assert.Equal(t, done, stored(t, p.direct))
			}
		}
	}
	runAll(t, tests)
}

func TestRivalsNeverBothCommit(t *testing.T) {
	p := newPlace(t, startS3(t))
	var created atomic.Int32
	var acknowledged sync.Map
	var rivals sync.WaitGroup
	for rival := range 4 {
		rivals.Go(func() {
			log, err := p.direct.Create("run")
			if assert.NoError(t, err) && log.Rebase(0, nil, storetest.Writing([]byte("base"))) == nil {
				created.Add(1)
			}
			for turn := range 15 {
				if log, err = p.direct.Open("run"); err != nil {
					assert.ErrorIs(t, err, store.ErrConflict)
					continue
				}
				for i := 0; i < 3 && err == nil; i++ {
					note := fmt.Sprint(rival, turn, i)
					if err = storetest.Commit(log, note); err == nil {
						acknowledged.Store(note, true)
					}
				}
			}
		})
	}
	rivals.Wait()
	assert.EqualValues(t, 1, created.Load())
	notes := storetest.Notes(t, storetest.Open(t, p.direct, "run"))
	require.NotEmpty(t, notes)
	for _, note := range notes {
		_, found := acknowledged.LoadAndDelete(note)
		assert.True(t, found, "%s is in the log twice, or was refused", note)
	}
	acknowledged.Range(func(note, _ any) bool { return assert.Fail(t, "an acknowledged record is lost", note) })
}

func TestNothingIsLeftBehind(t *testing.T) {
	p := newPlace(t, startS3(t))
	log := storetest.Create(t, p.direct, "run", "base")
	aborted, err := log.Append(false)
	require.NoError(t, err)
	require.NoError(t, aborted.Write(nil, storetest.Bytes(1, 9<<20)))
	aborted.Abort()
	require.Len(t, p.keys(t, "parts/"), 1)

	p.write(t, strings.Replace(p.keys(t, "parts/")[0], "-1-", "-1-CRASHED", 1), []byte("orphan"))
	p.overtake(t)
	assert.Len(t, p.keys(t, "parts/"), 1)
	assert.Len(t, p.keys(t, "log/"), 2)
}
