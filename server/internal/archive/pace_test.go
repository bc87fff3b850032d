package archive

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// slowDisk takes a millisecond for each write.
type slowDisk struct{}

func (slowDisk) Write(p []byte) (int, error) {
	time.Sleep(time.Millisecond)
	return len(p), nil
}

func timeToWrite(t *testing.T, w io.Writer, pieces, size int) time.Duration {
	began, piece := time.Now(), make([]byte, size)
	for range pieces {
		n, err := w.Write(piece)
		require.NoError(t, err)
		require.Equal(t, size, n)
	}
	return time.Since(began)
}

func TestATrickleWaitsBeforeEachMebibyteAndNotAtAllForLess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		require.Equal(t, 32*time.Millisecond, timeToWrite(t, newTricklingWriter(io.Discard, 8<<20), 32, 256<<10))
		require.Zero(t, timeToWrite(t, newTricklingWriter(io.Discard, 768<<10), 3, 256<<10))
	})
}

func TestAPauseEndsWithTheStepOrAfterAsLongAsTheFirstHalfTook(t *testing.T) {
	for step, pause := range map[time.Duration]time.Duration{0: 0, 13 * time.Millisecond: 3 * time.Millisecond, time.Hour: 10 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			w := &pausingWriter{Writer: slowDisk{}, busy: func() bool { return time.Since(began) < step }, began: began, untilPause: 105}
			require.InDelta(t, 20*time.Millisecond+pause, timeToWrite(t, w, 20, 10), float64(pauseTick))
		})
	}
}
