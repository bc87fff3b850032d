package committer

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store/local"
)

var keepIn = flag.String("keep", "", "a data directory in which to leave the run of a million steps")

// newCounter creates a session of one number, to which each step of count adds one.
func newCounter(t testing.TB, data string, settings *pb.Settings) *Session {
	files, err := local.Open(data)
	require.NoError(t, err)
	pool := &state.Pool{Admit: func(int64) error { return nil }}
	attempt, err := pool.Load(&pb.State{
		Rule: "sgd", Groups: []*pb.Hyperparameters{{Lr: new(1.0)}}, Tensors: []*pb.Tensor{{Name: "w"}},
	}, false)
	require.NoError(t, err)
	require.NoError(t, attempt.Apply(state.Piece{Slot: state.Parameters, Data: make([]byte, 8)}))
	_, err = attempt.Finish()
	require.NoError(t, err)
	seed := Seed{State: attempt.Commit(), Request: &ledger.Request{}, Settings: settings, Cause: "creation"}
	defer seed.State.Release()
	s, err := Create("run", seed, pool, Options{Store: files, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(s.Close(errors.New("closed")), files.Close())) })
	return s
}

var minusOne = tensor.Bytes([]float64{-1})

func count(t testing.TB, s *Session, from uint64, writer string, metrics map[string]float64) {
	id := &pb.RequestId{Writer: writer, Number: from + 1}
	step, err := s.Begin(t.Context(), Claim{ID: id, From: &pb.Position{Step: from}, Edit: &state.Edit{}})
	if err == nil {
		err = step.Apply(state.Piece{Slot: state.Gradient, Data: minusOne})
	}
	if err != nil {
		t.Fatal(err)
	}
	result, err := step.Commit(&ledger.Note{
		Requests: []*ledger.Request{{Id: id}}, Summary: &pb.StepSummary{Metrics: metrics},
	})
	if err != nil {
		t.Fatal(err)
	}
	result.State.Release()
}

func valueAt(t testing.TB, s *Session, point *pb.Point) float64 {
	kept, err := s.Read(t.Context(), point)
	require.NoError(t, err)
	defer kept.State.Release()
	value := make([]float64, 1)
	require.NoError(t, kept.State.Tensors[0].Read(state.Parameters, tensor.Bytes(value), 0))
	return value[0]
}

func TestAMillionStepsUnderASmallBudget(t *testing.T) {
	if os.Getenv("OPTSTATE_LONG") == "" {
		t.Skip("it syncs a million times; set OPTSTATE_LONG, and TMPDIR=/dev/shm to be quick")
	}
	const steps, bestAt, divergesAt, budget = 1_000_000, 613_000, 900_001, 8 << 20
	retention := &pb.Retention{Bytes: new(uint64(budget)), KeepBest: map[string]string{"val_loss": "min"}}
	s := newCounter(t, cmp.Or(*keepIn, t.TempDir()), &pb.Settings{Retention: retention})
	for step := uint64(1); step <= steps; step++ {
		metrics := map[string]float64{"loss": float64(float32(1 / math.Sqrt(float64(step))))}
		if step >= divergesAt {
			metrics["loss"] = math.NaN()
		} else if step%1000 == 0 {
			metrics["val_loss"] = math.Abs(float64(step) - bestAt)
		}
		count(t, s, step-1, "writer", metrics)
	}
	s.Wait()

	chart, err := s.Curves(t.Context(), &pb.GetCurveRequest{})
	require.NoError(t, err)
	loss := chart.GetCurves()[4]
	require.Less(t, proto.Size(chart), 1_000_000)
	require.Equal(t, 1.0, loss.GetMax()[0])
	require.EqualValues(t, steps, loss.GetLastSteps()[len(loss.GetLastSteps())-1])
	require.EqualValues(t, divergesAt, loss.GetNotFinite()[0].GetFirstStep())
	require.EqualValues(t, bestAt, valueAt(t, s, &pb.Point{Point: &pb.Point_Checkpoint{Checkpoint: "best.val_loss"}}))

	described, err := s.Describe(t.Context())
	require.NoError(t, err)
	early := described.GetKept()[1].GetFirst()
	require.Less(t, early, uint64(steps/4))
	require.EqualValues(t, early, valueAt(t, s, &pb.Point{Point: &pb.Point_Step{Step: early}}))
	require.Less(t, described.GetStoredBytes(), uint64(2*budget+40*steps))
}

// BenchmarkCommit is what a step costs beside its arithmetic and its transport.
func BenchmarkCommit(b *testing.B) {
	for _, durability := range []pb.Durability{pb.Durability_DURABILITY_STEP, pb.Durability_DURABILITY_CHECKPOINT} {
		for _, writers := range []uint64{1, 10_000} {
			b.Run(fmt.Sprint(durability, "/", writers), func(b *testing.B) {
				s := newCounter(b, b.TempDir(), &pb.Settings{Durability: durability})
				step := uint64(0)
				for ; step < writers; step++ {
					count(b, s, step, strconv.FormatUint(step, 10), nil)
				}
				for ; b.Loop(); step++ {
					count(b, s, step, "0", map[string]float64{"loss": 1})
				}
			})
		}
	}
}
