package history

import (
	"cmp"
	"context"
	"io"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

const (
	defaultRetentionBytes  = 1 << 30
	defaultRetentionStates = 10
	defaultKeptSnapshots   = 2

	// A snapshot is due after this many records, or after a log of this many states or of a quarter of the
	// retention, whichever is larger. So snapshots add at most a quarter to what is written.
	defaultSnapshotRecords = 4096
	snapshotStates         = 4
	snapshotBytesCeiling   = 256 << 20
)

// logSize is the amount of log that a recovery would replay.
type logSize struct {
	records int
	bytes   int64
}

type backlog struct {
	logSize
	snapshotting bool
}

// retention needs mu.
func (r *Run) retention() (stateBytes, keptBytes int64, keptSnapshots int) {
	_, stateBytes = r.state.Size()
	retention := r.ledger.GetSettings().GetRetention()
	keptBytes = max(defaultRetentionBytes, defaultRetentionStates*stateBytes)
	if retention != nil && retention.Bytes != nil {
		keptBytes = int64(min(retention.GetBytes(), 1<<62))
	}
	return stateBytes, keptBytes, int(cmp.Or(retention.GetSnapshots(), defaultKeptSnapshots))
}

// snapshotIfDue needs the turn and mu.
func (r *Run) snapshotIfDue() {
	const block = 4096 // A record takes whole blocks.
	stateBytes, keptBytes, _ := r.retention()
	dueBytes := cmp.Or(r.options.SnapshotBytes, max(snapshotStates*stateBytes, min(keptBytes/4, snapshotBytesCeiling), 16*block))
	due := r.backlog.records >= cmp.Or(r.options.SnapshotRecords, defaultSnapshotRecords) ||
		r.backlog.bytes+int64(r.backlog.records)*block/2 >= dueBytes
	if !due || r.backlog.snapshotting {
		return
	}
	r.backlog, r.stateSeq = backlog{snapshotting: true}, r.seq
	r.log.Split()
	state, ledger, seq := r.state.Retain(), proto.CloneOf(r.ledger), r.seq
	r.background.Go(func() {
		r.files.RLock()
		err := r.writeSnapshot(seq, state, ledger)
		r.files.RUnlock()
		r.mu.Lock()
		r.backlog.snapshotting = false
		r.mu.Unlock()
		if err != nil {
			r.options.Logger.Warn("a snapshot failed; the log still holds every step", "error", err)
		}
		r.prune()
	})
}

// writeSnapshot releases the state as soon as it has been read, since a step may be waiting for its memory.
func (r *Run) writeSnapshot(seq uint64, state *state.State, ledger *storagev1.Ledger) error {
	release := sync.OnceFunc(state.Release)
	defer release()
	file, err := statefile.Snapshot(state, ledger)
	if err != nil {
		return err
	}
	return r.log.Snapshot(seq, state.Step, func(w io.Writer) error {
		defer release()
		return file.Write(r.paced(w, state, file.Size))
	})
}

// prune removes the history that retention no longer covers. A checkpoint in it first gets a snapshot of its
// own.
func (r *Run) prune() {
	if err := r.pruneOnce(); err != nil {
		r.options.Logger.Warn("could not prune old history", "error", err)
	}
}

func (r *Run) pruneOnce() error {
	if _, _, worthwhile := r.planPruning(); !worthwhile {
		return nil
	}
	r.replaying <- struct{}{}
	defer r.replaying.leave()
	// Only now is no other pruning under way. Checkpoints made from here on are at the floor or later.
	floor, pins, _ := r.planPruning()
	for _, seq := range pins {
		if err := r.materialize(seq); err != nil {
			return err
		}
	}
	r.files.Lock()
	defer r.files.Unlock()
	return r.log.Prune(floor, pins)
}

func (r *Run) planPruning() (floor uint64, pins []uint64, worthwhile bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == nil || r.needsBase {
		return 0, nil, false
	}
	for _, checkpoint := range r.ledger.GetCheckpoints() {
		pins = append(pins, checkpoint.GetSeq())
	}
	_, keptBytes, keptSnapshots := r.retention()
	// A base that is being committed is not in the ledger yet, nor is the checkpoint that comes with it.
	snapshots := slices.DeleteFunc(r.log.Snapshots(), func(s store.Snapshot) bool { return s.Seq > r.seq })
	var bytes int64
	for i, snapshot := range slices.Backward(snapshots) {
		pinned := slices.Contains(pins, snapshot.Seq)
		if bytes += snapshot.LogBytes; !pinned {
			bytes += snapshot.Bytes
		}
		if len(snapshots)-i <= keptSnapshots || bytes <= keptBytes {
			floor = snapshot.Seq
		} else if !pinned || snapshot.LogBytes > 0 {
			worthwhile = true
		}
	}
	return floor, slices.DeleteFunc(pins, func(seq uint64) bool { return seq >= floor }), worthwhile
}

func (r *Run) materialize(seq uint64) error {
	r.files.RLock()
	defer r.files.RUnlock()
	if r.hasSnapshot(seq) {
		return nil
	}
	found, err := r.rebuild(context.Background(), seq, nil)
	if err != nil {
		return err
	}
	return r.writeSnapshot(seq, found.state, found.ledger)
}

func (r *Run) hasSnapshot(seq uint64) bool {
	return slices.ContainsFunc(r.log.Snapshots(), func(s store.Snapshot) bool { return s.Seq == seq })
}
