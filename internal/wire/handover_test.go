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
			response := &pb.StepResponse{Chunks: chunks, Commit: &pb.Commit{TensorCount: 7}}
			want := proto.Clone(response)
			encoded, err := codec{}.Marshal(packer.Response(response))
			checks = append(checks, func() {
				got := &pb.StepResponse{}
				require.NoError(t, proto.Unmarshal(encoded.Materialize(), got))
				require.True(t, proto.Equal(want, got))
			})
			return err
		})
		for range 60 {
			require.NoError(t, packer.Add(Run{
				Tensor: "w", DType: tensor.Float32, Count: rng.Int64N(1 << rng.IntN(19)),
				Read: func(dst []byte, _ int64) error {
					for i := range tensor.View[float32](dst) {
						tensor.View[float32](dst)[i] = rng.Float32()
					}
					return nil
				},
			}))
		}
		require.NoError(t, packer.Flush())
		require.Greater(t, len(checks), 1)
		for _, check := range checks {
			check()
		}
	}
}
