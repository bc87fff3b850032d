package ledger

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
)

const (
	// keptAutomatic is how many automatic checkpoints stay, of whole states and again of unfinished ones.
	keptAutomatic = 3
	// UnfinishedKind ends the kind of an automatic checkpoint whose state ends no iteration.
	UnfinishedKind = "-unfinished"
)

// Mark names a state by the entry that rebuilds it.
type Mark = storagev1.Mark

// Checkpoint returns the checkpoint of a name, or nil.
func (l *Ledger) Checkpoint(name string) *storagev1.Checkpoint {
	for _, pinned := range l.GetCheckpoints() {
		if pinned.GetCheckpoint().GetName() == name {
			return pinned
		}
	}
	return nil
}

// DescribeCheckpoints returns the checkpoints as users see them, oldest first.
func (l *Ledger) DescribeCheckpoints() []*pb.Checkpoint {
	var described []*pb.Checkpoint
	for _, pinned := range l.GetCheckpoints() {
		described = append(described, pinned.GetCheckpoint())
	}
	return described
}

// Pins returns the entries that must stay rebuildable, in order: the checkpoints, the last whole state and the
// kept saves.
func (l *Ledger) Pins() []uint64 {
	var pins []uint64
	for _, pinned := range l.GetCheckpoints() {
		pins = append(pins, pinned.GetSeq())
	}
	if seq := l.GetLastWhole().GetSeq(); seq > 0 {
		pins = append(pins, seq)
	}
	for _, save := range l.GetSaves() {
		pins = append(pins, save.GetSeq())
	}
	slices.Sort(pins)
	return slices.Compact(pins)
}

// WithPinsMoved returns the ledger in which nothing needs an entry any more, since a later one has its state.
func (l *Ledger) WithPinsMoved(from, to uint64) *Ledger {
	next := l.WithoutSaves([]uint64{from}).shallowCopy()
	next.Checkpoints = slices.Clone(l.GetCheckpoints())
	for i, pinned := range l.GetCheckpoints() {
		if pinned.GetSeq() == from {
			next.Checkpoints[i] = &storagev1.Checkpoint{Checkpoint: pinned.GetCheckpoint(), Seq: to}
		}
	}
	return next
}

// AddCheckpoint makes a note name a state.
func AddCheckpoint(note *Note, name string, at *Mark) *pb.Checkpoint {
	checkpoint := &pb.Checkpoint{Name: name, Step: at.GetStep(), CreateTime: note.GetSummary().GetTime()}
	note.AddCheckpoints = append(note.AddCheckpoints, &storagev1.Checkpoint{Checkpoint: checkpoint, Seq: at.GetSeq()})
	return checkpoint
}

// AddAutomaticCheckpoint makes a note keep the state that a change of some kind leaves, in place of the oldest such.
func (l *Ledger) AddAutomaticCheckpoint(note *Note, kind string, number uint64, left *Mark) {
	name := fmt.Sprintf("before-%s-%d", kind, number)
	for l.Checkpoint(name) != nil {
		name += "_"
	}
	AddCheckpoint(note, name, left).Automatic = true
	var automatic []string
	for _, checkpoint := range l.DescribeCheckpoints() {
		sameSort := strings.Contains(checkpoint.GetName(), UnfinishedKind) == strings.Contains(kind, UnfinishedKind)
		if checkpoint.GetAutomatic() && sameSort {
			automatic = append(automatic, checkpoint.GetName())
		}
	}
	note.DeleteCheckpoints = append(note.DeleteCheckpoints, automatic[:max(0, len(automatic)+1-keptAutomatic)]...)
}

func checkpointsAfter(before []*storagev1.Checkpoint, note *Note) []*storagev1.Checkpoint {
	kept := slices.DeleteFunc(slices.Clone(before), func(pinned *storagev1.Checkpoint) bool {
		return slices.Contains(note.GetDeleteCheckpoints(), pinned.GetCheckpoint().GetName())
	})
	return append(kept, note.GetAddCheckpoints()...)
}
