package round

import (
	"sync"
	"sync/atomic"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/scratch"
	"github.com/optstate/optstate/server/internal/state"
)

// Result is the state that an attempt is making, and how much of it is final. All of a round's workers share it.
type Result struct {
	state *state.State
	// from is the step that the attempt began at. sealed is the attempt's.
	from   uint64
	sealed <-chan struct{}
	// codes holds the differences to the weights that workers held, one after another, if the wire is quantized.
	wire      pb.DType
	codes     *scratch.Buffer
	codeBytes int64
	holders   atomic.Int32

	mu    sync.Mutex
	ready []stretch
}

// stretch is a range of a tensor that is final.
type stretch struct {
	tensor        int
	offset, count int64
	// codesAt is where its difference lies in the codes, or negative if it has none.
	codesAt int64
}

func (a *attempt) newResult(next *state.State) (*Result, error) {
	r := &Result{from: a.plan.From.GetStep(), sealed: a.sealed, wire: a.plan.Rounds.GetWire()}
	l := a.all[0].values.layout
	var size int64
	for i, t := range l.tensors {
		if l.takes(i) && r.quantizes(t.Spec) {
			size += tensor.BlockBytes(r.wire, t.Count)
		}
	}
	if size > 0 {
		codes, err := a.table.scratch.Reserve(size)
		if err != nil {
			return nil, err
		}
		r.codes = codes
	}
	r.state = next.Retain()
	return r.retain(), nil
}

func (r *Result) quantizes(t *state.Spec) bool {
	return tensor.BlockBits(r.wire) > 0 && !t.Buffer && t.DType == tensor.Float32 && t.Count > 0
}

// retain and release may be called on nil.
func (r *Result) retain() *Result {
	if r != nil {
		r.holders.Add(1)
	}
	return r
}

func (r *Result) release() {
	if r == nil || r.holders.Add(-1) > 0 {
		return
	}
	r.state.Release()
	if r.codes != nil {
		_ = r.codes.Close() // Nobody will read it again.
	}
}

// apply has a piece of the aggregate applied, and keeps its quantized difference.
func (r *Result) apply(p state.Piece, apply func(state.Piece) error) error {
	t := r.state.Tensors[p.Tensor].Spec
	s := stretch{tensor: p.Tensor, offset: p.Offset, count: int64(len(p.Data)) / t.ElementSize(), codesAt: -1}
	if r.quantizes(t) {
		codes := bufpool.Get(int(tensor.BlockBytes(r.wire, s.count)))
		defer bufpool.Put(codes)
		p.Codes, s.codesAt = *codes, r.codeBytes
	}
	if err := apply(p); err != nil {
		return err
	}
	if p.Codes != nil {
		if _, err := r.codes.WriteAt(p.Codes, s.codesAt); err != nil {
			return err
		}
		r.codeBytes += int64(len(p.Codes))
	}
	r.add(s)
	return nil
}

func (r *Result) add(s stretch) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ready = append(r.ready, s)
}

// addUnchanged is for a round in which nothing counted. Its workers still need the weights to go back to.
func (r *Result) addUnchanged(l *layout) {
	for i, t := range l.tensors {
		if l.takes(i) {
			r.add(stretch{tensor: i, count: t.Count, codesAt: -1})
		}
	}
}

// after returns the stretches that follow the first n. Consecutive ones are merged.
func (r *Result) after(n int) (merged []stretch, taken int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.ready[n:] {
		if last := len(merged) - 1; last >= 0 && merged[last].tensor == s.tensor {
			merged[last].count += s.count
		} else {
			merged = append(merged, s)
		}
	}
	return merged, len(r.ready) - n
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
