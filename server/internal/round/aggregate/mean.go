package aggregate

import (
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/internal/kernel"
	"github.com/optstate/optstate/internal/tensor"
)

// together is how many contributions are read side by side.
const together = 4

func meanOfGradient[T float32 | float64](m *Method, dst []byte, read Source) error {
	result := tensor.View[T](dst)
	memory, spare := bufpool.Get(8*len(result)), bufpool.Get(together*len(dst))
	defer bufpool.Put(memory)
	defer bufpool.Put(spare)
	sums, weights := tensor.View[float64](*memory), m.gradientWeights
	clear(sums)
	var group [together][]T
	grouped := len(weights) - len(weights)%together
	for i := range weights {
		place := i % together
		data, err := read(i, (*spare)[place*len(dst):][:len(dst)], 0)
		if err != nil {
			return err
		}
		group[place] = tensor.View[T](data)
		if i >= grouped {
			kernel.AddWeighted(sums, group[place], weights[i])
		} else if place == together-1 {
			kernel.AddFourWeighted(sums, &group, (*[together]float64)(weights[i-place:]))
		}
	}
	kernel.Divide(result, sums, m.total)
	return nil
}

// meanOfBuffer lets an element on which all agree pass unchanged, infinities included.
func (m *Method) meanOfBuffer(dtype pb.DType, dst []byte, read Source) error {
	count := len(dst) / tensor.Size(dtype)
	var first []float64
	sums, disputed := make([]float64, count), make([]bool, count)
	for i, weight := range m.weights {
		data, err := read(i, dst, 0)
		if err != nil {
			return err
		}
		values := tensor.Values(data, dtype)
		if i == 0 {
			first = values
		}
		kernel.AddWeighted(sums, values, weight)
		for j, value := range values {
			disputed[j] = disputed[j] || value != first[j]
		}
	}
	for j, sum := range sums {
		if disputed[j] {
			first[j] = sum / m.total
		}
	}
	return tensor.FromValues(dst, dtype, first)
}
