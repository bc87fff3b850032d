package storetest

import (
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/server/store"
)

// large spans several of any store's buffers, and ends within one.
const large = 9<<20 + 13

var errTest = errors.New("the test's own error")

func requireNames(t *testing.T, s store.Store, want ...string) {
	t.Helper()
	names, err := s.Names()
	require.NoError(t, err)
	require.Equal(t, strings.Join(want, " "), strings.Join(names, " "))
}

func requireAbsent(t *testing.T, s store.Store, name string) {
	t.Helper()
	_, err := s.Open(name)
	require.ErrorIs(t, err, store.ErrNotFound)
	_, err = s.Summary(name)
	require.ErrorIs(t, err, store.ErrNotFound)
	require.ErrorIs(t, s.Delete(name), store.ErrNotFound)
}

func testCreation(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	abandoned, err := s.Create("run")
	require.NoError(t, err)
	require.ErrorIs(t, abandoned.Rebase(0, nil, func(io.Writer) error { return errTest }), errTest)
	require.NoError(t, abandoned.Close())
	requireAbsent(t, s, "run")
	requireNames(t, s)

	require.NoError(t, Create(t, s, "run", "first").Close())
	second, err := s.Create("run")
	require.NoError(t, err)
	require.ErrorIs(t, second.Rebase(0, nil, Writing([]byte("second"))), store.ErrExists)
	require.NoError(t, second.Close())

	summary, err := s.Summary("run")
	require.NoError(t, err)
	assert.Equal(t, "first", string(summary))
	log := Open(t, s, "run")
	defer log.Close()
	assert.Zero(t, log.Tail())
	RequireSnapshot(t, log, 1, []byte("first"))
}

func testNames(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	names := []string{"0", "Run", "run", "run-1", "run.1", "run0", "run_1", strings.Repeat("z", 120)}
	for i := range names {
		name := names[i*3%len(names)]
		require.NoError(t, Create(t, s, name, name).Close())
	}
	requireNames(t, s, names...)
	for _, name := range names {
		summary, err := s.Summary(name)
		require.NoError(t, err)
		assert.Equal(t, name, string(summary))
	}
	for _, name := range []string{"", "..", "../run", "run/1"} {
		_, err := s.Create(name)
		assert.Error(t, err, name)
	}
}

func testSummaries(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	requireSummary := func(want string) {
		t.Helper()
		summary, err := s.Summary("run")
		require.NoError(t, err)
		require.Equal(t, want, string(summary))
	}
	require.NoError(t, Create(t, s, "run", "created").Close())
	requireSummary("created")
	log := Open(t, s, "run")
	require.NoError(t, Commit(log, "stepped"))
	requireSummary("stepped")
	require.NoError(t, log.Close())
	requireSummary("stepped")
	require.NoError(t, s.Delete("run"))
	requireAbsent(t, s, "run")
	require.NoError(t, Create(t, s, "run", "again").Close())
	requireSummary("again")
}

func testDeletion(t *testing.T, open func() store.Store) {
	s := open()
	for _, name := range []string{"run", "run2"} {
		log := Create(t, s, name, "old")
		require.NoError(t, Commit(log, "old", Bytes(1, large)))
		require.NoError(t, log.Close())
	}
	require.NoError(t, s.Delete("run"))
	require.NoError(t, s.Close())

	s = open()
	defer s.Close()
	requireAbsent(t, s, "run")
	requireNames(t, s, "run2")
	require.NoError(t, Create(t, s, "run", "new").Close())
	requireNames(t, s, "run", "run2")
	log, neighbour := Open(t, s, "run"), Open(t, s, "run2")
	defer log.Close()
	defer neighbour.Close()
	require.Len(t, log.Snapshots(), 1)
	RequireSnapshot(t, log, Seqs(log)[0], []byte("new"))
	assert.Empty(t, Notes(t, log))
	assert.Equal(t, []string{"old"}, Notes(t, neighbour))
}

func testFrames(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	want := map[uint64]Record{
		2: {Note: "only a note"},
		3: {Note: strings.Repeat("a long note ", 20_000), Labels: [][]byte{{}, Bytes(1, 255)},
			Data: [][]byte{Bytes(2, 1), {}}},
		4: {Note: "large",
			Labels: [][]byte{{1}, {2}, {3}}, Data: [][]byte{Bytes(3, 100), Bytes(4, large), Bytes(5, 1<<20)}},
	}
	for seq := uint64(2); seq <= 4; seq++ {
		record, err := log.Append(seq == 2)
		require.NoError(t, err)
		for i, data := range want[seq].Data {
			lent := append([]byte{}, data...)
			require.NoError(t, record.Write(want[seq].Labels[i], lent))
			clear(lent)
		}
		require.NoError(t, record.Commit([]byte(want[seq].Note), Bytes(seq, store.MaxSummary)))
		require.Equal(t, seq, log.Last())
	}
	require.NoError(t, log.Close())

	summary, err := s.Summary("run")
	require.NoError(t, err)
	assert.Equal(t, Bytes(4, store.MaxSummary), summary)
	log = Open(t, s, "run")
	defer log.Close()
	got, err := Replay(log, 1, 4)
	require.NoError(t, err)
	assert.True(t, reflect.DeepEqual(want, got), "the records differ")
	assert.Equal(t, []string{want[2].Note, want[3].Note, "large"}, Notes(t, log))
	assert.Greater(t, log.Snapshots()[0].LogBytes, int64(large))

	var visited []uint64
	require.NoError(t, log.Replay(2, 4, func(r store.Record) error {
		visited = append(visited, r.Seq())
		return nil
	}))
	assert.Equal(t, []uint64{3, 4}, visited, "a visitor need not read the frames")
}

func testFailedWrites(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	record, err := log.Append(false)
	require.NoError(t, err)
	require.NoError(t, record.Write(nil, Bytes(1, large)))
	require.Error(t, record.Write(make([]byte, 256), nil))
	record.Abort()
	failing := func(w io.Writer) error { return errors.Join(Writing(Bytes(2, large))(w), errTest) }
	require.ErrorIs(t, log.Rebase(1, nil, failing), errTest)
	require.ErrorIs(t, log.Snapshot(1, 0, failing), errTest)
	require.EqualValues(t, 1, log.Last())
	require.NoError(t, Commit(log, "kept"))
	require.NoError(t, log.Close())

	log = Open(t, s, "run")
	defer log.Close()
	assert.Equal(t, []uint64{1}, Seqs(log))
	assert.Equal(t, []string{"kept"}, Notes(t, log))
}

func testReaderErrors(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	defer log.Close()
	require.NoError(t, errors.Join(Commit(log, "a"), Commit(log, "b")))
	visits := 0
	assert.ErrorIs(t, log.Replay(1, 3, func(store.Record) error { visits++; return errTest }), errTest)
	assert.ErrorIs(t, log.Notes(1, 3, func(uint64, []byte) error { visits++; return errTest }), errTest)
	assert.NoError(t, log.Replay(3, 3, func(store.Record) error { visits++; return nil }))
	assert.Equal(t, 2, visits)
	assert.ErrorIs(t, log.ReadSnapshot(1, func(io.Reader) error { return errTest }), errTest)
	assert.Error(t, log.ReadSnapshot(2, func(io.Reader) error { return nil }))
}

func testPruning(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	for seq := uint64(2); seq <= 8; seq++ {
		require.NoError(t, Commit(log, fmt.Sprint(seq)))
		if seq%3 == 0 {
			log.Split()
			require.NoError(t, log.Snapshot(seq, seq, Writing(Bytes(seq, large))))
		}
	}
	require.NoError(t, log.Snapshot(4, 4, Writing([]byte("pinned"))))
	require.NoError(t, log.Prune(6, []uint64{4}))
	require.NoError(t, log.Close())

	log = Open(t, s, "run")
	defer log.Close()
	snapshots := log.Snapshots()
	require.Equal(t, []uint64{4, 6}, Seqs(log))
	assert.Equal(t, store.Snapshot{Seq: 4, Step: 4, Bytes: 6, Checksum: xxh3.HashString("pinned"), Through: 4},
		snapshots[0])
	assert.Equal(t, log.Last(), snapshots[1].Through)
	RequireSnapshot(t, log, 4, []byte("pinned"))
	RequireSnapshot(t, log, 6, Bytes(6, large))
	assert.Equal(t, []string{"7", "8"}, Notes(t, log))
	_, err := Replay(log, 4, 6)
	assert.ErrorAs(t, err, new(*store.DamageError))
}

func testSetAside(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	require.NoError(t, Commit(log, "good"))
	log.Split()
	require.NoError(t, log.Snapshot(2, 1, Writing([]byte("good"))))
	require.NoError(t, Commit(log, "lost"))
	require.NoError(t, log.Snapshot(3, 2, Writing([]byte("lost"))))
	require.NoError(t, log.Rebase(1, nil, Writing([]byte("recovered"))))
	place, err := log.SetAside(nil, 2)
	require.NoError(t, err)
	assert.Contains(t, place, "damaged")
	require.NoError(t, log.Close())

	log = Open(t, s, "run")
	defer log.Close()
	require.Equal(t, []uint64{1, 2, 4}, Seqs(log))
	assert.EqualValues(t, 2, log.Snapshots()[1].Through)
	RequireSnapshot(t, log, 4, []byte("recovered"))
}

func testSnapshotBesideCommits(t *testing.T, open func() store.Store) {
	s := open()
	defer s.Close()
	log := Create(t, s, "run", "base")
	var background errgroup.Group
	background.SetLimit(1)
	var want []string
	for seq := uint64(2); seq <= 45; seq++ {
		want = append(want, fmt.Sprint(seq))
		require.NoError(t, Commit(log, fmt.Sprint(seq)))
		if seq%10 == 0 {
			log.Split()
			want = nil
			background.Go(func() error {
				return errors.Join(log.Snapshot(seq, seq, Writing(Bytes(seq, 1<<20))), log.Prune(seq, nil))
			})
		}
	}
	require.NoError(t, errors.Join(background.Wait(), log.Close()))
	log = Open(t, s, "run")
	defer log.Close()
	assert.Equal(t, []uint64{40}, Seqs(log))
	assert.Equal(t, want, Notes(t, log))
}
