package store

import "io"

// CopyStore is a store that can take in a whole session from another, as a backup or a restore does.
type CopyStore interface {
	Store
	// Inspect returns a session's log only to be read, and takes it from nobody. If the session is a backup that has
	// never been stepped, it also returns the last entry of that backup, and otherwise 0.
	Inspect(name string) (log Log, backupThrough uint64, err error)
	// BeginCopy fails with ErrExists, now or at the commit, if there is a session of the name, unless both that and
	// the copy are backups.
	BeginCopy(name string, plan CopyPlan) (Copy, error)
}

// CopyPlan is all that a session will hold once its copy is committed.
type CopyPlan struct {
	// Snapshots ascend. The Through of each is at most the next one's Seq, and that of the last is the last entry.
	Snapshots []Snapshot
	Objects   []string
	// Backup marks the copy as one that a later backup may replace.
	Backup bool
	// Extends says that the snapshots and records which are not written are those of the backup that is there, and
	// that every record which is written is newer than all of its entries. Objects are always taken over so.
	Extends bool
}

// Last returns the last entry.
func (p CopyPlan) Last() uint64 { return p.Snapshots[len(p.Snapshots)-1].Through }

// Copy is a session on its way into a store, whose entries keep their numbers. It is written in the order of its plan,
// each snapshot before the records after it. Nothing of it shows until Commit, and it must end with that or Abort.
type Copy interface {
	Snapshot(seq, step uint64, write func(io.Writer) error) error
	// Append begins a record, which need not be durable before the copy's Commit.
	Append(seq uint64) (RecordWriter, error)
	Objects() Objects
	// Staged returns what has been written so far, to be read.
	Staged() (Log, error)
	// Commit puts the copy in the place of any earlier backup, all or nothing. The summary is the last entry's.
	Commit(summary []byte) error
	// Abort does nothing after Commit.
	Abort()
}
