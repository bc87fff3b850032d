package archive

import (
	"io"
	"slices"
	"sync"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// WriteBase commits a version's state and ledger as the next entry, and returns the version there. Its lineage is
// what is left of the given one's, and a new span.
func (a *Archive) WriteBase(from *Version, summary []byte) (*Version, error) {
	log := a.Log()
	seq, step := log.Last()+1, from.State.Step
	snapshots := log.Snapshots()
	lineage := slices.DeleteFunc(from.lineage(), func(span *storagev1.Span) bool {
		return !slices.ContainsFunc(snapshots, func(s store.Snapshot) bool { return within(span, s.Seq) })
	})
	lineage = append(lineage, &storagev1.Span{FirstSeq: seq, FirstStep: step})
	base := &Version{
		State: from.State, Ledger: from.Ledger.WithLineage(lineage), Seq: seq, StoredStep: step, StateSeq: seq,
	}
	file, err := a.layOut(base)
	if err != nil {
		return nil, err
	}
	if err := log.Rebase(step, summary, file.Write); err != nil {
		return nil, err
	}
	return base, nil
}

// WriteSnapshot stores a version at its own entry. It releases the state as soon as that has been read, since a step
// may be waiting for the memory. If stepping is set, it tells whether a step from that state is under way, and the
// writing is spread over several steps.
func (a *Archive) WriteSnapshot(v *Version, stepping func() bool) error {
	release := sync.OnceFunc(v.State.Release)
	defer release()
	file, err := a.layOut(v)
	if err != nil {
		return err
	}
	_, stateBytes := v.State.Size()
	return a.Log().Snapshot(v.Seq, v.State.Step, func(w io.Writer) error {
		defer release()
		if stepping != nil {
			w = paced(w, stateBytes, file.Size, stepping)
		}
		return file.Write(w)
	})
}

// layOut returns a version's snapshot, having stored the blocks of the journal that it names.
func (a *Archive) layOut(v *Version) (*statefile.File, error) {
	if err := v.Ledger.Journal.Store(a.Log().Objects()); err != nil {
		return nil, err
	}
	return statefile.Snapshot(v.State, v.Ledger.Stored())
}

func (a *Archive) hasSnapshot(seq uint64) bool {
	return slices.ContainsFunc(a.Log().Snapshots(), func(s store.Snapshot) bool { return s.Seq == seq })
}
