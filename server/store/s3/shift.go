package s3

import (
	"io"

	"github.com/optstate/optstate/server/store"
)

// shiftedLog shows a copied session under its own numbers. A name's numbers in the bucket never go back, so a session
// that is restored after it was deleted lies at higher ones.
type shiftedLog struct {
	*sessionLog
	by uint64
}

func (l *sessionLog) inOwnNumbers() store.SharedLog {
	if l.head.Shift == 0 {
		return l
	}
	return shiftedLog{l, l.head.Shift}
}

func (l shiftedLog) Last() uint64 { return l.sessionLog.Last() - l.by }

func (l shiftedLog) Snapshot(seq, step uint64, write func(io.Writer) error) error {
	return l.sessionLog.Snapshot(seq+l.by, step, write)
}

func (l shiftedLog) Snapshots() []store.Snapshot {
	list := l.sessionLog.Snapshots()
	for i := range list {
		list[i].Seq -= l.by
		list[i].Through -= l.by
	}
	return list
}

func (l shiftedLog) ReadSnapshot(seq uint64, read func(io.Reader) error) error {
	return l.sessionLog.ReadSnapshot(seq+l.by, read)
}

type shiftedRecord struct {
	store.Record
	by uint64
}

func (r shiftedRecord) Seq() uint64 { return r.Record.Seq() - r.by }

func (l shiftedLog) Replay(after, through uint64, visit func(store.Record) error) error {
	return l.sessionLog.Replay(after+l.by, through+l.by, func(r store.Record) error {
		return visit(shiftedRecord{r, l.by})
	})
}

func (l shiftedLog) Notes(after, through uint64, visit func(uint64, []byte) error) error {
	return l.sessionLog.Notes(after+l.by, through+l.by, func(seq uint64, note []byte) error {
		return visit(seq-l.by, note)
	})
}

func (l shiftedLog) Prune(floor uint64, keep []uint64) error {
	shifted := make([]uint64, len(keep))
	for i, seq := range keep {
		shifted[i] = seq + l.by
	}
	return l.sessionLog.Prune(floor+l.by, shifted)
}

func (l shiftedLog) SetAside(damage []*store.DamageError, good uint64) (string, error) {
	return l.sessionLog.SetAside(damage, good+l.by)
}
