package journal

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
)

// A row is these fields in order. Floats are little-endian, and a text is its length and its bytes. Each block is read
// on its own: before its first row, the step, time and learning rate are 0, and there are no names.
//
//	flags     1 byte
//	step      uvarint, added to the previous row's
//	time      varint, in nanoseconds, added to the previous row's
//	timeline  text, with newTimeline
//	lr        float64, with newLR
//	norms     3 float64, with hasNorms: of the gradient, the velocity and the displacement
//	round     text, with hasRound: a StepSummary that has only its contributors
//	metrics   uvarint count, then for each:
//	            uvarint: twice the index of its name, plus 1 if its value is a float32
//	            text: the name, if that index is the next unused one
//	            float32 or float64
const (
	newTimeline = 1 << iota
	newLR
	hasNorms
	hasRound
)

// Row is what one change recorded about a step.
type Row struct {
	Step     uint64
	Time     int64
	Timeline string
	// HasNorms says that the server took the step, and so knows LR and Norms.
	HasNorms bool
	LR       float64
	Norms    [3]float64
	Metrics  []Metric
	Round    []byte
}

// Metric is a named number.
type Metric struct {
	Name  string
	Value float64
}

var le = binary.LittleEndian

// coder is what a row takes over from those before it in its block.
type coder struct {
	step     uint64
	time     int64
	timeline string
	lr       uint64
	// names is shared with earlier coders, and so never altered in place.
	names []string
}

func appendText[T string | []byte](out []byte, text T) []byte {
	return append(binary.AppendUvarint(out, uint64(len(text))), text...)
}

func (c *coder) encode(out []byte, row *Row) []byte {
	flagsAt := len(out)
	out = append(out, 0)
	out = binary.AppendUvarint(out, row.Step-c.step)
	out = binary.AppendVarint(out, row.Time-c.time)
	c.step, c.time = row.Step, row.Time
	if row.Timeline != c.timeline {
		out[flagsAt] |= newTimeline
		out, c.timeline = appendText(out, row.Timeline), row.Timeline
	}
	if lr := math.Float64bits(row.LR); row.HasNorms && lr != c.lr {
		out[flagsAt] |= newLR
		out, c.lr = le.AppendUint64(out, lr), lr
	}
	if row.HasNorms {
		out[flagsAt] |= hasNorms
		for _, norm := range row.Norms {
			out = le.AppendUint64(out, math.Float64bits(norm))
		}
	}
	if len(row.Round) > 0 {
		out[flagsAt] |= hasRound
		out = appendText(out, row.Round)
	}
	out = binary.AppendUvarint(out, uint64(len(row.Metrics)))
	for _, metric := range row.Metrics {
		out = c.encodeMetric(out, metric)
	}
	return out
}

func (c *coder) encodeMetric(out []byte, metric Metric) []byte {
	index := slices.Index(c.names, metric.Name)
	isNew := index < 0
	if isNew {
		index = len(c.names)
		c.names = append(slices.Clip(c.names), metric.Name)
	}
	tag := 2 * uint64(index)
	narrow := float32(metric.Value)
	if float64(narrow) == metric.Value {
		tag++
	}
	out = binary.AppendUvarint(out, tag)
	if isNew {
		out = appendText(out, metric.Name)
	}
	if tag%2 == 1 {
		return le.AppendUint32(out, math.Float32bits(narrow))
	}
	return le.AppendUint64(out, math.Float64bits(metric.Value))
}

var errMalformed = errors.New("the summaries of steps are malformed")

// decode visits rows until visit returns false. A row is valid only during its visit.
func decode(rows []byte, visit func(*Row) bool) error {
	in := reader{rest: rows}
	var row Row
	var names []string
	for len(in.rest) > 0 {
		flags := in.take(1)[0]
		row.Step += in.uvarint()
		zigzag := in.uvarint()
		row.Time += int64(zigzag>>1) ^ -int64(zigzag&1)
		if flags&newTimeline != 0 {
			row.Timeline = string(in.text())
		}
		if flags&newLR != 0 {
			row.LR = in.float64()
		}
		row.HasNorms, row.Round = flags&hasNorms != 0, nil
		if row.HasNorms {
			row.Norms = [3]float64{in.float64(), in.float64(), in.float64()}
		}
		if flags&hasRound != 0 {
			row.Round = in.text()
		}
		row.Metrics = row.Metrics[:0]
		for count := in.uvarint(); count > 0 && !in.failed; count-- {
			row.Metrics = append(row.Metrics, in.metric(&names))
		}
		if in.failed {
			return errMalformed
		}
		if !visit(&row) {
			return nil
		}
	}
	return nil
}

// reader yields zeros once it has failed.
type reader struct {
	rest   []byte
	failed bool
}

var zeros [8]byte

func (r *reader) fail() { r.rest, r.failed = nil, true }

// take returns the next n bytes, for an n of up to 8.
func (r *reader) take(n int) []byte {
	if len(r.rest) < n {
		r.fail()
		return zeros[:n]
	}
	taken := r.rest[:n]
	r.rest = r.rest[n:]
	return taken
}

func (r *reader) float64() float64 { return math.Float64frombits(le.Uint64(r.take(8))) }

func (r *reader) uvarint() uint64 {
	value, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.fail()
		return 0
	}
	r.rest = r.rest[n:]
	return value
}

func (r *reader) text() []byte {
	length := r.uvarint()
	if length > uint64(len(r.rest)) {
		r.fail()
		return nil
	}
	text := r.rest[:length]
	r.rest = r.rest[length:]
	return text
}

func (r *reader) metric(names *[]string) Metric {
	tag := r.uvarint()
	index := tag / 2
	if index == uint64(len(*names)) {
		*names = append(*names, string(r.text()))
	} else if index > uint64(len(*names)) {
		r.fail()
		return Metric{}
	}
	if tag%2 == 1 {
		return Metric{(*names)[index], float64(math.Float32frombits(le.Uint32(r.take(4))))}
	}
	return Metric{(*names)[index], r.float64()}
}
