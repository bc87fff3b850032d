package client

import (
	"maps"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

// The indices of the slots that a session keeps a copy of.
const (
	parametersSlot = iota
	probeSlot
	velocitySlot
)

var mirroredSlots = [...]pb.Slot{pb.Slot_SLOT_PARAMETERS, pb.Slot_SLOT_PROBE, pb.Slot_SLOT_VELOCITY}

// mirror is a session's copy of its tensors. A step's provisional answer goes to spare arrays, which commit
// swaps in.
type mirror struct {
	// entries is in a fixed order, so that a repeated step has the same content.
	entries []*entry
	byName  map[string]*entry
	// views is what the caller sees. Nothing is read back from it.
	views            [len(mirroredSlots)]Tensors
	probed, velocity bool
	// unwatched says that the caller may write to the arrays, so they need no checksums.
	unwatched bool
	// bytes is the size of the parameters.
	bytes int
}

// uncachedBytes is the size of model whose answer is out of the cache before the caller reads it.
const uncachedBytes = 12 << 20

type entry struct {
	name string
	// parameter describes the tensor. Its Data is the live parameters.
	parameter Tensor
	slots     [len(mirroredSlots)]doubleBuffer
	// quantized is nil unless the tensor travels in blocks.
	quantized *quantized
}

type doubleBuffer struct {
	live, spare []byte
	// filled is how many bytes of spare the current try has written.
	filled            int
	liveSum, spareSum checksum
}

func newMirror(d *download, velocity bool) *mirror {
	m := &mirror{byName: map[string]*entry{}, probed: d.Rule.Probes(), velocity: velocity}
	m.views[parametersSlot], m.views[probeSlot] = Tensors{}, Tensors{}
	if velocity {
		m.views[velocitySlot] = Tensors{}
	}
	for _, name := range slices.Sorted(maps.Keys(d.Parameters)) {
		e := m.add(name, d.Parameters[name])
		e.slots[parametersSlot].live = d.Parameters[name].Data
		e.slots[probeSlot].live, e.slots[velocitySlot].live = d.probe[name].Data, d.Velocity[name].Data
		for i := range velocitySlot {
			e.slots[i].liveSum = checksumOf(e.slots[i].live)
		}
		m.publish(e)
	}
	return m
}

func (m *mirror) add(name string, parameter Tensor) *entry {
	// The counts would go out of date, so the copy has none.
	parameter.Shape, parameter.Updates, parameter.ProbeMomentum = slices.Clone(parameter.Shape), 0, nil
	e := &entry{name: name, parameter: parameter}
	m.bytes += len(parameter.Data)
	m.entries, m.byName[name] = append(m.entries, e), e
	return e
}

// fork returns a mirror that shares this one's arrays, but for the tensors that are named. A step that adds or
// removes tensors works on it, so that a failure leaves the session's own as it was.
func (m *mirror) fork(without []string) *mirror {
	forked := *m
	forked.entries, forked.byName = slices.Clone(m.entries), maps.Clone(m.byName)
	for i, view := range m.views {
		forked.views[i] = maps.Clone(view)
	}
	for _, name := range without {
		if e := forked.byName[name]; e != nil {
			forked.bytes -= len(e.parameter.Data)
		}
		delete(forked.byName, name)
		for _, view := range forked.views {
			delete(view, name)
		}
	}
	forked.entries = slices.DeleteFunc(forked.entries, func(e *entry) bool { return forked.byName[e.name] == nil })
	return &forked
}

// begin discards the answer to an earlier try.
func (m *mirror) begin() {
	for _, e := range m.entries {
		for i := range e.slots {
			e.slots[i].filled, e.slots[i].spareSum = 0, checksum{}
		}
	}
}

func (m *mirror) receive(chunk *pb.Chunk) (err error) {
	e := m.byName[chunk.GetTensor()]
	slot := slices.Index(mirroredSlots[:], max(chunk.GetSlot(), pb.Slot_SLOT_PARAMETERS))
	if e == nil { // Another writer added it, which the commit's count of tensors will show.
		return nil
	}
	if slot < 0 {
		return badReply("the %s of tensor %q was not asked for", tensor.SlotName(chunk.GetSlot()), e.name)
	}
	if tensor.BlockBits(chunk.GetEncoding()) > 0 && slot == parametersSlot {
		return e.addDifference(chunk)
	}
	b := e.spare(slot)
	var latest []byte
	if wire.IsPlain(chunk, e.parameter.DType) {
		latest = chunk.GetData()
	}
	b.filled, err = fill(b.spare, b.filled, e.parameter.DType, chunk, m.bytes >= uncachedBytes)
	if err == nil && !m.unwatched {
		b.spareSum = b.spareSum.extend(b.spare, b.filled, latest)
	}
	return err
}

func (e *entry) spare(slot int) *doubleBuffer {
	b := &e.slots[slot]
	if b.spare == nil {
		b.spare = newArray(len(e.parameter.Data))
	}
	return b
}

// echo takes the values that a request set as part of its answer, unless the server sent newer ones.
func (m *mirror) echo(runs []wire.Run, encoding DType) {
	for _, run := range runs {
		e, slot := m.byName[run.Tensor], slices.Index(mirroredSlots[:], run.Slot)
		if slot < 0 || slot == velocitySlot && !m.velocity || e.slots[slot].filled > 0 {
			continue
		}
		b := e.spare(slot)
		b.filled = copy(b.spare, run.Data)
		if encoding != 0 && !e.parameter.Buffer { // A resumed run would see them rounded.
			tensor.RoundWhereFinite(b.spare, run.Data, run.DType, encoding)
		}
		b.spareSum = checksumOf(b.spare)
	}
}

// commit makes the answer the live copy, or changes nothing.
func (m *mirror) commit() error {
	for _, e := range m.entries {
		for i := range e.slots {
			if filled := e.slots[i].filled; filled != 0 && filled != len(e.parameter.Data) {
				return badReply("tensor %q is incomplete", e.name)
			}
		}
	}
	for _, e := range m.entries {
		changed := e.slots[parametersSlot].live == nil
		if b := &e.slots[parametersSlot]; e.quantized != nil && b.filled > 0 {
			copy(tensor.Bytes(e.quantized.held), b.spare)
		}
		for i := range e.slots {
			if b := &e.slots[i]; b.filled > 0 {
				b.live, b.spare, b.liveSum, changed = b.spare, b.live, b.spareSum, true
			}
		}
		if changed {
			m.publish(e)
		}
	}
	return nil
}

func (m *mirror) publish(e *entry) {
	e.parameter.Data = e.slots[parametersSlot].live
	view := e.parameter
	m.views[parametersSlot][e.name] = view
	if probe := e.slots[probeSlot].live; probe != nil {
		view.Data = probe
	}
	m.views[probeSlot][e.name] = view
	if m.velocity && !view.Buffer {
		if e.slots[velocitySlot].live == nil {
			e.slots[velocitySlot].live = make([]byte, len(view.Data))
		}
		view.Data = e.slots[velocitySlot].live
		m.views[velocitySlot][e.name] = view
	}
}

func (m *mirror) dropSpares() {
	for _, e := range m.entries {
		for i := range e.slots {
			e.slots[i].spare = nil
		}
	}
}

// replySlots returns the slots to ask a step for, or nil for the server's default.
func (m *mirror) replySlots() []pb.Slot {
	switch {
	case !m.velocity:
		return nil
	case m.probed:
		return mirroredSlots[:]
	default:
		return []pb.Slot{pb.Slot_SLOT_PARAMETERS, pb.Slot_SLOT_VELOCITY}
	}
}
