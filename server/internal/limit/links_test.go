package limit_test

import (
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/internal/limit"
)

func TestALinkThatIsAheadReadsOnlyForAWaitingHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const piece = 256 << 10
		near, far := net.Pipe()
		defer far.Close()
		go func() { _, _ = far.Write(make([]byte, 16*piece)) }()
		link, err := limit.NewLinks(4, 8*piece, nil).Admit(near, "host")
		require.NoError(t, err)
		defer link.Close()
		waited := func() bool {
			began := time.Now()
			_, err := io.ReadFull(link, make([]byte, piece))
			require.NoError(t, err)
			return time.Since(began) > 0
		}
		require.Equal(t, []bool{false, false, true}, []bool{waited(), waited(), waited()}, "it pauses from a quarter of the budget")
		require.False(t, waited(), "a link whose handlers are stuck reads on")
		link.Want(1)
		require.False(t, waited())
		link.Want(-1)
		require.True(t, waited())
		link.Want(1)
		link.Want(-1)
		link.Hold(-6 * piece)
		require.False(t, waited())
	})
}
