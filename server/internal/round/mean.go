package round

import (
	"cmp"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/state"
)

const (
	// meanElements is how many elements are combined at a time, so that the sums stay in the cache.
	meanElements = 32 << 10
	// together is how many contributions are read side by side.
	together = 4
)

// mean combines a range of one tensor across the contributions, in their order.
type mean struct {
	weights []float64
	total   float64
	sums    []float64
}

// source returns one contribution's range, valid until it is called for number i + together.
type source func(i int) ([]byte, error)

// newMean keeps its sums in memory, which must have room for meanElements.
func newMean(weights []float64, memory []byte) *mean {
	m := &mean{weights: weights, sums: tensor.View[float64](memory)}
	for _, weight := range weights {
		m.total += weight
	}
	return m
}

func (m *mean) of(t *state.Spec, dst []byte, read source) error {
	count := len(dst) / int(t.ElementSize())
	m.sums = m.sums[:count]
	clear(m.sums)
	switch {
	case !t.Buffer && t.DType == tensor.Float32:
		return meanGradient(m, tensor.View[float32](dst), read)
	case !t.Buffer:
		return meanGradient(m, tensor.View[float64](dst), read)
	case tensor.IsFloat(t.DType):
		return m.ofFloatBuffer(t, dst, read)
	}
	for i := range m.weights {
		data, err := read(i)
		if err != nil {
			return err
		}
		if i == 0 {
			copy(dst, data)
		} else if !tensor.IsOpaque(t.DType) {
			integerMaxima[t.DType](dst, data)
		}
	}
	return nil
}

func meanGradient[T float32 | float64](m *mean, dst []T, read source) error {
	var group [together][]T
	grouped := len(m.weights) - len(m.weights)%together
	for i := range m.weights {
		data, err := read(i)
		if err != nil {
			return err
		}
		place := i % together
		if group[place] = tensor.View[T](data); i >= grouped {
			kernel.AddWeighted(m.sums, group[place], m.weights[i])
		} else if place == together-1 {
			kernel.AddFourWeighted(m.sums, &group, (*[together]float64)(m.weights[i-place:]))
		}
	}
	kernel.Divide(dst, m.sums, m.total)
	return nil
}

// ofFloatBuffer lets an element on which all agree pass unchanged, infinities included.
func (m *mean) ofFloatBuffer(t *state.Spec, dst []byte, read source) error {
	var first []float64
	disputed := make([]bool, len(m.sums))
	for i, weight := range m.weights {
		data, err := read(i)
		if err != nil {
			return err
		}
		values := tensor.Values(data, t.DType)
		if kernel.AddWeighted(m.sums, values, weight); i == 0 {
			first = values
		}
		for j, value := range values {
			disputed[j] = disputed[j] || value != first[j]
		}
	}
	for j, sum := range m.sums {
		if disputed[j] {
			first[j] = sum / m.total
		}
	}
	return tensor.FromValues(dst, t.DType, first)
}

var integerMaxima = map[pb.DType]func(dst, src []byte){
	tensor.Int8: raise[int8], tensor.Int16: raise[int16], tensor.Int32: raise[int32], tensor.Int64: raise[int64],
	tensor.Uint8: raise[uint8], tensor.Uint16: raise[uint16], tensor.Uint32: raise[uint32], tensor.Uint64: raise[uint64],
	tensor.Bool: raise[uint8],
}

func raise[T interface {
	tensor.Element
	cmp.Ordered
}](dst, src []byte) {
	maxima := tensor.View[T](dst)
	for i, value := range tensor.View[T](src) {
		maxima[i] = max(maxima[i], value)
	}
}
