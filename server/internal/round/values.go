package round

import (
	"math"
	"sync"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
)

// values are a contribution's tensors. One goroutine adds to them while others read what has arrived.
type values struct {
	*layout
	intake *state.Intake
	// buffer is nil if the values are not kept.
	buffer *scratch.Buffer
	// lanes holds the sums of squares of the gradients that are under way, and squares those of the finished ones.
	lanes   map[int]*[kernel.SquareLanes]float64
	squares []float64

	mu sync.Mutex
	// arrived is the number of elements by tensor. order lists the tensors with elements as they began.
	arrived []int64
	order   []int
	// grown gets a token whenever those have changed.
	grown chan struct{}
}

func newValues(current *state.State, l *layout) *values {
	return &values{
		layout: l, intake: state.NewIntake(current), lanes: map[int]*[kernel.SquareLanes]float64{},
		squares: make([]float64, len(l.tensors)), arrived: make([]int64, len(l.tensors)), grown: make(chan struct{}, 1),
	}
}

func (v *values) add(chunk *pb.Chunk) error {
	return v.intake.Decode(chunk, func(p state.Piece) error {
		t := v.tensors[p.Tensor].Spec
		if _, err := v.intake.Accept(p); err != nil {
			return err
		}
		switch {
		case p.Slot != slotOf(t):
			return fault.Invalid("tensor %q: a contribution holds only its gradient", t.Name)
		case !v.takes(p.Tensor):
			return fault.Invalid("tensor %q is not in fragment %d; send only the tensors%s",
				t.Name, v.fragment, v.scope())
		case len(p.Data) == 0:
			return nil
		}
		if t.Buffer || !v.measure(t, p) {
			if err := t.CheckValues(p); err != nil {
				return err
			}
		}
		return v.keep(t, p)
	})
}

// measure adds a piece to its tensor's sum of squares. It reports whether that is still finite, and so every element.
func (v *values) measure(t *state.Spec, p state.Piece) bool {
	lanes := v.lanes[p.Tensor]
	if lanes == nil {
		lanes = new([kernel.SquareLanes]float64)
		v.lanes[p.Tensor] = lanes
	}
	if t.DType == tensor.Float32 {
		addSquares(lanes, tensor.View[float32](p.Data), p.Offset)
	} else {
		addSquares(lanes, tensor.View[float64](p.Data), p.Offset)
	}
	sum := 0.0
	for _, lane := range lanes {
		sum += lane
	}
	v.squares[p.Tensor] = sum
	if p.Offset*t.ElementSize()+int64(len(p.Data)) == t.Bytes() {
		delete(v.lanes, p.Tensor)
	}
	return !math.IsNaN(sum) && !math.IsInf(sum, 0)
}

// addSquares keeps each element to the lane of its index, so that the norm does not depend on the size of chunks.
func addSquares[T kernel.Float](lanes *[kernel.SquareLanes]float64, elements []T, offset int64) {
	for ; offset%kernel.SquareLanes != 0 && len(elements) > 0; offset++ {
		element := float64(elements[0])
		lanes[offset%kernel.SquareLanes] += float64(element * element)
		elements = elements[1:]
	}
	kernel.AddSquares(lanes, elements)
}

func (v *values) norm() float64 {
	sum := 0.0
	for _, squares := range v.squares {
		sum += squares
	}
	return math.Sqrt(sum)
}

func (v *values) keep(t *state.Spec, p state.Piece) error {
	if v.buffer == nil {
		return nil
	}
	if _, err := v.buffer.WriteAt(p.Data, v.starts[p.Tensor]+p.Offset*t.ElementSize()); err != nil {
		return err
	}
	v.mu.Lock()
	if p.Offset == 0 {
		v.order = append(v.order, p.Tensor)
	}
	v.arrived[p.Tensor] = p.Offset + int64(len(p.Data))/t.ElementSize()
	v.mu.Unlock()
	select {
	case v.grown <- struct{}{}:
	default:
	}
	return nil
}

func (v *values) checkComplete() error {
	if err := v.intake.Complete(); err != nil {
		return err
	}
	for i, t := range v.tensors {
		if v.takes(i) && t.Count > 0 && !v.intake.Begun(i, slotOf(t.Spec)) {
			return fault.Invalid("the contribution lacks tensor %q; send every gradient and every buffer%s",
				t.Name, v.scope())
		}
	}
	return nil
}

// has reports whether the first elements of a tensor have arrived.
func (v *values) has(index int, elements int64) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.arrived[index] >= elements
}

// begun returns the tensor that began to arrive after n others, if there is one yet.
func (v *values) begun(n int) (index int, ok bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if n >= len(v.order) {
		return 0, false
	}
	return v.order[n], true
}
