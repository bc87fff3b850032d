package archive

import (
	"io"
	"time"

	"github.com/optstate/optstate/server/internal/state"
)

const (
	trickleBytes = 1 << 20
	tricklePause = 4 * time.Millisecond
	pauseTick    = 200 * time.Microsecond
)

// paced slows the writing of a snapshot, so that no one step bears its whole cost.
func paced(w io.Writer, stateBytes, fileBytes int64, stepping func() bool) io.Writer {
	if state.IsCheap(stateBytes) {
		return newTricklingWriter(w, fileBytes)
	}
	return &pausingWriter{Writer: w, busy: stepping, began: time.Now(), untilPause: fileBytes / 2}
}

// tricklingWriter spreads a snapshot over many steps, which go on in a third copy of the state.
type tricklingWriter struct {
	io.Writer
	due int64
}

// newTricklingWriter begins with a pause, which leaves the disk to the step that starts a new log file.
func newTricklingWriter(w io.Writer, size int64) io.Writer {
	if size < trickleBytes {
		return w
	}
	return &tricklingWriter{Writer: w, due: trickleBytes}
}

func (w *tricklingWriter) Write(p []byte) (int, error) {
	for ; w.due >= trickleBytes; w.due -= trickleBytes {
		time.Sleep(tricklePause)
	}
	w.due += int64(len(p))
	return w.Writer.Write(p)
}

// pausingWriter lets the step that follows a snapshot finish before the snapshot's second half is written. If steps
// come back to back, two of them then share its cost. It pauses for no longer than the first half took.
type pausingWriter struct {
	io.Writer
	busy       func() bool
	began      time.Time
	untilPause int64
}

func (w *pausingWriter) Write(p []byte) (int, error) {
	if w.untilPause > 0 && w.untilPause <= int64(len(p)) {
		for end := time.Now().Add(time.Since(w.began)); time.Until(end) > pauseTick && w.busy(); {
			time.Sleep(pauseTick)
		}
	}
	w.untilPause -= int64(len(p))
	return w.Writer.Write(p)
}
