// Package aggregate combines the values of a round's contributions, element by element. It works in float64 and in
// the order in which the contributions are given, and its memory does not grow with their size or number.
package aggregate

import (
	"math"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// MaxElements is the most that Combine takes at a time, so that its sums stay in the cache.
const MaxElements = 32 << 10

// Method is one round's way to combine. It is safe for concurrent use.
type Method struct {
	// weights are for buffers. gradientWeights have the scales in them.
	weights, gradientWeights, scales []float64
	total                            float64
	// ranked says that the values are sorted, and that cut of them are dropped at each end.
	ranked bool
	cut    int
}

// Source returns as many bytes of contribution i as spare has, from an offset into the range that is being combined.
// It may return them in spare.
type Source func(i int, spare []byte, offset int) ([]byte, error)

// New returns the method for at least one contribution. Each has a weight, and a scale for its gradients.
func New(rounds *pb.Rounds, weights, scales []float64) *Method {
	m := &Method{weights: Normalize(weights), scales: scales}
	for i, weight := range m.weights {
		m.total += weight
		m.gradientWeights = append(m.gradientWeights, weight*scales[i])
	}
	switch rounds.GetAggregate() {
	case pb.Aggregate_AGGREGATE_MEDIAN:
		m.ranked, m.cut = true, (len(weights)-1)/2
	case pb.Aggregate_AGGREGATE_TRIMMED:
		m.ranked, m.cut = true, int(settings.Trim(rounds)*float64(len(weights)))
	default:
	}
	return m
}

// Normalize divides weights by a power of two. That changes no bit of a mean, but keeps huge and tiny weights from
// overflowing or vanishing.
func Normalize(weights []float64) []float64 {
	_, exponent := math.Frexp(slices.Max(weights))
	normal := make([]float64, len(weights))
	for i, weight := range weights {
		normal[i] = math.Ldexp(weight, -exponent)
	}
	return normal
}

// Combine fills dst with the result for a range of a tensor.
func (m *Method) Combine(t *state.Spec, dst []byte, read Source) error {
	switch {
	case len(dst) == 0:
		return nil
	case tensor.IsOpaque(t.DType):
		first, err := read(0, dst, 0)
		copy(dst, first)
		return err
	case !tensor.IsFloat(t.DType):
		return integers[t.DType](m, dst, read)
	case m.ranked:
		return m.meanOfMiddle(t, dst, read)
	case t.Buffer:
		return m.meanOfBuffer(t.DType, dst, read)
	case t.DType == tensor.Float32:
		return meanOfGradient[float32](m, dst, read)
	default:
		return meanOfGradient[float64](m, dst, read)
	}
}
