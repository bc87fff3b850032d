// Package storetest is the conformance suite that every store.Store must pass.
package storetest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
)

// Place prepares an empty place for a test, and returns how to open a store there, as often as needed.
type Place func(t *testing.T) (open func() store.Store)

// Run tests a kind of store.
func Run(t *testing.T, place Place) {
	for name, test := range map[string]func(*testing.T, func() store.Store){
		"a session exists from its first base": testCreation,
		"names":                                testNames,
		"a summary follows its session":        testSummaries,
		"sizes by prefix":                      testSizes,
		"deletion":                             testDeletion,
		"frames come back as written":          testFrames,
		"failed writes leave nothing":          testFailedWrites,
		"readers' errors are passed on":        testReaderErrors,
		"pruning":                              testPruning,
		"setting aside":                        testSetAside,
		"snapshots run beside commits":         testSnapshotBesideCommits,
		"objects":                              testObjects,
		"objects go with their session":        testObjectsOfDeletedSessions,
		"random use matches a model":           testAgainstModel,
	} {
		t.Run(name, func(t *testing.T) { test(t, place(t)) })
	}
}

// Bytes returns random bytes that depend only on the arguments.
func Bytes(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data) // It never fails.
	return data
}

// Writing returns the function that writes a snapshot of these bytes.
func Writing(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// Create makes a session whose first base and summary are the given text.
func Create(t testing.TB, s store.Store, name, base string) store.Log {
	t.Helper()
	log, err := s.Create(name)
	require.NoError(t, err)
	require.NoError(t, log.Rebase(0, []byte(base), Writing([]byte(base))))
	return log
}

// Open opens a session that must exist.
func Open(t testing.TB, s store.Store, name string) store.Log {
	t.Helper()
	log, err := s.Open(name)
	require.NoError(t, err)
	return log
}

// Commit adds a record whose summary is its note, with a frame for each of data.
func Commit(log store.Log, note string, data ...[]byte) error {
	record, err := log.Append(false)
	if err != nil {
		return err
	}
	for i, frame := range data {
		if err := record.Write([]byte{byte(i)}, frame); err != nil {
			record.Abort()
			return err
		}
	}
	return record.Commit([]byte(note), []byte(note))
}

// Record is what Replay finds of a record.
type Record struct {
	Note         string
	Labels, Data [][]byte
}

// Replay returns the records after a sequence number and up to another, by their numbers.
func Replay(log store.Log, after, through uint64) (map[uint64]Record, error) {
	records := map[uint64]Record{}
	return records, log.Replay(after, through, func(r store.Record) error {
		var found Record
		for {
			label, data, err := r.Next()
			if errors.Is(err, io.EOF) {
				found.Note = string(r.Note())
				records[r.Seq()] = found
				return nil
			} else if err != nil {
				return err
			}
			found.Labels = append(found.Labels, append([]byte{}, label...))
			found.Data = append(found.Data, append([]byte{}, data...))
		}
	})
}

// Notes returns the notes after the newest snapshot, but for the empty ones of takeovers.
func Notes(t testing.TB, log store.Log) []string {
	t.Helper()
	var notes []string
	snapshots := log.Snapshots()
	require.NoError(t, log.Notes(snapshots[len(snapshots)-1].Seq, log.Last(), func(_ uint64, note []byte) error {
		if len(note) > 0 {
			notes = append(notes, string(note))
		}
		return nil
	}))
	return notes
}

// RequireSnapshot checks a snapshot's bytes, and does not print them.
func RequireSnapshot(t testing.TB, log store.Log, seq uint64, want []byte) {
	t.Helper()
	var got []byte
	require.NoError(t, log.ReadSnapshot(seq, func(r io.Reader) (err error) {
		got, err = io.ReadAll(r)
		return err
	}))
	require.True(t, bytes.Equal(want, got), "the snapshot at %d has %d bytes, which are not the %d written",
		seq, len(got), len(want))
}

// Seqs returns where a log's snapshots are.
func Seqs(log store.Log) (seqs []uint64) {
	for _, snapshot := range log.Snapshots() {
		seqs = append(seqs, snapshot.Seq)
	}
	return seqs
}
