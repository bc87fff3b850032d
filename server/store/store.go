// Package store is what the server needs of durable storage: for each session, a log of numbered entries and
// snapshots that make old entries needless. A store never looks inside either.
//
// An entry is a record, which the server replays, or a base: a snapshot that takes a sequence number of its
// own because it replaces the state. Entry 1 is always a base. Sequence numbers are never reused.
package store

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sort"
)

var (
	// ErrNotFound means that there is no session of that name.
	ErrNotFound = errors.New("no such session")
	// ErrExists means that a session of that name exists.
	ErrExists = errors.New("the session exists")
	// ErrFull means that there is no room. Unless it comes with ErrUnknown, nothing was committed.
	ErrFull = errors.New("the disk is full")
	// ErrUnknown means that a commit may or may not have happened. The Log must be closed and opened again.
	ErrUnknown = errors.New("the outcome of a commit is unknown")
	// ErrUnavailable means that the store could not be reached. Unless it comes with ErrUnknown, nothing was
	// committed.
	ErrUnavailable = errors.New("the store is unavailable")
	// ErrConflict means that someone else committed that sequence number. The Log must be closed.
	ErrConflict = errors.New("another server has written to the session")
)

// DamageError reports stored bytes that are not those that were committed.
type DamageError struct {
	File string
	// Offset is -1 if the damage cannot be placed within the file.
	Offset int64
	Cause  string
}

func (e *DamageError) Error() string {
	if e.Offset < 0 {
		return fmt.Sprintf("%s: %s", e.File, e.Cause)
	}
	return fmt.Sprintf("%s at offset %d: %s", e.File, e.Offset, e.Cause)
}

// MaxSummary is the size limit of the summary that comes with each commit.
const MaxSummary = 3 << 10

// Store holds the sessions. The caller never has one name open twice, nor deletes one that is open.
type Store interface {
	// Create returns an empty log. The session comes to exist with the log's first Rebase, which may fail
	// with ErrExists.
	Create(name string) (Log, error)
	// Open returns a session's log, having made everything in it durable but what Tail calls unsealed.
	Open(name string) (Log, error)
	// Names lists the sessions in order.
	Names() ([]string, error)
	// Size returns the stored bytes of the sessions whose names have a prefix, without opening them.
	Size(prefix string) (int64, error)
	// Summary cheaply returns the summary of a session's last entry, or nil if only opening it can tell.
	Summary(name string) ([]byte, error)
	// Delete removes a session, all or nothing.
	Delete(name string) error
	Close() error
}

// Log is one session's entries and snapshots. Entries are added by one goroutine at a time, which also calls
// Split and Close. The other methods may run beside it, though Prune and SetAside not beside a read.
type Log interface {
	// Last returns the sequence number of the last entry.
	Last() uint64
	// Tail says what Open found at the end of the log.
	Tail() Tail
	// Append begins the next entry as a record. An urgent record is a small one that leads to freeing space,
	// and may use room that the log holds back.
	Append(urgent bool) (RecordWriter, error)
	// Rebase commits the next entry as a base.
	Rebase(step uint64, summary []byte, write func(io.Writer) error) error
	// Split announces a snapshot at the last entry, so that the records up to it can be pruned apart.
	Split()
	// Snapshot saves the state at an entry that is already committed. It calls write at most once.
	Snapshot(seq, step uint64, write func(io.Writer) error) error

	// Snapshots lists the snapshots, bases included, oldest first.
	Snapshots() []Snapshot
	// ReadSnapshot hands a snapshot's bytes to read, then checks them all. A DamageError outranks an error
	// from read, which damage may have caused.
	ReadSnapshot(seq uint64, read func(io.Reader) error) error
	// Replay visits the records after one sequence number and up to another. It checks each frame before
	// handing it over, and stops at the first error from visit, which it returns.
	Replay(after, through uint64, visit func(Record) error) error
	// Notes is a quick Replay of the records' notes alone.
	Notes(after, through uint64, visit func(seq uint64, note []byte) error) error

	// Objects returns what the session keeps beside its log. A new session's may be used before its first Rebase.
	Objects() Objects

	// Prune removes what precedes the snapshot at floor, but for what rebuilds the entries in keep: an entry's own
	// snapshot, or else the one before it and the records between.
	Prune(floor uint64, keep []uint64) error
	// DropSpares gives back any room that Prune has kept to write over.
	DropSpares()
	// SetAside moves the damaged files and objects, and the files with entries after good and before the last,
	// to a place that it returns. It follows a Rebase that has made them needless.
	SetAside(damage []*DamageError, good uint64) (string, error)
	Close() error
}

// Tail is the condition of the end of a log when it was opened.
type Tail struct {
	// Unsealed means that the last record is whole but may not be durable, so a Rebase must come next.
	Unsealed bool
	// Torn describes an unfinished record, which was never acknowledged and has been left aside.
	Torn string
	// Damage means that the end of the log cannot be found. Last is then an upper bound.
	Damage error
}

// Snapshot describes a snapshot and the records that continue from it.
type Snapshot struct {
	Seq, Step uint64
	Bytes     int64
	// Checksum is the XXH3-64 of its bytes, or 0 if the store does not know it.
	Checksum uint64
	// Through is the last of the unbroken run of records after Seq, or Seq if there are none.
	Through uint64
	// LogBytes is the size of the records between this snapshot and the next.
	LogBytes int64
}

// CompareSeq orders a snapshot against an entry, for a binary search.
func (s Snapshot) CompareSeq(seq uint64) int { return cmp.Compare(s.Seq, seq) }

// RecordWriter writes one record. It must end with Commit or Abort.
type RecordWriter interface {
	// Write adds a frame, with a label of up to 255 bytes. It keeps neither slice.
	Write(label, data []byte) error
	// Commit makes the record durable. After an error other than ErrUnknown, it is certain not to be.
	Commit(note, summary []byte) error
	Abort()
}

// Record is a record that is being read.
type Record interface {
	Seq() uint64
	// Next returns a frame, valid until the next call, or io.EOF after the last.
	Next() (label, data []byte, err error)
	// Note is valid once Next has returned io.EOF.
	Note() []byte
}

// Needed is the snapshot from which an entry is rebuilt, and that entry.
type Needed struct{ Snapshot, Entry uint64 }

// NeededFor returns what rebuilds each of some entries, and leaves out those that no snapshot precedes.
func NeededFor(entries []uint64, snapshots []Snapshot) []Needed {
	var needed []Needed
	for _, entry := range entries {
		later := sort.Search(len(snapshots), func(i int) bool { return snapshots[i].Seq > entry })
		if later > 0 {
			needed = append(needed, Needed{Snapshot: snapshots[later-1].Seq, Entry: entry})
		}
	}
	return needed
}
