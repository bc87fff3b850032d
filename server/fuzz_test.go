package server_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// FuzzStep requires that any step is refused with no effect, or commits a state that replays and exports.
func FuzzStep(f *testing.F) {
	for _, request := range []*pb.StepRequest{
		{Header: &pb.StepHeader{Restart: true, ReplySlots: []pb.Slot{velocity}}, Chunks: []*pb.Chunk{values("w", 1, 2), values("seen", 0, 0, 9)}},
		{Header: &pb.StepHeader{Amend: true, Extra: []byte("x")}, Chunks: []*pb.Chunk{{Tensor: "w", Slot: parameters, Data: make([]byte, 8)}}},
		{
			Header: &pb.StepHeader{Groups: []*pb.Hyperparameters{{Eps: new(0.0)}, {}, {Lr: new(2.0)}}, AddTensors: []*pb.Tensor{{Name: "u", Group: 2}}},
			Chunks: []*pb.Chunk{slotValues("u", parameters, 1), slotValues("u", velocity, 1), {Tensor: "u", Data: []byte{0, 0x3f}, Encoding: pb.DType_D_TYPE_BFLOAT16}},
		},
	} {
		encoded, err := proto.Marshal(request)
		require.NoError(f, err)
		f.Add(encoded)
	}
	shared := start(f, server.Config{MaxSessionBytes: 1 << 20, MaxRequestRate: 1 << 30})
	f.Fuzz(func(t *testing.T, encoded []byte) {
		request := &pb.StepRequest{}
		if proto.Unmarshal(encoded, request) != nil || request.GetHeader() == nil {
			t.Skip()
		}
		h := *shared
		h.t, request.Header.Session = t, "run"
		h.create("run", everything())
		defer func() { require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "run"}))) }()
		before := h.digest("run", nil)
		a, err := h.exchange(request)
		if err != nil {
			require.NotContains(t, []string{"", "INTERNAL"}, errorInfo(err).GetReason(), "%v", err)
			require.Equal(t, before, h.digest("run", nil))
			return
		}
		live := h.digest("run", nil)
		h.stepWith(&pb.StepHeader{Session: "run", Step: a.GetPosition().GetStep()})
		require.Equal(t, live, h.digest("run", atStep(a.GetPosition().GetStep())), "replayed from the log")
	})
}
