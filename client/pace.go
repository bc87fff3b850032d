package client

import (
	"sync/atomic"
	"time"
)

const (
	firstLead = 1 << 20
	// paceWait is longer than a nearby server takes to answer a chunk.
	paceWait = 3 * time.Millisecond
)

// pace keeps the sender of a step only a little ahead of the answers. Bytes that queue in between fall out of
// the CPU's cache, which costs a nearby server a fifth of its speed. Whenever no answer comes soon, as on a
// long link, the lead that is allowed doubles.
type pace struct {
	sent, lead int64
	answered   atomic.Int64
	progress   chan struct{}
	timer      *time.Timer
}

func newPace() *pace {
	return &pace{lead: firstLead, progress: make(chan struct{}, 1), timer: time.NewTimer(paceWait)}
}

// send waits until more bytes may go. It does nothing on a nil pace.
func (p *pace) send(bytes int) {
	if p == nil {
		return
	}
	for p.sent += int64(bytes); p.sent-p.answered.Load() > p.lead; {
		p.timer.Reset(paceWait)
		select {
		case <-p.progress:
		case <-p.timer.C:
			p.lead *= 2
		}
	}
}

func (p *pace) answer(bytes int) {
	p.answered.Add(int64(bytes))
	select {
	case p.progress <- struct{}{}:
	default:
	}
}
