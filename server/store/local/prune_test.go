package local

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
)

func TestAnUrgentRecordRightAfterPruningToTheLastEntryLasts(t *testing.T) {
	files, err := Open(t.TempDir())
	require.NoError(t, err)
	defer files.Close()
	log, err := files.Create("run")
	require.NoError(t, err)
	commit := func(note string, urgent bool) {
		record, err := log.Append(urgent)
		require.NoError(t, err)
		require.NoError(t, record.Commit([]byte(note), nil))
	}
	empty := func(io.Writer) error { return nil }

	require.NoError(t, log.Rebase(0, nil, empty))
	commit("before", false)
	log.Split()
	require.NoError(t, log.Snapshot(2, 1, empty))
	require.NoError(t, log.Prune(2, nil))
	commit("urgent", true)
	commit("after", false)
	require.NoError(t, log.Close())

	log, err = files.Open("run")
	require.NoError(t, err)
	defer log.Close()
	var notes []string
	require.NoError(t, log.Notes(2, log.Last(), func(_ uint64, note []byte) error {
		notes = append(notes, string(note))
		return nil
	}))
	require.Equal(t, []string{"urgent", "after"}, notes)
	require.Equal(t, store.Tail{}, log.Tail())
}
