package aggregate_test

import (
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/round/aggregate"
	"github.com/optstate/optstate/server/internal/state"
)

var methods = map[string]*pb.Rounds{
	"mean":        {},
	"median":      {Aggregate: pb.Aggregate_AGGREGATE_MEDIAN},
	"trimmed":     {Aggregate: pb.Aggregate_AGGREGATE_TRIMMED},
	"trimmed 0.4": {Aggregate: pb.Aggregate_AGGREGATE_TRIMMED, Trim: new(0.4)},
}

func ones(n int) []float64 { return slices.Repeat([]float64{1}, n) }

// combine reads through the spare memory, as it would from contributions that wait on disk.
func combine[T tensor.Element](t testing.TB, m *aggregate.Method, spec state.Spec, rows ...[]T) []T {
	result := make([]T, len(rows[0]))
	require.NoError(t, m.Combine(&spec, tensor.Bytes(result), func(i int, spare []byte, offset int) ([]byte, error) {
		copy(spare, tensor.Bytes(rows[i])[offset:])
		return spare, nil
	}))
	return result
}

func TestTheResultsAreFlowers(t *testing.T) {
	var cases []struct {
		Values  [][]float64
		Weights []float64
		Clip    float64
		Results map[string][]float64
	}
	data, err := os.ReadFile("testdata/values.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &cases))
	require.NotEmpty(t, cases)
	for _, c := range cases {
		scales := ones(len(c.Values))
		for i, row := range c.Values {
			norm := 0.0
			for _, value := range row {
				norm = math.Hypot(norm, value)
			}
			if c.Clip > 0 {
				scales[i] = min(1, c.Clip/norm)
			}
		}
		for name, want := range c.Results {
			got := combine(t, aggregate.New(methods[name], c.Weights, scales), state.Spec{DType: tensor.Float64}, c.Values...)
			require.InDeltaSlice(t, want, got, 1e-12, "%s of %d with clip %v", name, len(c.Values), c.Clip)
		}
	}
}

func TestTheMedianOfAnyNumberOfWorkersIsThatOfASort(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, workers := range []int{1, 2, 3, 6, 8, 9, 17, 31, 100, 601} {
		const count = 1100 // More than is sorted at a time.
		rows := make([][]float32, workers)
		for i := range rows {
			for range count {
				rows[i] = append(rows[i], float32(random.IntN(2001)-1000)/4)
			}
		}
		m := aggregate.New(methods["median"], ones(workers), ones(workers))
		for j, got := range combine(t, m, state.Spec{DType: tensor.Float32}, rows...) {
			var column []float32
			for _, row := range rows {
				column = append(column, row[j])
			}
			slices.Sort(column)
			require.Equal(t, (column[(workers-1)/2]+column[workers/2])/2, got, "%d workers, element %d", workers, j)
		}
	}
}

func TestOneLiarCannotSetABufferUnderTheMedian(t *testing.T) {
	median := aggregate.New(methods["median"], ones(3), []float64{0.5, 0.5, 0.5})
	inf := float32(math.Inf(1))
	require.Equal(t, []float32{2, inf}, combine(t, median, state.Spec{DType: tensor.Float32, Buffer: true},
		[]float32{1, inf}, []float32{1e30, 0}, []float32{2, inf}), "a buffer is not clipped")
	require.Equal(t, []int64{-3, 1<<60 + 1}, combine(t, median, state.Spec{DType: tensor.Int64, Buffer: true},
		[]int64{-3, 1 << 60}, []int64{math.MaxInt64, 1<<60 + 1}, []int64{-4, 1<<60 + 2}))
	counters := [][]uint64{{7}, {math.MaxUint64}, {8}}
	spec := state.Spec{DType: tensor.Uint64, Buffer: true}
	require.Equal(t, []uint64{8}, combine(t, median, spec, counters...))
	require.Equal(t, []uint64{math.MaxUint64}, combine(t, aggregate.New(methods["mean"], ones(3), ones(3)), spec, counters...))
}

func BenchmarkEightWorkers(b *testing.B) {
	rows := make([][]float32, 8)
	for i := range rows {
		for range aggregate.MaxElements {
			rows[i] = append(rows[i], rand.Float32())
		}
	}
	for _, name := range []string{"mean", "median", "trimmed"} {
		b.Run(name, func(b *testing.B) {
			m := aggregate.New(methods[name], ones(len(rows)), ones(len(rows)))
			b.SetBytes(int64(4 * len(rows) * aggregate.MaxElements))
			for b.Loop() {
				combine(b, m, state.Spec{DType: tensor.Float32}, rows...)
			}
		})
	}
}
