package history

import (
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
	"github.com/optstate/optstate/server/store"
)

// Seed is what a new session starts from.
type Seed struct {
	State    *state.State
	Request  *Request
	Settings *pb.Settings
	// Origin is the state's own if nil.
	Origin *storagev1.Origin
	Parent *pb.Parent
	Cause  string
}

// Create stores a new session, and retains its state, which must be of the given pool.
func Create(name string, seed Seed, pool *state.Pool, options Options) (*Run, error) {
	settings, err := CheckSettings(seed.Settings, seed.State.Rule)
	if err != nil {
		return nil, err
	}
	log, err := options.Store.Create(name)
	if err != nil {
		return nil, err
	}
	note := newTimeline(seed.State, seed.Cause)
	note.Requests, note.Settings, note.Origin = []*Request{seed.Request}, settings, seed.Origin
	if note.Origin == nil {
		note.Origin = seed.State.Origin()
	}
	first := &replica{state: seed.State, ledger: &storagev1.Ledger{Id: newID(), CreateTime: note.GetSummary().GetTime(), Parent: seed.Parent}}
	enter(first.ledger, note)
	r := newRun(name, log, pool, options)
	if first.seq, err = r.writeBase(seed.State, first.ledger); err != nil {
		return nil, errors.Join(err, log.Close())
	}
	first.stateSeq = first.seq
	seed.State.Retain()
	r.adopt(first)
	return r, nil
}

// writeBase commits a state as the next entry, with a ledger whose lineage is closed. It opens the lineage's
// next span.
func (r *Run) writeBase(state *state.State, ledger *storagev1.Ledger) (uint64, error) {
	seq := r.log.Last() + 1
	if snapshots := r.log.Snapshots(); len(snapshots) > 0 {
		ledger.Lineage = slices.DeleteFunc(slices.Clone(ledger.GetLineage()), func(span *storagev1.Span) bool {
			return !slices.ContainsFunc(snapshots, func(s store.Snapshot) bool { return within(span, s.Seq) })
		})
	}
	ledger.Lineage = append(ledger.Lineage, &storagev1.Span{FirstSeq: seq, FirstStep: state.Step})
	file, err := statefile.Snapshot(state, ledger)
	if err != nil {
		return 0, err
	}
	return seq, r.checked(r.log.Rebase(state.Step, encodeSummary(summarize(r.name, state, ledger)), file.Write))
}

func within(span *storagev1.Span, seq uint64) bool {
	return span.GetFirstSeq() <= seq && seq <= span.GetLastSeq()
}

// closed returns a lineage with its growing span ended.
func closed(lineage []*storagev1.Span, seq, step uint64) []*storagev1.Span {
	lineage = slices.Clone(lineage)
	growing := lineage[len(lineage)-1]
	lineage[len(lineage)-1] = &storagev1.Span{FirstSeq: growing.GetFirstSeq(), FirstStep: growing.GetFirstStep(), LastSeq: seq, LastStep: step}
	return lineage
}

// base is a state on its way to becoming the next entry of a loaded run.
type base struct {
	state  *state.State
	note   *Note
	ledger *storagev1.Ledger
	// replaces says that the state is to become the current one. Otherwise it is, or was, the current one.
	replaces bool
}

// prepareBase needs the turn, and retains the state until commitBase.
func (r *Run) prepareBase(state *state.State, note *Note) *base {
	r.mu.Lock()
	defer r.mu.Unlock()
	b := &base{state: state.Retain(), note: note, ledger: proto.CloneOf(r.ledger), replaces: state != r.state}
	b.ledger.Lineage = closed(r.ledger.GetLineage(), r.seq, r.loggedStep)
	enter(b.ledger, note)
	return b
}

// commitBase needs the turn, or only admin if steps do not use the log and the state is not replaced.
func (r *Run) commitBase(b *base) error {
	defer b.state.Release()
	seq, err := r.writeBase(b.state, b.ledger)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if b.replaces {
		r.pool.Advance(r.state, b.state)
		r.state = b.state.Retain()
		r.recent = nil
	}
	enter(r.ledger, b.note)
	r.ledger.Lineage, r.needsBase, r.backlog.logSize = b.ledger.GetLineage(), false, logSize{}
	r.seq, r.stateSeq, r.loggedStep = seq, seq, b.state.Step
	r.background.Go(r.prune)
	return nil
}

// save writes the current state as a base. It needs the turn.
func (r *Run) save() error {
	note := r.note()
	note.Unsaved = new(false)
	r.mu.Lock()
	note.Summary.Time = r.ledger.GetUpdateTime() // Saving is no change that a user made.
	r.mu.Unlock()
	return r.commitBase(r.prepareBase(r.state, note))
}

// heal ends the doubt after a failed commit. Syncing again would prove nothing, so it writes what was last
// acknowledged as a fresh base, which supersedes the entry in doubt. It needs the turn.
func (r *Run) heal() error {
	if doubtful, err := r.reopenIfDoubtful(); !doubtful || err != nil {
		return err
	}
	return r.save()
}

// settle is heal for a state that was recovered and is not yet served.
func (r *Run) settle(found *replica) error {
	if _, err := r.reopenIfDoubtful(); err != nil {
		return err
	}
	ledger := proto.CloneOf(found.ledger)
	ledger.Lineage = closed(ledger.GetLineage(), found.seq, found.state.Step)
	seq, err := r.writeBase(found.state, ledger)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.needsBase = err != nil; err == nil {
		found.ledger, found.seq, found.stateSeq, found.logSize = ledger, seq, seq, logSize{}
	}
	return err
}

func (r *Run) reopenIfDoubtful() (bool, error) {
	r.mu.Lock()
	doubtful := r.needsBase
	r.mu.Unlock()
	if !doubtful {
		return false, nil
	}
	r.files.Lock()
	defer r.files.Unlock()
	_ = r.log.Close() // It has failed already.
	log, err := r.options.Store.Open(r.name)
	if err != nil {
		return true, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.log = log
	return true, nil
}
