package history

import (
	"io"
	"time"

	"github.com/optstate/optstate/server/internal/session"
)

const pauseTick = 200 * time.Microsecond

// pausingWriter lets the step that follows a snapshot finish before the snapshot's second half is written. If steps
// come back to back, two of them then share its cost. It pauses for no longer than the first half took.
type pausingWriter struct {
	io.Writer
	run        *Run
	state      *session.State
	began      time.Time
	untilPause int64
}

func (w *pausingWriter) Write(p []byte) (int, error) {
	if w.untilPause > 0 && w.untilPause <= int64(len(p)) {
		for end := time.Now().Add(time.Since(w.began)); time.Until(end) > pauseTick && w.run.steppingFrom(w.state); {
			time.Sleep(pauseTick)
		}
	}
	w.untilPause -= int64(len(p))
	return w.Writer.Write(p)
}

func (r *Run) steppingFrom(state *session.State) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state == state && r.attempt != nil
}
