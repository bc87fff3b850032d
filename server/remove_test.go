package server_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server"
)

func TestAStepCanRemoveAndRedeclareTensors(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", vector("heavy-ball", 1, 0.5, 10))
	h.stepWith(&pb.StepHeader{Session: "run", AddTensors: []*pb.Tensor{{Name: "mask", Buffer: true}, {Name: "u"}}},
		values("mask", 1), slotValues("u", parameters, 20), values("u", 4)) // u = 16, v = −4.

	a := h.stepWith(&pb.StepHeader{
		Session: "run", Step: 1, RemoveTensors: []string{"mask", "w"},
		AddTensors: []*pb.Tensor{{Name: "mask", Shape: []uint64{2}}},
	}, values("u", 1), slotValues("mask", parameters, 5, 6), values("mask", 1, 2))
	require.Equal(t, []float64{13}, a.parameters("u"), "a tensor that stays keeps its velocity")
	require.Equal(t, []float64{4, 4}, a.parameters("mask"))

	live := h.digest("run", nil)
	for _, names := range [][]string{{"w"}, {"u", "u"}, {"u", "mask"}} {
		_, err := h.tryStep(&pb.StepHeader{Session: "run", Step: 2, RemoveTensors: names})
		require.ErrorContains(t, err, "remove")
	}
	h.restart()
	require.Equal(t, live, h.digest("run", nil))
	require.Len(t, h.show("run").GetTensors(), 2)
	require.Equal(t, []float64{10}, h.w("run", atStep(1)))
}

func TestOpaqueTypesAreStoredAsTheyAre(t *testing.T) {
	h := start(t, server.Config{})
	state := vector("sgd", 1, 0, 10)
	ones := []byte{255, 255, 255, 255, 255, 255, 255, 255} // A NaN in most of these types.
	numbers := map[pb.DType][2]uint64{
		tensor.Float8E4M3FN: {8, 8}, tensor.Float8E8M0FNU: {3, 3}, tensor.Complex64: {1, 8},
		tensor.Float4E2M1FN: {6, 3}, tensor.Float6E3M2FN: {8, 6},
	}
	for dtype, n := range numbers {
		name := tensor.TypeName(dtype)
		state.Tensors = append(state.Tensors, &pb.Tensor{Name: name, Dtype: dtype, Shape: n[:1], Buffer: true})
		state.Chunks = append(state.Chunks, &pb.Chunk{Tensor: name, Data: ones[:n[1]]})
	}
	h.create("run", state)
	h.restart()
	stored := map[string][]byte{}
	for _, chunk := range h.state("run", nil).GetChunks() {
		stored[chunk.GetTensor()] = chunk.GetData()
	}
	for dtype, n := range numbers {
		require.Equal(t, ones[:n[1]], stored[tensor.TypeName(dtype)], dtype)
	}
	odd := &pb.Tensor{Name: "odd", Dtype: tensor.Float4E2M1FN, Shape: []uint64{3}, Buffer: true}
	_, err := h.tryStep(&pb.StepHeader{Session: "run", AddTensors: []*pb.Tensor{odd}})
	require.ErrorContains(t, err, "whole bytes")
}
