package server_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/internal/offheap"
)

// Every gradient is 1 and so is the rate, so whatever was done to a session, w[i] is i - step. The buffer "mark"
// is always set to one value throughout. Both are large enough to lie off the heap.
const stressElements = 5000

var (
	// The steady sessions have one writer each and are never set back, so every step of theirs can be counted.
	steadySessions = []string{"steady-logged", "steady-unlogged"}
	roughSessions  = []string{"logged", "unlogged", "rounds-logged", "rounds-unlogged", "copy"}
	stressSessions = slices.Concat(steadySessions, roughSessions)
	// lostRaces are the refusals that a correct request may get because others came between.
	lostRaces = []string{
		"SESSION_NOT_FOUND", "SESSION_EXISTS", "STALE_STEP", "TIMELINE_CHANGED", "DISPLACED", "CHECKPOINT_NOT_FOUND",
		"STEP_NOT_KEPT", "BUSY", "INTERRUPTED", "LIMIT",
	}
)

func filled(name string, value func(i int) float64) *pb.Chunk {
	all := make([]float64, stressElements)
	for i := range all {
		all[i] = value(i)
	}
	return &pb.Chunk{Tensor: name, Data: tensor.Bytes(all)}
}

func uniform(name string, value float64) *pb.Chunk {
	return filled(name, func(int) float64 { return value })
}

func stressState(step uint64) *pb.State {
	shape := []uint64{stressElements}
	return &pb.State{
		Rule: "momentum", Step: step, Groups: []*pb.Hyperparameters{{Lr: new(1.0), Momentum: new(0.0)}},
		Tensors: []*pb.Tensor{{Name: "w", Shape: shape}, {Name: "mark", Shape: shape, Buffer: true}},
		Chunks:  []*pb.Chunk{filled("w", func(i int) float64 { return float64(i) - float64(step) }), uniform("mark", 0)},
	}
}

func hasRounds(name string) bool { return name == "rounds-logged" || name == "rounds-unlogged" }

func stressSettings(name string) *pb.Settings {
	settings := &pb.Settings{Retention: &pb.Retention{Bytes: new(uint64(600 << 10)), Snapshots: new(uint32(1))}}
	if name == "unlogged" || name == "steady-unlogged" || name == "rounds-unlogged" {
		settings.Durability = pb.Durability_DURABILITY_CHECKPOINT
	}
	if hasRounds(name) {
		settings.Rounds = &pb.Rounds{Workers: 2, Quorum: new(uint32(1)), Deadline: durationpb.New(5 * time.Millisecond), MaxStaleness: 1}
	}
	return settings
}

// actor is one client with its own stream of random choices.
type actor struct {
	*harness
	*rand.Rand
}

func pick[T any](a actor, among ...T) T { return among[a.IntN(len(among))] }

func (a actor) check(step uint64, chunks []*pb.Chunk) {
	w, mark := gather(chunks, "w", pb.Slot_SLOT_PARAMETERS), gather(chunks, "mark", pb.Slot_SLOT_PARAMETERS)
	assert.Len(a.t, w, stressElements)
	for i, value := range w {
		if value != float64(i)-float64(step) {
			assert.Failf(a.t, "a wrong parameter", "w[%d] is %v at step %d", i, value, step)
			break
		}
	}
	assert.LessOrEqual(a.t, len(slices.Compact(mark)), 1, "the buffer is part old and part new")
}

func (a actor) point(at *pb.Position) *pb.Point {
	return pick(a, nil, atStep(at.GetStep()-min(at.GetStep(), a.Uint64N(5))), atCheckpoint(pick(a, "a", "b")))
}

func (a actor) stepRequests(header *pb.StepHeader) []*pb.StepRequest {
	header.ReplyFormat = &pb.Format{Values: true, ChunkBytes: 16 << 10}
	return []*pb.StepRequest{
		{Header: header, Chunks: []*pb.Chunk{uniform("w", 1)}, More: true}, {Chunks: []*pb.Chunk{uniform("mark", float64(header.GetStep()))}},
	}
}

// abandon begins a step, and leaves a moment later with no answer read.
func (a actor) abandon(requests []*pb.StepRequest) {
	ctx, cancel := context.WithCancel(a.ctx)
	defer cancel()
	a.open(ctx, requests[:1+a.IntN(len(requests))]...)
	time.Sleep(time.Duration(a.IntN(3000)) * time.Microsecond)
}

func (a actor) takeStep(name string, at *pb.Position) error {
	header := &pb.StepHeader{Session: name, Step: at.GetStep(), Timeline: at.GetTimeline(), Restart: a.IntN(4) == 0}
	if hasRounds(name) {
		header.Worker, header.Restart, header.Extra = pick(a, "a", "b", "c"), false, make([]byte, a.IntN(2000))
	}
	if a.IntN(5) == 0 {
		a.abandon(a.stepRequests(header))
		return nil
	}
	reply, err := a.exchange(a.stepRequests(header)...)
	if err == nil {
		a.check(reply.GetPosition().GetStep(), reply.chunks)
	}
	return err
}

func (a actor) amend(name string, at *pb.Position) error {
	header := &pb.StepHeader{Session: name, Step: at.GetStep(), Timeline: at.GetTimeline(), Amend: true, Extra: make([]byte, a.IntN(2000))}
	parameters := stressState(at.GetStep()).GetChunks()[0]
	parameters.Slot = pb.Slot_SLOT_PARAMETERS
	return second(a.tryStep(header, pick(a, uniform("mark", a.Float64()), parameters)))
}

func (a actor) download(name string, at *pb.Position) error {
	point := a.point(at)
	if a.IntN(3) == 0 {
		ctx, cancel := context.WithCancel(a.ctx)
		defer cancel()
		_, err := a.DownloadState(ctx, &pb.DownloadStateRequest{Session: name, At: point, Format: &pb.Format{ChunkBytes: 1 << 10}})
		time.Sleep(time.Duration(a.IntN(20)) * time.Millisecond)
		return err
	}
	state, err := a.tryState(name, point)
	if err == nil {
		a.check(state.GetStep(), state.GetChunks())
		if step, ok := point.GetPoint().(*pb.Point_Step); ok {
			assert.Equal(a.t, step.Step, state.GetStep())
		}
	}
	return err
}

func (a actor) copyByFile(name string, at *pb.Position) error {
	var requests []*pb.ImportRequest
	exported, err := a.Export(a.ctx, &pb.ExportRequest{Session: name, At: a.point(at)})
	for err == nil {
		var response *pb.ExportResponse
		response, err = exported.Recv()
		requests = append(requests, &pb.ImportRequest{Data: response.GetData()})
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if hasRounds(name) { // The file carries its workers, and "copy" is stepped by one writer.
		return nil
	}
	requests[0].Session, requests[0].Settings = "copy", stressSettings("copy")
	stream, err := a.Import(a.ctx)
	return second(sendAll(stream, err, requests...))
}

// observe makes one of the calls that leave a session's state as it is.
func (a actor) observe(name string, at *pb.Position) error {
	switch a.IntN(13) {
	case 0, 1:
		return second(a.CreateCheckpoint(a.ctx, &pb.CreateCheckpointRequest{Session: name, Name: pick(a, "a", "b"), Replace: true}))
	case 2:
		return second(a.DeleteCheckpoint(a.ctx, &pb.DeleteCheckpointRequest{Session: name, Name: pick(a, "a", "b")}))
	case 3:
		report, err := a.VerifySession(a.ctx, &pb.VerifySessionRequest{Session: name})
		assert.Empty(a.t, report.GetProblems(), name)
		return err
	case 4:
		return second(a.Fork(a.ctx, &pb.ForkRequest{Session: name, At: a.point(at), NewSession: "copy", Settings: stressSettings("copy")}))
	case 5:
		return a.copyByFile(name, at)
	case 6:
		return second(a.ListSteps(a.ctx, &pb.ListStepsRequest{Session: name}))
	case 7:
		shown, err := a.InspectStep(a.ctx, &pb.InspectStepRequest{Session: name, Step: max(1, at.GetStep()), Tensor: "w", Count: 1})
		if err == nil {
			assert.Equal(a.t, []float64{-float64(max(1, at.GetStep()))}, shown.GetParameters())
		}
		return err
	case 8:
		return second(a.UpdateSession(a.ctx, &pb.UpdateSessionRequest{Session: name, Retention: &pb.Retention{Bytes: new(a.Uint64N(1 << 20))}}))
	case 9:
		return second(a.ListSessions(a.ctx, &pb.ListSessionsRequest{}))
	case 10:
		return second(a.GetDigest(a.ctx, &pb.GetDigestRequest{Session: name, At: a.point(at)}))
	default:
		return a.download(name, at)
	}
}

func (a actor) disturb(name string, at *pb.Position) error {
	switch choice := a.IntN(20); {
	case choice < 2:
		return a.amend(name, at)
	case choice < 4:
		return second(a.Rewind(a.ctx, &pb.RewindRequest{Session: name, To: pick(a, atStep(at.GetStep()-min(at.GetStep(), 2)), atCheckpoint("a"))}))
	case choice == 4:
		return second(a.tryUpload(&pb.UploadStateRequest{Session: name, State: stressState(a.Uint64N(20)), IfDifferent: a.IntN(2) == 0}))
	case choice == 5 || name == "copy" && choice < 12:
		return second(a.DeleteSession(a.ctx, &pb.DeleteSessionRequest{Session: name}))
	case choice == 6 && hasRounds(name):
		worker := pick(a, "a", "b", "c")
		if err := second(a.Join(a.ctx, &pb.JoinRequest{Session: name, Worker: worker})); err != nil {
			return err
		}
		err := second(a.Leave(a.ctx, &pb.LeaveRequest{Session: name, Worker: worker}))
		if errorInfo(err).GetReason() == "INVALID" { // The session was deleted and made again in between.
			return nil
		}
		return err
	default:
		return a.takeStep(name, at)
	}
}

func (a actor) act() error {
	name, call := pick(a, stressSessions...), a.observe
	if a.IntN(2) == 0 {
		name, call = pick(a, roughSessions...), a.disturb
	}
	shown, err := a.GetSession(a.ctx, &pb.GetSessionRequest{Session: name})
	if errorInfo(err).GetReason() == "SESSION_NOT_FOUND" && name != "copy" {
		return second(a.tryCreate(&pb.CreateSessionRequest{Session: name, State: stressState(0), Settings: stressSettings(name), Resume: true}))
	} else if err != nil {
		return err
	}
	assert.Empty(a.t, shown.GetSession().GetDamage())
	return call(name, shown.GetSession().GetPosition())
}

// stepSteadily repeats each step until it is acknowledged, and returns how many were.
func (a actor) stepSteadily(name string, done *atomic.Bool) (steps uint64) {
	for !a.t.Failed() {
		requests := a.stepRequests(&pb.StepHeader{Session: name, Step: steps, Id: id("steady", steps+1)})
		if a.IntN(4) == 0 {
			a.abandon(requests)
		}
		reply, err := a.exchange(requests...)
		if err != nil {
			assert.Contains(a.t, []string{"BUSY", "INTERRUPTED"}, errorInfo(err).GetReason(), "%v", err)
			continue
		}
		steps++
		assert.Equal(a.t, steps, reply.GetPosition().GetStep())
		if a.check(steps, reply.chunks); done.Load() {
			break
		}
		time.Sleep(time.Duration(a.IntN(10)) * time.Millisecond) // Long enough to be unloaded.
	}
	return steps
}

// complaints fails a test with every warning and error that the server logs.
type complaints struct{ t testing.TB }

func (c complaints) Write(line []byte) (int, error) {
	c.t.Errorf("the server logged: %s", line)
	return len(line), nil
}

func TestEveryCallAtOnceKeepsEveryStateRight(t *testing.T) {
	mapped, seed := offheap.Mapped(), servertest.Seed(t)
	h := start(t, server.Config{
		MemoryBudget: 2 << 20, RoundMemory: 100 << 10, SnapshotRecords: 3,
		Logger: slog.New(slog.NewTextHandler(complaints{t}, &slog.HandlerOptions{Level: slog.LevelError})),
	})
	for _, name := range steadySessions {
		h.createWith(name, stressState(0), stressSettings(name))
	}
	newActor := func(i int) actor { return actor{h, rand.New(rand.NewPCG(seed, uint64(i)))} }

	var done atomic.Bool
	var writers, others sync.WaitGroup
	steps := make([]uint64, len(steadySessions))
	for i, name := range steadySessions {
		writers.Go(func() { steps[i] = newActor(i).stepSteadily(name, &done) })
	}
	for i := range 6 {
		others.Go(func() {
			a := newActor(len(steadySessions) + i)
			for range servertest.Scale(150, 5000) {
				if err := a.act(); err != nil && !assert.Contains(t, lostRaces, errorInfo(err).GetReason(), "%v", err) {
					return
				}
			}
		})
	}
	others.Wait()
	done.Store(true)
	writers.Wait()

	h.restart()
	for i, name := range steadySessions {
		require.Equal(t, steps[i], h.show(name).GetPosition().GetStep())
	}
	listed, err := h.ListSessions(h.ctx, &pb.ListSessionsRequest{})
	require.NoError(t, err)
	for _, session := range listed.GetSessions() {
		name := session.GetName()
		require.Empty(t, h.verify(name).GetProblems(), name)
		points := map[*pb.Point]uint64{nil: session.GetPosition().GetStep()}
		for _, checkpoint := range h.show(name).GetCheckpoints() {
			points[atCheckpoint(checkpoint.GetName())] = checkpoint.GetStep()
		}
		for point, step := range points {
			state := h.state(name, point)
			require.Equal(t, step, state.GetStep(), fmt.Sprint(name, point))
			newActor(0).check(step, state.GetChunks())
		}
	}
	h.stop()
	// A sender that was cut off lets go of its state a moment after its call has ended.
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		// The store keeps whole MiBs for the life of the process, and no tensor here has such a size.
		assert.Zero(t, (offheap.Mapped()-mapped)%(1<<20), "memory off the heap has leaked")
	}, 5*time.Second, time.Millisecond)
}
