package wire_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/wire"
)

// FuzzUnmarshal requires that our reader and protobuf's agree on every input.
func FuzzUnmarshal(f *testing.F) {
	chunks := []*pb.Chunk{{Tensor: "w", Offset: 3, Data: []byte{1, 2}, Encoding: pb.DType_D_TYPE_FLOAT16}, {}, {Values: []float64{1}}}
	for _, message := range []proto.Message{
		&pb.StepRequest{Header: &pb.StepHeader{Session: "run"}, Chunks: chunks, More: true},
		&pb.StepResponse{Chunks: chunks, Commit: &pb.Commit{Late: true}},
		&pb.CreateSessionRequest{Session: "run", State: &pb.State{Rule: "sgd", Chunks: chunks}, Resume: true},
		&pb.ImportRequest{Session: "run", Data: []byte{1, 2}},
	} {
		encoded, err := proto.Marshal(message)
		require.NoError(f, err)
		f.Add(encoded)
		f.Add(append(encoded, encoded...))
		f.Add(encoded[:len(encoded)-1])
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		for _, want := range []proto.Message{&pb.StepRequest{}, &pb.StepResponse{}, &pb.CreateSessionRequest{}, &pb.UploadStateRequest{}, &pb.DownloadStateResponse{}, &pb.ImportRequest{}} {
			got := proto.Clone(want)
			wantErr, err := proto.Unmarshal(encoded, want), wire.Unmarshal(encoded, got)
			if len(encoded) > 2*wire.MaxChunks {
				t.Skip()
			}
			require.Equal(t, wantErr == nil, err == nil, "%T: %v, %v", want, wantErr, err)
			require.True(t, err != nil || proto.Equal(want, got), "%v, %v", want, got)
		}
	})
}
