package storetest_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
	"github.com/optstate/optstate/server/store/storetest"
)

func TestLocal(t *testing.T) {
	storetest.Run(t, func(t *testing.T) func() store.Store {
		dir := t.TempDir()
		return func() store.Store {
			s, err := local.Open(dir)
			require.NoError(t, err)
			return s
		}
	})
}
