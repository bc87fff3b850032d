package storetest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
)

// model is a log as two maps.
type model struct {
	last      uint64
	summary   string
	records   map[uint64]Record
	snapshots map[uint64][]byte
}

func testAgainstModel(t *testing.T, open func() store.Store) {
	random := rand.New(rand.NewPCG(1, 2))
	s := open()
	log := Create(t, s, "run", "base")
	m := model{last: 1, summary: "base", records: map[uint64]Record{}, snapshots: map[uint64][]byte{1: []byte("base")}}
	for turn := range uint64(200) {
		data, text := Bytes(turn, random.IntN(1<<random.IntN(18))), fmt.Sprint("turn ", turn)
		switch choice := random.IntN(20); {
		case choice < 11:
			require.NoError(t, Commit(log, text, data))
			m.last++
			m.records[m.last], m.summary = Record{Note: text, Labels: [][]byte{{0}}, Data: [][]byte{data}}, text
		case choice < 13:
			require.NoError(t, log.Rebase(turn, []byte(text), Writing(data)))
			m.last++
			m.snapshots[m.last], m.summary = data, text
		case choice < 16 && m.snapshots[m.last] == nil:
			log.Split()
			require.NoError(t, log.Snapshot(m.last, turn, Writing(data)))
			m.snapshots[m.last] = data
		case choice == 16:
			seqs := Seqs(log)
			floor, keep := seqs[max(0, len(seqs)-2)], seqs[random.IntN(len(seqs))]
			require.NoError(t, log.Prune(floor, []uint64{keep}))
			maps.DeleteFunc(m.records, func(seq uint64, _ Record) bool { return seq <= floor })
			maps.DeleteFunc(m.snapshots, func(seq uint64, _ []byte) bool { return seq < floor && seq != keep })
		case choice > 16:
			require.NoError(t, log.Close())
			require.NoError(t, s.Close())
			s = open()
			summary, err := s.Summary("run")
			require.NoError(t, err)
			require.Equal(t, m.summary, string(summary))
			log = Open(t, s, "run")
			if _, shared := log.(store.SharedLog); shared {
				m.last++
				m.records[m.last] = Record{}
			}
			m.requireContent(t, log)
		}
		m.requireLayout(t, log)
	}
	require.NoError(t, log.Close())
	require.NoError(t, s.Close())
}

func (m *model) requireLayout(t *testing.T, log store.Log) {
	require.Equal(t, m.last, log.Last())
	require.Equal(t, slices.Sorted(maps.Keys(m.snapshots)), Seqs(log))
	for _, snapshot := range log.Snapshots() {
		through := snapshot.Seq
		for _, ok := m.records[through+1]; ok; _, ok = m.records[through+1] {
			through++
		}
		require.Equal(t, through, snapshot.Through, "the records after %d", snapshot.Seq)
		require.True(t, through == snapshot.Seq || snapshot.LogBytes > 0, "the records after %d take no room",
			snapshot.Seq)
		require.Len(t, m.snapshots[snapshot.Seq], int(snapshot.Bytes))
	}
}

func (m *model) requireContent(t *testing.T, log store.Log) {
	for _, snapshot := range log.Snapshots() {
		RequireSnapshot(t, log, snapshot.Seq, m.snapshots[snapshot.Seq])
		records, err := Replay(log, snapshot.Seq, snapshot.Through)
		require.NoError(t, err)
		require.Len(t, records, int(snapshot.Through-snapshot.Seq))
		for seq, record := range records {
			require.Equal(t, m.records[seq], record)
		}
	}
}
