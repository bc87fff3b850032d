package server_test

import (
	"bytes"
	"context"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/store/storetest"
)

// blobs are tensors of bytes, by name.
type blobs map[string][]byte

func blob(seed uint64, size int) []byte { return storetest.Bytes(seed, size) }

func (b blobs) with(name string, data []byte) blobs {
	changed := maps.Clone(b)
	changed[name] = data
	return changed
}

func (b blobs) names() []string { return slices.Sorted(maps.Keys(b)) }

func byteTensor(name string, data []byte) *pb.SavedTensor {
	return &pb.SavedTensor{Name: name, Dtype: pb.DType_D_TYPE_UINT8, Shape: []uint64{uint64(len(data))}}
}

// requests returns a save without its commit.
func (b blobs) requests(header *pb.SaveHeader) []*pb.SaveRequest {
	requests := []*pb.SaveRequest{{Header: header}}
	var all []byte
	for _, name := range b.names() {
		requests[0].Tensors = append(requests[0].Tensors, byteTensor(name, b[name]))
		all = append(all, b[name]...)
	}
	for data := range slices.Chunk(all, 1_000_003) {
		requests = append(requests, &pb.SaveRequest{Data: data})
	}
	return requests
}

func saveHeader(name string, after, step uint64) *pb.SaveHeader {
	return &pb.SaveHeader{Session: name, After: &pb.Position{Step: after}, Step: step}
}

func commitRequest() *pb.SaveRequest { return &pb.SaveRequest{Commit: &pb.SaveCommit{}} }

func (h *harness) createSaved(name string, retention *pb.Retention) {
	h.t.Helper()
	h.createWith(name, &pb.State{Rule: "none"}, &pb.Settings{Retention: retention})
}

// openSave sends messages on a new stream, which it leaves open.
func (h *harness) openSave(ctx context.Context, requests ...*pb.SaveRequest) pb.OptimizerService_SaveClient {
	stream, err := h.Save(ctx)
	require.NoError(h.t, err)
	for _, request := range requests {
		if stream.Send(request) != nil {
			break
		}
	}
	return stream
}

func (h *harness) trySave(requests ...*pb.SaveRequest) (*pb.SaveResponse, error) {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stream := h.openSave(ctx, requests...)
	_ = stream.CloseSend()
	return stream.Recv()
}

// save follows whatever step the session is at.
func (h *harness) save(name string, step uint64, b blobs, last ...*pb.SaveRequest) *pb.Saved {
	h.t.Helper()
	header := saveHeader(name, h.show(name).GetPosition().GetStep(), step)
	response, err := h.trySave(slices.Concat(b.requests(header), last, []*pb.SaveRequest{commitRequest()})...)
	require.NoError(h.t, err)
	return response.GetSaved()
}

// tryRead returns the bytes of reads, one after another.
func (h *harness) tryRead(request *pb.LoadRequest) (head *pb.LoadResponse, data []byte, err error) {
	ctx, cancel := context.WithCancel(h.ctx)
	defer cancel()
	stream, err := h.Load(ctx)
	require.NoError(h.t, err)
	_ = stream.Send(request)
	head, err = stream.Recv()
	for last := head; err == nil && int(last.GetDone()) < len(request.GetReads()); {
		last, err = stream.Recv()
		data = append(data, last.GetData()...)
	}
	return head, data, err
}

func (h *harness) tryLoad(name string, at *pb.Point) (blobs, error) {
	head, _, err := h.tryRead(&pb.LoadRequest{Session: name, At: at})
	if err != nil {
		return nil, err
	}
	request := &pb.LoadRequest{Session: name, At: at}
	for _, t := range head.GetState().GetTensors() {
		request.Reads = append(request.Reads, &pb.Read{Tensor: t.GetName()})
	}
	_, data, err := h.tryRead(request)
	if err != nil {
		return nil, err
	}
	loaded := blobs{}
	for _, t := range head.GetState().GetTensors() {
		loaded[t.GetName()], data = data[:t.GetShape()[0]], data[t.GetShape()[0]:]
	}
	return loaded, nil
}

func (h *harness) requireSaved(name string, at *pb.Point, want blobs) {
	h.t.Helper()
	got, err := h.tryLoad(name, at)
	require.NoError(h.t, err)
	require.Equal(h.t, want.names(), got.names())
	require.True(h.t, maps.EqualFunc(want, got, bytes.Equal), "the values of %s at %v are wrong", name, at)
}

func (h *harness) keptSaves() (steps []uint64) {
	for _, kept := range h.show("run").GetKept() {
		for step := kept.GetFirst(); step <= kept.GetLast(); step++ {
			steps = append(steps, step)
		}
	}
	return steps
}

// partFiles returns the sizes of all sessions' parts, by path.
func partFiles(t testing.TB, data string) map[string]int64 {
	sizes := map[string]int64{}
	require.NoError(t, filepath.WalkDir(filepath.Join(data, "v1"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // It has just been removed.
		}
		isOwn, _ := filepath.Match("part-*", entry.Name())
		isShared, _ := filepath.Match("share-*", entry.Name())
		if info, err := entry.Info(); err == nil && (isOwn || isShared) {
			sizes[path] = info.Size()
		}
		return nil
	}))
	return sizes
}

func partBytes(t testing.TB, data string) (total int64) {
	for _, size := range partFiles(t, data) {
		total += size
	}
	return total
}
