package statefile_test

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/statefile"
)

func smallPool() *state.Pool {
	return &state.Pool{Admit: func(bytes int64) error {
		if bytes > 1<<20 {
			return fault.Limit("too large")
		}
		return nil
	}}
}

func export(t testing.TB, state *state.State) []byte {
	file, err := statefile.Export(state, state.Origin(), nil)
	require.NoError(t, err)
	var written bytes.Buffer
	require.NoError(t, file.Write(&written))
	require.EqualValues(t, file.Size, written.Len())
	return written.Bytes()
}

// FuzzImport requires that any file is refused with a reason and no memory kept, or survives an export.
func FuzzImport(f *testing.F) {
	changes := &pb.Changes{Rule: "sgd", ZeroVelocity: true}
	header := `{"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]},"n":{"dtype":"BOOL","shape":[],"data_offsets":[4,5]}}`
	plain := append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), 0x80, 0x3f, 0, 0, 1)
	read, err := statefile.Import(bytes.NewReader(plain), smallPool(), changes, nil)
	require.NoError(f, err)
	f.Add(plain)
	f.Add(export(f, read.State))

	f.Fuzz(func(t *testing.T, file []byte) {
		pool := smallPool()
		read, err := statefile.Import(bytes.NewReader(file), pool, changes, nil)
		if err != nil {
			require.True(t, fault.Has(err, pb.Reason_REASON_INVALID, pb.Reason_REASON_LIMIT, pb.Reason_REASON_NOT_FINITE), "%v", err)
			require.Zero(t, pool.Allocated())
			return
		}
		state := read.State
		defer state.Release()
		again, err := statefile.Import(bytes.NewReader(export(t, state)), pool, nil, nil)
		require.NoError(t, err)
		defer again.State.Release()
		same, err := state.Equal(again.State)
		require.NoError(t, err)
		require.True(t, same)
	})
}
