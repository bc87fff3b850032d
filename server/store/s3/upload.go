package s3

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/store"
)

const (
	// window is how many parts of one record or snapshot travel at once.
	window      = 8
	smallBuffer = 64 << 10
)

// upload cuts what is written to it into parts, and sends them while more is written.
type upload struct {
	log   *sessionLog
	blob  blob
	bytes int64
	// rest is what does not yet fill a part.
	rest    *[]byte
	slots   chan struct{}
	sending sync.WaitGroup
	failure atomic.Pointer[error]
}

func (l *sessionLog) newUpload(b blob) *upload {
	return &upload{log: l, blob: b, rest: emptyBuffer(smallBuffer), slots: make(chan struct{}, window)}
}

func emptyBuffer(capacity int) *[]byte {
	buffer := bufpool.Get(capacity)
	*buffer = (*buffer)[:0]
	return buffer
}

func (u *upload) Write(p []byte) (int, error) {
	if len(*u.rest)+len(p) > cap(*u.rest) && cap(*u.rest) < partBytes {
		small := u.rest
		u.rest = emptyBuffer(partBytes)
		*u.rest = append(*u.rest, *small...)
		bufpool.Put(small)
	}
	for left := p; len(left) > 0; {
		if err := u.err(); err != nil {
			return len(p) - len(left), err
		}
		n := min(len(left), partBytes-len(*u.rest))
		*u.rest, left, u.bytes = append(*u.rest, left[:n]...), left[n:], u.bytes+int64(n)
		if len(*u.rest) == partBytes {
			u.send()
		}
	}
	return len(p), nil
}

// send starts to upload the rest as a part.
func (u *upload) send() {
	b, part, key := u.log.bucket, u.rest, u.blob.partKey(u.log.name, u.blob.Parts)
	u.slots <- struct{}{}
	b.uploads <- struct{}{}
	u.blob.Parts++
	u.rest = emptyBuffer(cap(*part))
	u.sending.Go(func() {
		object := seal(key, *part, 0)
		_, err := b.put(key, object, "")
		if errors.Is(err, errCondition) { // Nobody else has this key, so an earlier try may have got through.
			_, err = b.etag(key)
		}
		if err != nil {
			u.failure.CompareAndSwap(nil, new(storeError(err)))
		}
		bufpool.Put(part)
		<-b.uploads
		<-u.slots
	})
}

func (u *upload) err() error {
	if err := u.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (u *upload) wait() error {
	u.sending.Wait()
	return u.err()
}

// end frees the upload, and removes its parts if the outcome says that nothing refers to them.
func (u *upload) end(outcome error) {
	if u.rest == nil {
		return
	}
	u.sending.Wait()
	bufpool.Put(u.rest)
	u.rest = nil
	if outcome == nil || errors.Is(outcome, store.ErrUnknown) {
		return
	}
	var keys []string
	for index := range u.blob.Parts {
		keys = append(keys, u.blob.partKey(u.log.name, index))
	}
	_ = u.log.bucket.remove(keys) // If this fails, pruning finds them.
}
