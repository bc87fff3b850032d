package client

import (
	"cmp"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/internal/wire"
)

const (
	// quantizedChunkBytes holds about as many elements as a plain chunk, so that the answer begins as early.
	quantizedChunkBytes = 64 << 10
	// encodedElements is how many are encoded at a time, within the cache.
	encodedElements = 32 * tensor.BlockElements
)

// quantized is what a worker keeps of a float32 tensor when the session's wire is quantized.
type quantized struct {
	// held is the parameters as the server last sent them. The caller may train in the mirror's own.
	held []float32
	// residual is what rounding has dropped from the contributions that counted. nextResidual takes its place if the
	// one in blocks counts too.
	residual, nextResidual []float32
	blocks                 []byte
}

// Residual returns what quantization has so far dropped from a worker's gradients, and will add to the next. It is
// empty unless the session has a [Rounds.Wire]. To resume with the same bits, keep it after each step, and copy it
// back into these slices after joining.
func (s *Session) Residual() Tensors {
	residual := Tensors{}
	for _, e := range s.mirror.entries {
		if e.quantized != nil {
			t := e.parameter
			t.Data = tensor.Bytes(e.quantized.residual)
			residual[e.name] = t
		}
	}
	return residual
}

// useWire has a worker's answers come in the session's encoding, if it has one.
func (s *Session) useWire(encoding DType) {
	if tensor.BlockBits(encoding) > 0 {
		s.config.replyAs, s.config.chunkBytes = encoding, cmp.Or(s.config.chunkBytes, quantizedChunkBytes)
		s.stream.format = s.config.format(s.config.sendAs)
	}
}

// quantize prepares a new mirror for a quantized wire. It takes over the residuals of another, which may be nil.
func (m *mirror) quantize(previous *mirror) {
	for _, e := range m.entries {
		if e.parameter.Buffer || e.parameter.DType != Float32 {
			continue
		}
		held := slices.Clone(tensor.View[float32](e.parameter.Data))
		e.quantized = &quantized{residual: make([]float32, len(held)), nextResidual: make([]float32, len(held))}
		if previous != nil && previous.byName[e.name] != nil {
			old := previous.byName[e.name].quantized
			if old != nil && len(old.held) == len(held) {
				e.quantized = old
			}
		}
		e.quantized.held = held
	}
}

func (m *mirror) clearResiduals() {
	for _, e := range m.entries {
		if e.quantized != nil {
			clear(e.quantized.residual)
		}
	}
}

// encode replaces a gradient by the blocks of its sum with the residual. It adds the squares of what those decode to,
// unless squares is nil.
func (q *quantized) encode(run *wire.Run, encoding DType, squares *[kernel.SquareLanes]float64) {
	gradient, bits := tensor.View[float32](run.Data), tensor.BlockBits(encoding)
	if q.blocks == nil {
		q.blocks = make([]byte, tensor.BlockBytes(encoding, run.Count))
	}
	var memory [encodedElements]float32
	for start := 0; start < len(gradient); start += encodedElements {
		end := min(start+encodedElements, len(gradient))
		part := gradient[start:end]
		wanted, residual, sent := q.nextResidual[start:][:len(part)], q.residual[start:][:len(part)], memory[:len(part)]
		for i, value := range part {
			wanted[i] = value + residual[i]
		}
		blocks := q.blocks[tensor.BlockBytes(encoding, int64(start)):tensor.BlockBytes(encoding, int64(end))]
		kernel.Quantize(blocks, wanted, bits)
		kernel.Dequantize(sent, blocks, bits)
		for i, value := range sent {
			wanted[i] -= value
		}
		if squares != nil {
			kernel.AddSquares(squares, sent)
		}
	}
	run.DType, run.Data = encoding, q.blocks
}

func (q *quantized) keepResidual() { q.residual, q.nextResidual = q.nextResidual, q.residual }

// addDifference decodes the next chunk of an answer's blocks into the tensor's spare parameters.
func (e *entry) addDifference(chunk *pb.Chunk) error {
	b, encoding, size := e.spare(parametersSlot), chunk.GetEncoding(), int64(len(chunk.GetData()))
	parameters := tensor.View[float32](b.spare)
	start := int64(b.filled / 4)
	count := min(size/tensor.BlockBytes(encoding, 1)*tensor.BlockElements, int64(len(parameters))-start)
	if e.quantized == nil || chunk.GetOffset() != uint64(start) || size != tensor.BlockBytes(encoding, count) {
		return badReply("a quantized chunk of tensor %q is out of place", e.name)
	}
	held := e.quantized.held[start:][:count]
	kernel.AddDequantized(parameters[start:][:count], held, chunk.GetData(), tensor.BlockBits(encoding))
	b.filled += 4 * int(count)
	return nil
}
