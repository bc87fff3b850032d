package parts

import (
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/store"
)

const (
	// partsAtOnce matters on S3, where parts are small and each takes a request.
	partsAtOnce = 8
	// queuedWrites lets the disk go on while the next bytes are hashed.
	queuedWrites = 2
)

// packWriter appends bytes to the parts of a new pack, on goroutines of its own.
type packWriter struct {
	objects store.Objects
	name    string
	// expected is a guess at the size of the pack.
	expected int64

	parts   []*storagev1.Part
	written int64
	queue   chan queued
	writers errgroup.Group
	failure atomic.Pointer[error]
}

type queued struct {
	data []byte
	// buffer, if set, is returned once data has been written.
	buffer []byte
}

// add queues bytes, and returns the part and the offset where they will lie.
func (p *packWriter) add(write queued) (*storagev1.Part, int64) {
	size := int64(len(write.data))
	if p.queue == nil || int64(p.parts[len(p.parts)-1].GetBytes())+size > p.objects.BestSize() {
		p.startPart(size)
	}
	part := p.parts[len(p.parts)-1]
	offset := int64(part.GetBytes())
	part.Bytes += uint64(size)
	p.written += size
	p.queue <- write
	return part, offset
}

func (p *packWriter) startPart(least int64) {
	p.endPart()
	part := &storagev1.Part{Name: fmt.Sprintf("%s-%d", p.name, len(p.parts))}
	if len(p.parts) == 0 {
		p.writers.SetLimit(partsAtOnce)
	}
	p.parts = append(p.parts, part)
	queue := make(chan queued, queuedWrites)
	p.queue = queue
	name, expected := part.GetName(), min(max(p.expected-p.written, least), p.objects.BestSize())
	p.writers.Go(func() error {
		p.writePart(name, expected, queue)
		return nil
	})
}

func (p *packWriter) endPart() {
	if p.queue != nil {
		close(p.queue)
		p.queue = nil
	}
}

func (p *packWriter) writePart(name string, expected int64, queue <-chan queued) {
	object, err := p.objects.Create(name, expected)
	p.fail(err)
	for write := range queue {
		if p.err() == nil {
			_, err := object.Write(write.data)
			p.fail(err)
		}
		returnBuffer(write.buffer)
	}
	if err == nil && p.err() == nil {
		p.fail(object.Commit())
	} else if err == nil {
		object.Abort()
	}
}

// fail keeps the first error, and makes the writers give up.
func (p *packWriter) fail(err error) {
	if err != nil {
		p.failure.CompareAndSwap(nil, &err)
	}
}

func (p *packWriter) err() error {
	if err := p.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// finish returns once all parts are durable, or have been given up.
func (p *packWriter) finish() error {
	p.endPart()
	_ = p.writers.Wait() // They report through fail.
	for _, part := range p.parts {
		part.PackBytes = uint64(p.written)
	}
	return p.err()
}
