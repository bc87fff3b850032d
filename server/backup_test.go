package server_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
)

// smallBackup returns the stream of a counter at step 2.
func smallBackup(t *testing.T) (data []byte) {
	h := start(t, server.Config{})
	h.create("run", counter())
	h.count("run", 0, 2)
	stream, err := h.Backup(h.ctx, &pb.BackupRequest{Session: "run"})
	for err == nil {
		var response *pb.BackupResponse
		response, err = stream.Recv()
		data = append(data, response.GetData()...)
	}
	require.True(t, errors.Is(err, io.EOF), "%v", err)
	return data
}

func TestARestoreIsWholeOrRefusedAndAppliedOnce(t *testing.T) {
	h, whole := start(t, server.Config{}), smallBackup(t)
	restore := func(data []byte, requestID *pb.RequestId) error {
		stream, err := h.Restore(h.ctx)
		return second(sendAll(stream, err, &pb.RestoreRequest{Session: "run", Data: data, Id: requestID}))
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 30 {
		at, flipped := random.IntN(len(whole)), slices.Clone(whole)
		flipped[at] ^= 1 << random.IntN(8)
		refused(t, restore(flipped, nil), "INVALID", "not a whole copy")
		refused(t, restore(whole[:at], nil), "INVALID", "cut short")
	}
	left, err := os.ReadDir(filepath.Join(h.config.Data, "v1"))
	require.NoError(t, err)
	require.Empty(t, left)

	require.NoError(t, restore(whole, id("a", 1)))
	h.count("run", 2, 3)
	h.restart()
	require.NoError(t, restore(whole, id("a", 1)), "a repeat")
	refused(t, restore(whole, id("b", 1)), "SESSION_EXISTS", "never replaces")
	require.Equal(t, []float64{3}, h.w("run", nil))
}
