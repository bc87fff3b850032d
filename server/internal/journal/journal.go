// Package journal is the summaries of all steps that led to a state: time, learning rate, norms, metrics and
// contributors, at a few dozen bytes a step.
//
// A Journal is part of a ledger and, like it, never changes. So every snapshot has the journal of its own past, and a
// rewind or a fork gets the right one with its state. The newest rows travel inside the snapshot. Older ones lie in
// blocks, which are objects of the store, named by their contents and kept until the session is deleted. A block is
// stored before the first snapshot that names it; until then the log has its steps.
package journal

import (
	"cmp"
	"encoding/hex"
	"slices"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
)

// blockBytes is the size at which the newest rows become a block. A larger one would make snapshots larger, and a
// smaller one would take more requests to read a curve.
const blockBytes = 128 << 10

// Journal is empty as a zero value.
type Journal struct {
	// Partial says that the session began in format 1, and that its log may hold earlier steps.
	Partial bool

	blocks []*Block
	tail   tail
}

// tail is the rows after the last block.
type tail struct {
	rows      []byte
	firstStep uint64
	coder     coder
	// used is how much of the array under rows any journal has filled. The one that has all of it may add in place.
	used *atomic.Int64
}

// Block is rows that are, or will be, an object of the store.
type Block struct {
	ref *storagev1.JournalBlock
	// unstored holds the rows until they have been stored.
	unstored *atomic.Pointer[[]byte]
}

// Name returns the block's object.
func (b *Block) Name() string { return "steps-" + hex.EncodeToString(b.ref.GetHash()) }

// FromStored reads a snapshot's journal, which is nil in format 1.
func FromStored(stored *storagev1.Journal) (Journal, error) {
	j := Journal{Partial: stored == nil || stored.GetPartial()}
	for _, ref := range stored.GetBlocks() {
		j.blocks = append(j.blocks, &Block{ref: ref, unstored: &atomic.Pointer[[]byte]{}})
	}
	err := decode(stored.GetTail(), func(row *Row) bool {
		j.add(row)
		return true
	})
	return j, err
}

// Stored returns the journal for a snapshot. Store must come before that is written.
func (j Journal) Stored() *storagev1.Journal {
	stored := &storagev1.Journal{Tail: j.tail.rows, Partial: j.Partial}
	for _, block := range j.blocks {
		stored.Blocks = append(stored.Blocks, block.ref)
	}
	return stored
}

// Blocks returns the blocks, oldest first. The slice must not be altered.
func (j Journal) Blocks() []*Block { return j.blocks }

// Bytes returns the size of the blocks.
func (j Journal) Bytes() int64 {
	var bytes int64
	for _, block := range j.blocks {
		bytes += int64(block.ref.GetBytes())
	}
	return bytes
}

// After returns the journal that follows a note. A step adds a row. So does an amendment that has metrics, and a save
// adds one for each of its iterations that has. Readers merge the rows of one step.
func (j Journal) After(note *storagev1.Note) Journal {
	summary := note.GetSummary()
	if !note.GetStepped() && len(summary.GetMetrics()) == 0 && len(note.GetSeries()) == 0 {
		return j
	}
	row := Row{Time: summary.GetTime().AsTime().UnixNano(), Timeline: summary.GetPosition().GetTimeline()}
	j.addSeries(row, note.GetSeries())
	row.Step = summary.GetPosition().GetStep()
	row.Metrics = make([]Metric, 0, len(summary.GetMetrics()))
	for name, value := range summary.GetMetrics() {
		row.Metrics = append(row.Metrics, Metric{name, value})
	}
	slices.SortFunc(row.Metrics, func(a, b Metric) int { return cmp.Compare(a.Name, b.Name) })
	if note.GetStepped() {
		row.LR = summary.GetLr()
		row.Norms = [3]float64{summary.GetGradientNorm(), summary.GetVelocityNorm(), summary.GetDisplacementNorm()}
		row.HasNorms = row.LR != 0 || row.Norms != [3]float64{} // A save has neither.
	}
	if len(summary.GetContributors())+len(summary.GetLeftOut()) > 0 {
		round := &pb.StepSummary{Contributors: summary.GetContributors(), LeftOut: summary.GetLeftOut()}
		row.Round, _ = proto.MarshalOptions{Deterministic: true}.Marshal(round) // The note is marshalled too.
	}
	j.add(&row)
	return j
}

// addSeries adds a row like the given one for each step at which any series has a value.
func (j *Journal) addSeries(row Row, all []*pb.MetricSeries) {
	type point struct {
		step uint64
		Metric
	}
	var points []point
	for _, series := range all {
		for i, step := range series.GetSteps()[:min(len(series.GetSteps()), len(series.GetValues()))] {
			points = append(points, point{step, Metric{series.GetName(), series.GetValues()[i]}})
		}
	}
	slices.SortStableFunc(points, func(a, b point) int { return cmp.Compare(a.step, b.step) })
	for i, p := range points {
		row.Step, row.Metrics = p.step, append(row.Metrics, p.Metric)
		if i+1 == len(points) || points[i+1].step != p.step {
			j.add(&row)
			row.Metrics = row.Metrics[:0]
		}
	}
}

// add changes the receiver, but nothing that it shares with another journal.
func (j *Journal) add(row *Row) {
	t := &j.tail
	if len(t.rows) == 0 {
		t.firstStep = row.Step
	}
	encoded := t.coder.encode(make([]byte, 0, 64), row)
	length := int64(len(t.rows))
	if t.used == nil || !t.used.CompareAndSwap(length, length+int64(len(encoded))) {
		t.rows, t.used = slices.Clip(t.rows), &atomic.Int64{}
		t.used.Store(length + int64(len(encoded)))
	}
	if len(t.rows)+len(encoded) > cap(t.rows) {
		t.rows = slices.Grow(t.rows, max(len(t.rows), len(encoded))) // Doubling copies less than append would.
	}
	t.rows = append(t.rows, encoded...)
	if len(t.rows) < blockBytes {
		return
	}
	hash := xxh3.Hash128(t.rows).Bytes()
	block := &Block{unstored: &atomic.Pointer[[]byte]{}, ref: &storagev1.JournalBlock{
		Hash: hash[:], FirstStep: t.firstStep, LastStep: row.Step, Bytes: uint32(len(t.rows)),
	}}
	block.unstored.Store(new(t.rows))
	j.blocks = append(slices.Clip(j.blocks), block)
	j.tail = tail{}
}

// Through returns the journal without the steps past a given one.
func (j Journal) Through(step uint64) Journal {
	if _, last := j.Range(); last <= step {
		return j
	}
	kept := Journal{Partial: j.Partial}
	for _, block := range j.blocks {
		if block.ref.GetFirstStep() > step {
			break
		}
		if block.ref.GetLastStep() > step {
			block = &Block{ref: proto.CloneOf(block.ref), unstored: block.unstored}
			block.ref.LastStep = step
		}
		kept.blocks = append(kept.blocks, block)
	}
	_ = decode(j.tail.rows, func(row *Row) bool { // These rows were encoded here.
		if row.Step <= step {
			kept.add(row)
		}
		return row.Step <= step
	})
	return kept
}

// Range returns steps between which all rows lie, both included. They are 0 if there are no rows.
func (j Journal) Range() (first, last uint64) {
	first, last = j.tail.firstStep, j.tail.coder.step
	if len(j.blocks) > 0 {
		first = j.blocks[0].ref.GetFirstStep()
		last = max(last, j.blocks[len(j.blocks)-1].ref.GetLastStep())
	}
	return first, last
}
