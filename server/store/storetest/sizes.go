package storetest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
)

func testSizes(t *testing.T, open func() store.Store) {
	const mebibyte = 1 << 20
	s := open()
	defer s.Close()
	for name, size := range map[string]int{"Team.a": 5 * mebibyte, "Team.b": 2 * mebibyte, "Teams": mebibyte} {
		log := Create(t, s, name, "base")
		require.NoError(t, Commit(log, "note", Bytes(1, size/2), Bytes(2, size/2)))
		require.NoError(t, log.Close())
	}
	requireSize := func(prefix string, mebibytes int) {
		size, err := s.Size(prefix)
		require.NoError(t, err)
		require.InDelta(t, mebibytes*mebibyte, size, mebibyte/4, prefix)
	}
	requireSize("", 8)
	requireSize("Team.", 7)
	requireSize("team", 0)
	require.NoError(t, s.Delete("Team.a"))
	requireSize("Team.", 2)
}
