//go:build cluster && linux

package s3_test

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/s3"
	"github.com/optstate/optstate/server/store/storetest"
)

func startEndpoint(t *testing.T) *clustertest.Endpoint {
	return clustertest.StartS3(t, "127.0.0.1", t.TempDir()).Endpoint
}

func TestAWrongSecretIsNamed(t *testing.T) {
	startS3(t)
	t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
	_, err := s3.Open(t.Context(), clustertest.NewLocation())
	assert.ErrorContains(t, err, "SignatureDoesNotMatch")
}

func TestLargeObjectsTakeLittleMemory(t *testing.T) {
	const piece = 1 << 20
	p, pieces := newPlace(t, startS3(t)), servertest.Scale(400, 5200) // One PUT holds 5 GiB at most.
	data, peak := storetest.Bytes(1, piece), uint64(0)
	measure := func(i int) {
		if i%50 == 49 {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			peak = max(peak, stats.HeapAlloc)
		}
	}
	log := storetest.Create(t, p.direct, "run", "base")
	record, err := log.Append(false)
	require.NoError(t, err)
	for i := range pieces {
		require.NoError(t, record.Write(nil, data))
		measure(i)
	}
	require.NoError(t, record.Commit(nil, nil))
	require.NoError(t, log.Replay(1, 2, func(r store.Record) error {
		for i := range pieces {
			_, got, err := r.Next()
			require.NoError(t, err)
			require.True(t, bytes.Equal(data, got))
			measure(i)
		}
		return nil
	}))
	assert.Less(t, peak, uint64(96<<20))
}
