package offheap_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/internal/offheap"
)

func TestACacheKeepsUpToItsLimitUntilItIsUnused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		cache, before := offheap.Cache{Limit: 2 * size}, offheap.Mapped()
		for mark := range byte(3) {
			data, err := offheap.Allocate(size)
			require.NoError(t, err)
			data[0] = mark
			cache.Put(data)
		}
		require.EqualValues(t, 2*size, cache.Bytes())
		require.Nil(t, cache.Take(size/2))

		time.Sleep(9 * time.Second)
		data := cache.Take(size)
		require.EqualValues(t, 1, data[0])
		cache.Put(data)
		time.Sleep(9 * time.Second)
		require.EqualValues(t, 2*size, cache.Bytes())

		time.Sleep(2 * time.Second)
		require.Nil(t, cache.Take(size))
		require.Equal(t, before, offheap.Mapped())
	})
}
