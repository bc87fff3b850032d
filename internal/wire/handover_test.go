package wire

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
)

func TestAHandoverIsStandardProtobufAndOutlivesItsPacker(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, format := range []*pb.Format{nil, {ChunkBytes: 4096}, {Values: true}, {Encoding: pb.DType_D_TYPE_BFLOAT16}} {
		var checks []func()
		var packer *Packer
		packer = NewPacker(format, func(chunks []*pb.Chunk) error {
			handover := packer.Response(&pb.StepResponse{Chunks: chunks, Commit: &pb.Commit{TensorCount: 7}})
			if rng.IntN(2) == 0 {
				handover = packer.Request(&pb.StepRequest{Header: &pb.StepHeader{Step: 7}, Chunks: chunks, More: true})
			}
			want := proto.Clone(MessageOf(handover))
			encoded, err := codec{}.Marshal(handover)
			checks = append(checks, func() {
				got := want.ProtoReflect().New().Interface()
				require.NoError(t, proto.Unmarshal(encoded.Materialize(), got))
				require.True(t, proto.Equal(want, got))
			})
			return err
		})
		var lent [][]byte
		for range 60 {
			values := make([]float32, rng.IntN(1<<rng.IntN(19)))
			for i := range values {
				values[i] = rng.Float32()
			}
			run := Run{Tensor: "w", DType: tensor.Float32, Count: int64(len(values)), Data: tensor.Bytes(values)}
			if lent = append(lent, run.Data); rng.IntN(2) == 0 {
				run.Data, run.Read = nil, func(dst []byte, index int64) error {
					copy(dst, tensor.Bytes(values[index:]))
					return nil
				}
			}
			require.NoError(t, packer.Add(run))
		}
		require.NoError(t, packer.Flush())
		require.Greater(t, len(checks), 1)
		for _, data := range lent {
			clear(data)
		}
		for _, check := range checks {
			check()
		}
	}
}
