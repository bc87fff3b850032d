package journal

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
)

// Blocks that were never stored are read from memory, so these tests need no store.

func stepNote(step uint64, metrics map[string]float64) *storagev1.Note {
	return &storagev1.Note{Stepped: true, Summary: &pb.StepSummary{
		Position: &pb.Position{Step: step, Timeline: "first"}, Metrics: metrics,
		Time: timestamppb.New(time.Unix(1e9, 0).Add(time.Duration(step) * 73 * time.Millisecond)),
		Lr:   0.1, GradientNorm: math.Sqrt(float64(step)), VelocityNorm: 1. / 3, DisplacementNorm: 1e-300,
	}}
}

func TestAStepWithALossTakesThreeDozenBytes(t *testing.T) {
	var j Journal
	for step := range uint64(10_000) {
		j = j.After(stepNote(step+1, map[string]float64{"loss": float64(float32(1 / float64(step+3)))}))
	}
	require.InDelta(t, 36, float64(j.Bytes()+int64(len(j.tail.rows)))/10_000, 0.1)
}

func TestJournalsThatShareAPastDoNotDisturbEachOther(t *testing.T) {
	var past Journal
	for step := range uint64(5) {
		past = past.After(stepNote(step+1, nil))
	}
	one, other := stepNote(6, map[string]float64{"one": 1}), stepNote(6, map[string]float64{"other": 2})
	journals := []Journal{past.After(one), past.After(other)}
	for i, note := range []*storagev1.Note{one, other} {
		listed, err := journals[i].List(t.Context(), nil, &pb.ListStepsRequest{Limit: 1})
		require.NoError(t, err)
		require.True(t, proto.Equal(note.GetSummary(), listed[0]))
	}
}

func TestCurvesAgreeWithAPlainCount(t *testing.T) {
	const steps = 9000
	random := rand.New(rand.NewPCG(1, 2))
	var j Journal
	losses := map[uint64]float64{}
	for step := uint64(1); step <= steps; step++ {
		j = j.After(stepNote(step, map[string]float64{"loss": 1e9}))
		// An amendment has the last word.
		losses[step] = []float64{random.NormFloat64(), math.NaN(), math.Inf(1)}[max(0, random.IntN(300)-297)]
		amendment := stepNote(step, map[string]float64{"loss": losses[step]})
		amendment.Stepped = false
		j = j.After(amendment)
	}
	for range 30 {
		first := 1 + random.Uint64N(steps)
		last, buckets := first+random.Uint64N(steps+1-first), 1+random.Uint32N(500)
		got, err := j.Curves(t.Context(), nil, &pb.GetCurveRequest{First: &first, Last: &last, Buckets: buckets})
		require.NoError(t, err)
		curve, width := got.GetCurves()[4], got.GetBucketSteps()
		require.LessOrEqual(t, len(curve.GetMin()), int(buckets))
		require.Len(t, curve.GetMin(), int(last/width-first/width+1))
		notFinite := curve.GetNotFinite()
		for i := range curve.GetMin() {
			start := (first/width + uint64(i)) * width
			from, to := max(first, start), min(last, start+width-1)
			require.Equal(t, [2]uint64{from, to}, [2]uint64{curve.GetFirstSteps()[i], curve.GetLastSteps()[i]})
			var finite []float64
			var others []uint64
			sum := 0.0
			for step := from; step <= to; step++ {
				if loss := losses[step]; math.IsNaN(loss) || math.IsInf(loss, 0) {
					others = append(others, step)
				} else {
					finite, sum = append(finite, loss), sum+loss
				}
			}
			if len(others) > 0 {
				require.True(t, proto.Equal(&pb.NotFinite{FirstStep: others[0], Count: uint64(len(others))}, notFinite[0]))
				notFinite = notFinite[1:]
			}
			if len(finite) == 0 {
				require.True(t, math.IsNaN(curve.GetMean()[i]))
				continue
			}
			require.Equal(t, [2]float64{slices.Min(finite), slices.Max(finite)}, [2]float64{curve.GetMin()[i], curve.GetMax()[i]})
			require.InDelta(t, sum/float64(len(finite)), curve.GetMean()[i], 1e-12)
		}
		require.Empty(t, notFinite)
	}
}

func TestCurvesOfManyMetricsStayUnderAMegabyte(t *testing.T) {
	var j Journal
	for step := range uint64(2000) {
		metrics := map[string]float64{}
		for i := range uint64(40) {
			metrics[strconv.FormatUint((40*step+i)%300, 10)] = math.MaxFloat64
		}
		j = j.After(stepNote(1<<52+step, metrics))
	}
	got, err := j.Curves(t.Context(), nil, &pb.GetCurveRequest{Buckets: maxBuckets})
	require.NoError(t, err)
	require.True(t, got.GetMoreMetrics())
	require.Less(t, proto.Size(got), 1_000_000)
	require.Equal(t, math.MaxFloat64, got.GetCurves()[4].GetMean()[0], "huge values do not overflow")
}

func FuzzRowsAreReadOrRefused(f *testing.F) {
	f.Add(Journal{}.After(stepNote(1, map[string]float64{"a": 1, "b": 0.1})).tail.rows)
	f.Fuzz(func(t *testing.T, rows []byte) {
		j, err := FromStored(&storagev1.Journal{Tail: rows})
		if err == nil {
			require.NoError(t, decode(j.tail.rows, func(*Row) bool { return true }))
		}
	})
}
