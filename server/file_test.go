package server_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

func (h *harness) export(name string, at *pb.Point) (file []byte) {
	h.t.Helper()
	stream, err := h.Export(h.ctx, &pb.ExportRequest{Session: name, At: at})
	for err == nil {
		var response *pb.ExportResponse
		response, err = stream.Recv()
		file = append(file, response.GetData()...)
	}
	require.True(h.t, errors.Is(err, io.EOF), "%v", err)
	return file
}

func (h *harness) tryImport(first *pb.ImportRequest, file []byte) (*pb.Session, error) {
	requests := []*pb.ImportRequest{first}
	for data := range slices.Chunk(file, 1001) {
		requests = append(requests, &pb.ImportRequest{Data: data})
	}
	stream, err := h.Import(h.ctx)
	response, err := sendAll(stream, err, requests...)
	return response.GetSession(), err
}

// everything is a state with two groups, every slot, both precisions, buffers, an empty tensor and harness state.
func everything() *pb.State {
	return &pb.State{
		Rule: "adamw", Extra: []byte("epoch 3"), WorkerExtra: map[string][]byte{"a": {0, 255}},
		Groups: []*pb.Hyperparameters{{Lr: new(0.1), Beta1: new(0.8), Amsgrad: new(true)}, {Lr: new(0.3), Beta2: new(0.5), WeightDecay: new(0.0)}},
		Tensors: []*pb.Tensor{
			{Name: "w", Shape: []uint64{2}, Dtype: pb.DType_D_TYPE_FLOAT32}, {Name: "<b>é/ \"", Group: 1},
			{Name: "seen", Buffer: true, Dtype: pb.DType_D_TYPE_UINT8, Shape: []uint64{3}}, {Name: "none", Shape: []uint64{0}},
		},
		Chunks: []*pb.Chunk{values("w", 1, -2), values("<b>é/ \"", 3), values("seen", 1, 2, 3)},
	}
}

func (h *harness) stepEverything(name string, from, to uint64) {
	for step := from; step < to; step++ {
		h.stepWith(&pb.StepHeader{Session: name, Step: step}, values("w", 1/float64(step+1), 0.5), values("<b>é/ \"", float64(step)-2))
	}
}

func TestAnExportContinuesOnAnotherServer(t *testing.T) {
	here, there := start(t, server.Config{}), start(t, server.Config{})
	here.create("run", everything())
	here.stepEverything("run", 0, 2)
	here.stepWith(&pb.StepHeader{Session: "run", Step: 2, Amend: true, Hyperparameters: &pb.Hyperparameters{Lr: new(0.01)}})
	here.stepEverything("run", 2, 6)

	file := here.export("run", atStep(3))
	for range 2 {
		require.NoError(t, second(there.tryImport(&pb.ImportRequest{Session: "moved", Id: id("a", 1)}, file)))
	}
	there.stepEverything("moved", 3, 6)
	require.Equal(t, here.state("run", nil).String(), there.state("moved", nil).String())
	require.NoError(t, second(there.tryCreate(&pb.CreateSessionRequest{Session: "moved", State: everything(), Resume: true})),
		"the program that created the run resumes it, wherever its schedule had got to")
}

func TestNoChangeToAnExportGoesUnnoticed(t *testing.T) {
	h := start(t, server.Config{})
	h.create("run", everything())
	h.stepEverything("run", 0, 2)
	file, want := h.export("run", nil), h.state("run", nil).String()
	for offset := range file {
		damaged := bytes.Clone(file)
		damaged[offset] ^= 1 << (offset % 7)
		if _, err := h.tryImport(&pb.ImportRequest{Session: "copy"}, damaged); err != nil {
			require.Contains(t, []string{"INVALID", "NOT_FINITE", "LIMIT"}, errorInfo(err).GetReason(), "%v", err)
			continue
		}
		require.Equal(t, want, h.state("copy", nil).String(), "offset %d", offset)
		require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "copy"})))
	}
	refused(t, second(h.tryImport(&pb.ImportRequest{Session: "copy"}, file[:len(file)-1])), "INVALID", "copied whole")
	refused(t, second(h.tryImport(&pb.ImportRequest{Session: "copy"}, append(file, 0))), "INVALID", "goes on")
}

func safetensorsFile(header string, data ...byte) []byte {
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), data)
}

func TestPlainWeightsStartASessionOnlyWhenAsked(t *testing.T) {
	h := start(t, server.Config{MaxSessionBytes: 1 << 20})
	file := safetensorsFile(`{"__metadata__":{"format":"pt"},
		"half":{"dtype":"F16","shape":[1],"data_offsets":[4,6]}, "w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]},
		"bn.count":{"dtype":"I16","shape":[],"data_offsets":[6,8]}, "bn.running_var":{"dtype":"F16","shape":[1],"data_offsets":[8,10]}}`,
		0x80, 0x3f, 0x20, 0xc0, 0x00, 0x38, 7, 0, 0x00, 0x7c)
	asked := func(buffers ...string) *pb.ImportRequest {
		return &pb.ImportRequest{Session: "run", Buffers: buffers, Changes: &pb.Changes{Rule: "sgd", ZeroVelocity: true, Hyperparameters: &pb.Hyperparameters{Lr: new(0.5)}}}
	}
	refused(t, second(h.tryImport(&pb.ImportRequest{Session: "run"}, file)), "INVALID", "zero velocity")
	refused(t, second(h.tryImport(asked(), file)), "NOT_FINITE", "bn.running_var")
	refused(t, second(h.tryImport(asked("*.moving_*"), file)), "INVALID", "matches no tensor")
	for words, file := range map[string][]byte{
		"torch.save": []byte("PK\x03\x04 and so on"),
		"git lfs":    []byte("version https://git-lfs.github.com/spec/v1"),
		"empty":      nil,
		"F8_E3M4":    safetensorsFile(`{"w":{"dtype":"F8_E3M4","shape":[1],"data_offsets":[0,1]}}`, 0),
		"twice":      safetensorsFile(`{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}`, 0),
		"should lie": safetensorsFile(`{"w":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}`, 0, 0, 0, 0),
	} {
		refused(t, second(h.tryImport(asked(), file)), "INVALID", words)
	}
	refused(t, second(h.tryImport(asked(), safetensorsFile(`{"w":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}`))), "LIMIT")

	imported, err := h.tryImport(asked("*.running_*"), file)
	require.NoError(t, err)
	kinds := map[string]string{}
	for _, tensor := range imported.GetTensors() {
		kinds[tensor.GetName()] = tensor.GetDtype().String() + map[bool]string{true: " buffer"}[tensor.GetBuffer()]
	}
	require.Equal(t, map[string]string{"w": "D_TYPE_FLOAT32", "half": "D_TYPE_FLOAT32", "bn.count": "D_TYPE_INT16 buffer", "bn.running_var": "D_TYPE_FLOAT16 buffer"}, kinds)
	require.Equal(t, []float64{0, -3.5}, h.step("run", 0, 2, 2))
}
