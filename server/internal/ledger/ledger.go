// Package ledger is what a session knows beside its state: its timeline, settings, checkpoints, workers and receipts.
//
// It is pure data. A Ledger never changes: After returns the one that follows a note, and shares with it all that the
// note left alone. Live commits and replay both go that way.
package ledger

import (
	"cmp"
	"crypto/rand"
	"maps"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/journal"
)

// Note is what an entry changes in the ledger.
type Note = storagev1.Note

type fields = storagev1.Ledger

// Ledger has the getters of the stored message, but for the receipts, which Receipt looks up, and the journal.
type Ledger struct {
	*fields
	receipts receipts
	Journal  journal.Journal
}

// NewID returns a random id for a session or a timeline.
func NewID() string { return strings.ToLower(rand.Text()[:16]) }

// New returns the ledger of a session that is being created. Only a fork has a parent, and steps in its past.
func New(parent *pb.Parent, past journal.Journal) *Ledger {
	return &Ledger{fields: &fields{Id: NewID(), CreateTime: timestamppb.Now(), Parent: parent}, Journal: past}
}

// FromStored takes over a message that was read from a snapshot.
func FromStored(stored *storagev1.Ledger) (*Ledger, error) {
	past, err := journal.FromStored(stored.GetJournal())
	l := &Ledger{fields: stored, receipts: receipts{older: stored.GetReceipts()}, Journal: past}
	stored.Receipts, stored.Journal = nil, nil
	return l, err
}

// Stored returns the message for a snapshot, which must not be altered.
func (l *Ledger) Stored() *storagev1.Ledger {
	stored := l.shallowCopy().fields
	stored.Receipts, stored.Journal = l.receipts.all(), l.Journal.Stored()
	return stored
}

// shallowCopy returns a ledger whose fields may be replaced, but not altered in place.
func (l *Ledger) shallowCopy() *Ledger {
	next := copyOf(l)
	next.fields = copyOf(l.fields)
	return next
}

// copyOf takes a twentieth of the time that protobuf's reflection does. It is safe for a ledger's message because only
// the copy from Stored is ever marshalled, so nothing writes to the caches inside it.
func copyOf[T any](original *T) *T { return new(*original) }

// NewNote returns a note that so far only says where and when.
func (l *Ledger) NewNote(step uint64) *Note {
	position := &pb.Position{Step: step, Timeline: l.GetTimeline()}
	return &Note{Summary: &pb.StepSummary{Position: position, Time: timestamppb.Now()}}
}

// StartTimeline makes a note begin a timeline, for a cause that users will read.
func StartTimeline(note *Note, cause string) {
	note.Summary.Position.Timeline = NewID()
	note.TimelineCause = cause
}

// ReplaceState is StartTimeline for a note that comes with another state. The step that is left may be unknown.
func ReplaceState(note *Note, cause string, fromStep *uint64) {
	StartTimeline(note, cause)
	note.Replacement = &pb.Replacement{
		Cause: cause, Time: note.GetSummary().GetTime(), FromStep: fromStep,
		ToStep: note.GetSummary().GetPosition().GetStep(),
	}
}

// After returns the ledger that follows a note, which must not be altered from then on.
//
// The note of a checkpoint that was written beside steps comes after theirs, though it is older. So neither the time
// nor a writer's receipt ever goes back.
func (l *Ledger) After(note *Note) *Ledger {
	next := l.shallowCopy()
	if at := note.GetSummary().GetTime(); at.AsTime().After(l.GetUpdateTime().AsTime()) {
		next.UpdateTime = at
	}
	if note.GetTimelineCause() != "" {
		next.startTimeline(note.GetSummary().GetPosition(), note.GetTimelineCause())
	}
	next.Settings = cmp.Or(note.GetSettings(), l.GetSettings())
	next.Origin = cmp.Or(note.GetOrigin(), l.GetOrigin())
	next.LastReplacement = cmp.Or(note.GetReplacement(), l.GetLastReplacement())
	next.NoisedSteps += note.GetNoisedSteps()
	next.LastWhole = cmp.Or(note.GetLastWhole(), l.GetLastWhole())
	if note.GetFinishes() {
		next.LastWhole = nil
	}
	if note.Unsaved != nil {
		next.Unsaved = note.GetUnsaved()
	}
	if note.Vacancies != nil {
		next.Vacancies = note.GetVacancies()
	}
	if len(note.GetMembers())+len(note.GetForgetMembers()) > 0 {
		next.Members = merged(next.GetMembers(), note.GetMembers())
		for _, worker := range note.GetForgetMembers() {
			delete(next.Members, worker)
		}
	}
	if len(note.GetAddCheckpoints())+len(note.GetDeleteCheckpoints()) > 0 {
		next.Checkpoints = checkpointsAfter(l.GetCheckpoints(), note)
	}
	next.Saves = savesAfter(l.GetSaves(), note)
	next.UnjudgedMetrics = l.unjudgedAfter(note)
	next.Journal = next.Journal.After(note)
	next.receipts = l.receipts.after(note)
	return next
}

func (l *Ledger) startTimeline(at *pb.Position, cause string) {
	l.Timeline = at.GetTimeline()
	l.TimelineCause = cause
	l.Journal = l.Journal.Through(at.GetStep())
	// A worker that counted in a step which is now undone would otherwise be late for every round before it.
	l.Members = maps.Clone(l.GetMembers())
	for worker, member := range l.GetMembers() {
		if member.GetCountedStep() > at.GetStep() {
			l.Members[worker] = proto.CloneOf(member)
			l.Members[worker].CountedStep = 0
		}
	}
}

// merged returns a new map, in which the entries of the second win.
func merged[V any](first, second map[string]V) map[string]V {
	both := make(map[string]V, max(len(first), len(second)))
	maps.Copy(both, first)
	maps.Copy(both, second)
	return both
}

// WithLineage returns the ledger with another lineage.
func (l *Ledger) WithLineage(lineage []*storagev1.Span) *Ledger {
	next := l.shallowCopy()
	next.Lineage = lineage
	return next
}

// WithJournal returns the ledger with another journal.
func (l *Ledger) WithJournal(past journal.Journal) *Ledger {
	next := *l
	next.Journal = past
	return &next
}

// WithPastOf returns the ledger of a session that goes back to an earlier state, whose ledger is given.
func (l *Ledger) WithPastOf(earlier *Ledger) *Ledger {
	next := l.WithLineage(earlier.GetLineage())
	next.Origin = earlier.GetOrigin()
	next.Journal = earlier.Journal
	return next
}

// LogsSteps reports whether each step is stored before it is acknowledged.
func (l *Ledger) LogsSteps() bool {
	return l.GetSettings().GetDurability() != pb.Durability_DURABILITY_CHECKPOINT
}

// Unfinished reports whether the state is in the middle of an iteration.
func (l *Ledger) Unfinished() bool { return l.GetLastWhole() != nil }

// WholeStep returns the step of the last whole state while the state is unfinished, and otherwise nil.
func (l *Ledger) WholeStep() *uint64 {
	if !l.Unfinished() {
		return nil
	}
	return new(l.GetLastWhole().GetStep())
}
