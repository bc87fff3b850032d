package server_test

import (
	"context"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

func TestABadStepIsRefusedAndChangesNothing(t *testing.T) {
	h := start(t, server.Config{MaxSessionBytes: 1 << 20})
	state := vector("momentum", 10, 0.5, 1, 2, 3)
	state.Tensors = append(state.Tensors, &pb.Tensor{Name: "count", Buffer: true, Dtype: pb.DType_D_TYPE_UINT8}, &pb.Tensor{Name: "mean", Buffer: true})
	state.Chunks = append(state.Chunks, values("count", 0), values("mean", 0))
	h.create("run", state)
	good := values("w", 1, 1, 1)
	at := func(offset uint64, values ...float64) *pb.Chunk {
		return &pb.Chunk{Tensor: "w", Offset: offset, Values: values}
	}
	type header = pb.StepHeader
	type chunks = []*pb.Chunk
	adding := func(tensor *pb.Tensor) *header { return &header{AddTensors: []*pb.Tensor{tensor}} }

	step := uint64(0)
	for name, c := range map[string]struct {
		header *header
		chunks chunks
		reason string
		words  []string
	}{
		"too short":       {nil, chunks{values("w", 1, 1)}, "INVALID", []string{`"w"`, "3 elements", "2 were sent"}},
		"too long":        {nil, chunks{values("w", 1, 1, 1, 1)}, "INVALID", []string{`"w"`, "[3]", "4 were sent"}},
		"ragged bytes":    {nil, chunks{{Tensor: "w", Data: make([]byte, 23)}}, "INVALID", []string{"23 bytes", "float64"}},
		"data and values": {nil, chunks{{Tensor: "w", Data: make([]byte, 8), Values: []float64{1}}}, "INVALID", []string{"both"}},
		"wrong encoding":  {nil, chunks{{Tensor: "w", Data: make([]byte, 12), Encoding: pb.DType_D_TYPE_INT32}}, "INVALID", []string{"int32"}},
		"unknown tensor":  {nil, chunks{good, values("nope", 1)}, "INVALID", []string{`"nope"`}},
		"repeated":        {nil, chunks{good, good}, "INVALID", []string{"repeats or overlaps"}},
		"overlapping":     {nil, chunks{at(0, 1, 1), at(1, 1, 1)}, "INVALID", []string{"offset 1", "overlaps"}},
		"gap":             {nil, chunks{at(0, 1), at(math.MaxUint64, 1)}, "INVALID", []string{"gap"}},
		"NaN":             {nil, chunks{at(0, 1), at(1, 1, math.NaN())}, "NOT_FINITE", []string{`"w"`, "element 2 of the gradient is NaN"}},
		"infinity":        {nil, chunks{values("w", math.Inf(-1), 1, 1)}, "NOT_FINITE", []string{"-Inf"}},
		"overflow":        {nil, chunks{values("w", 1, 1e308, 1)}, "NOT_FINITE", []string{"element 1 of the parameters", "learning rate"}},
		"NaN parameters":  {nil, chunks{slotValues("w", parameters, 1, math.NaN(), 1)}, "NOT_FINITE", []string{"parameters"}},
		"late parameters": {nil, chunks{good, slotValues("w", parameters, 1, 1, 1)}, "INVALID", []string{"before its gradient"}},
		"velocity":        {nil, chunks{slotValues("w", velocity, 1, 1, 1)}, "INVALID", []string{"upload"}},
		"probe":           {nil, chunks{slotValues("w", probe, 1, 1, 1)}, "INVALID", []string{"probe"}},
		"buffer gradient": {nil, chunks{slotValues("count", pb.Slot_SLOT_GRADIENT, 1)}, "INVALID", []string{"buffer"}},
		"buffer range":    {nil, chunks{values("count", 256)}, "INVALID", []string{"256", "uint8"}},
		"buffer NaN":      {nil, chunks{values("mean", math.NaN())}, "NOT_FINITE", []string{`"mean"`}},
		"zero rate":       {&header{Hyperparameters: &pb.Hyperparameters{Lr: new(0.0)}}, chunks{good}, "INVALID", []string{"lr is 0"}},
		"momentum of 1":   {&header{Groups: []*pb.Hyperparameters{{Momentum: new(1.0)}}}, chunks{good}, "INVALID", []string{"momentum is 1"}},
		"unused setting":  {&header{Hyperparameters: &pb.Hyperparameters{Beta1: new(0.0)}}, chunks{good}, "INVALID", []string{"beta1", "does not use"}},
		"stale":           {&header{Step: 1 << 40}, chunks{good}, "STALE_STEP", []string{"is at step"}},
		"other timeline":  {&header{Timeline: "other"}, chunks{good}, "TIMELINE_CHANGED", []string{"creation"}},
		"amend gradient":  {&header{Amend: true}, chunks{good}, "INVALID", []string{"only a step"}},
		"large extra":     {&header{Extra: make([]byte, 1<<20+1)}, chunks{good}, "LIMIT", []string{"harness state"}},
		"long metric":     {&header{Metrics: map[string]float64{strings.Repeat("m", 129): 1}}, chunks{good}, "INVALID", []string{"metric"}},
		"long writer":     {&header{Id: id(strings.Repeat("w", 129), 1)}, chunks{good}, "INVALID", []string{"writer"}},
		"weight alone":    {&header{Weight: new(1.0)}, chunks{good}, "INVALID", []string{"worker"}},
		"no workers":      {&header{Worker: "a"}, chunks{good}, "INVALID", []string{"has no workers"}},
		"tiny chunks":     {&header{ReplyFormat: &pb.Format{ChunkBytes: 1}}, chunks{good}, "INVALID", []string{"chunk_bytes"}},
		"added twice":     {adding(&pb.Tensor{Name: "w"}), nil, "INVALID", []string{"twice"}},
		"added empty":     {adding(&pb.Tensor{Name: "u"}), nil, "INVALID", []string{"not sent"}},
		"added reserved":  {adding(&pb.Tensor{Name: "optstate/extra"}), nil, "INVALID", []string{"reserved"}},
		"added integers":  {adding(&pb.Tensor{Name: "u", Dtype: pb.DType_D_TYPE_INT32}), nil, "INVALID", []string{"buffer"}},
		"added no group":  {adding(&pb.Tensor{Name: "u", Group: 1}), nil, "INVALID", []string{"group 1"}},
		"added too large": {adding(&pb.Tensor{Name: "u", Shape: []uint64{1 << 40}}), nil, "LIMIT", []string{"16 TiB", "1.0 MiB"}},
		"added overflow":  {adding(&pb.Tensor{Name: "u", Shape: []uint64{1 << 32, 1 << 32}}), nil, "LIMIT", []string{"shape"}},
	} {
		t.Run(name, func(t *testing.T) {
			if c.header == nil {
				c.header = &header{}
			}
			c.header.Session, c.header.Step = "run", max(c.header.GetStep(), step)
			before := h.state("run", nil).String()
			refused(t, second(h.tryStep(c.header, c.chunks...)), c.reason, c.words...)
			require.Equal(t, before, h.state("run", nil).String())
			h.step("run", step, 1, 1, 1)
			step++
		})
	}
	live := h.digest("run", nil)
	h.restart()
	require.Equal(t, live, h.digest("run", nil))
}

func TestAStepMustBeFramedByItsHeaderAndItsLastMessage(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("momentum", 1, 0, 0))
	first := &pb.StepRequest{Header: &pb.StepHeader{Session: "run"}, Chunks: []*pb.Chunk{values("w", 1)}, More: true}
	refused(t, second(h.exchange(&pb.StepRequest{})), "INVALID", "header")
	refused(t, second(h.exchange(first)), "INVALID", "ended in the middle")
	refused(t, second(h.exchange(first, first)), "INVALID", "header came in the middle")
	require.Equal(t, []float64{0}, h.w("run", nil))

	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stream := h.open(ctx)
	require.NoError(t, stream.CloseSend())
	require.ErrorIs(t, second(stream.Recv()), io.EOF)
}

func TestABadCreationLeavesNothingBehind(t *testing.T) {
	parent := t.TempDir()
	h := start(t, server.Config{Data: filepath.Join(parent, "data"), MaxSessionBytes: 1 << 20})
	for _, name := range []string{"", "../x", "a/b", ".", "..", ".hidden", "-flag", "a b", "a\x00", "é", strings.Repeat("A", 121)} {
		refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: name, State: vector("momentum", 1, 0, 0)})), "INVALID", "session name")
		refused(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: name})), "INVALID", "session name")
	}
	for words, change := range map[string]func(*pb.CreateSessionRequest){
		"heavy-ball":        func(r *pb.CreateSessionRequest) { r.State.Rule = "heavyball" },
		"lr is 0":           func(r *pb.CreateSessionRequest) { r.State.Groups = nil },
		"no tensors":        func(r *pb.CreateSessionRequest) { r.State.Tensors = nil },
		"were not sent":     func(r *pb.CreateSessionRequest) { r.State.Chunks = nil },
		"no state":          func(r *pb.CreateSessionRequest) { r.State = nil },
		"no second_moment":  func(r *pb.CreateSessionRequest) { r.State.Chunks[0].Slot = pb.Slot_SLOT_SECOND_MOMENT },
		"at least 1":        func(r *pb.CreateSessionRequest) { r.Settings.Retention = &pb.Retention{Snapshots: new(uint32(0))} },
		"the quorum is 4":   func(r *pb.CreateSessionRequest) { r.Settings.Rounds = &pb.Rounds{Workers: 3, Quorum: new(uint32(4))} },
		"needs each gradie": func(r *pb.CreateSessionRequest) { r.Settings.Rounds = &pb.Rounds{Workers: 3, MaxStaleness: 1} },
	} {
		request := &pb.CreateSessionRequest{Session: "run", State: vector("nesterov", 1, 0.5, 0), Settings: &pb.Settings{}}
		change(request)
		refused(t, second(h.tryCreate(request)), "INVALID", words)
	}
	huge := vector("momentum", 1, 0, 0)
	huge.Tensors[0].Shape = []uint64{1 << 50}
	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: huge})), "LIMIT", "limit is 1.0 MiB")
	overflowing := vector("nesterov", 1, 0.9, 1.7e308)
	overflowing.Chunks = append(overflowing.Chunks, slotValues("w", velocity, 1.7e308))
	refused(t, second(h.tryCreate(&pb.CreateSessionRequest{Session: "run", State: overflowing})), "NOT_FINITE", "probe")

	for dir, want := range map[string]int{parent: 1, filepath.Join(parent, "data", "v1"): 0} {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Len(t, entries, want)
	}
}
