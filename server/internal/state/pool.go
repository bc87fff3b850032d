package state

import (
	"container/list"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/optstate/optstate/server/internal/offheap"
	"github.com/optstate/optstate/server/internal/parts"
)

// Spilled is bytes that were moved out of memory.
type Spilled interface {
	io.ReaderAt
	io.Closer
}

// Pool is the memory of one session's states. It holds twice the current state: the state and a spare. Slow
// readers of older states may raise that to three times, past which their blocks are spilled.
type Pool struct {
	// Admit may refuse to let a state grow to a size, before anything is allocated for it.
	Admit func(stateBytes int64) error
	// AdmitOverhead, if set, may refuse memory that the session holds beside its tensors.
	AdmitOverhead func(use Use, bytes int64) error
	// MaxTensors, if set, bounds the tensors in a state.
	MaxTensors int
	// Shelf holds the values of saved states. For a session that is being created, NewShelf makes it when needed.
	Shelf    *parts.Shelf
	NewShelf func() (*parts.Shelf, error)
	// MaxSavedBytes, if set, bounds a saved state.
	MaxSavedBytes int64
	// Spill takes a copy of bytes that a slow reader still needs.
	Spill func([]byte) (Spilled, error)
	// Cache, if set, keeps the third copy of a cheap state from one snapshot to the next. Sessions share it.
	Cache *offheap.Cache

	mu         sync.Mutex
	stateBytes int64
	allocated  int64
	free       map[int64][][]byte
	// retired holds the blocks that only readers need, oldest first.
	retired      list.List
	retiredBytes int64
	// waitUntil is until when a step would rather wait for those than allocate.
	waitUntil time.Time
	// released, if anyone waits for that, is closed when the next block is.
	released chan struct{}
}

// Use is a kind of memory beside a session's tensors.
type Use int

const (
	// Description is a state's names, shapes, groups and harness state.
	Description Use = iota
	// OpenRound is the headers of the contributions that wait in a round.
	OpenRound
	Uses
)

// Reserve asks for room for a use to grow to a size.
func (p *Pool) Reserve(use Use, bytes int64) error {
	if p.AdmitOverhead == nil {
		return nil
	}
	return p.AdmitOverhead(use, bytes)
}

const (
	// spillSlack keeps the readers of small sessions from ever touching the disk.
	spillSlack = 4 << 20
	// freshBytesPerSecond is about how fast memory can be touched for the first time. A snapshot usually gives
	// its blocks back sooner.
	freshBytesPerSecond = 2 << 30
	// CheapBytes is the size of the largest cheap state.
	CheapBytes = 16 << 20
)

// IsCheap reports whether steps take a third copy of a state of this size rather than wait for its reader.
func IsCheap(stateBytes int64) bool { return 0 < stateBytes && stateBytes <= CheapBytes }

// block is the memory of one slot of one tensor, shared by the states in which it is the same.
type block struct {
	pool *Pool
	size int64
	refs atomic.Int32
	// entry is the block's place among the retired. The pool's lock guards it.
	entry *list.Element

	// mu keeps a spill from taking data from under a reader. Only retired blocks are spilled, so attempts,
	// which use none, do without it.
	mu      sync.RWMutex
	data    []byte
	spilled Spilled
}

// Advance makes next the session's current state in place of previous, which it releases. Either may be nil.
func (p *Pool) Advance(previous, next *State) {
	var stateBytes int64
	if next != nil {
		_, stateBytes = next.Size()
	}
	p.mu.Lock()
	p.stateBytes = stateBytes
	if previous != nil {
		p.retire(previous, next)
		p.waitUntil = time.Now().Add(time.Duration(float64(stateBytes) / freshBytesPerSecond * float64(time.Second)))
	}
	p.mu.Unlock()
	previous.Release()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trim(p.allowance())
}

// allowance is what the pool keeps. While a reader holds an old state that includes a spare beside it, which every
// step would otherwise have to wait for and allocate anew.
func (p *Pool) allowance() int64 { return 2*p.stateBytes + min(p.retiredBytes, p.stateBytes) }

// Retire says that a state that was never current will now only be read, but for what it shares with live, which may
// be nil.
func (p *Pool) Retire(s, live *State) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.retire(s, live)
}

func (p *Pool) retire(s, successor *State) {
	for i := range s.Tensors {
		later := successor.counterpart(s, i)
		for slot, b := range s.Tensors[i].blocks {
			kept := later != nil && later.blocks[slot] == b
			if b != nil && !kept && b.entry == nil {
				b.entry = p.retired.PushBack(b)
				p.retiredBytes += b.size
			}
		}
	}
}

// unlist takes a block out of the retired, if it is there.
func (p *Pool) unlist(b *block) {
	if b.entry != nil {
		p.retired.Remove(b.entry)
		b.entry, p.retiredBytes = nil, p.retiredBytes-b.size
	}
}

// acquire returns a block with arbitrary contents.
func (p *Pool) acquire(size int64) (*block, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	limit := 3*p.stateBytes + spillSlack
	for len(p.free[size]) == 0 {
		wait := time.Until(p.waitUntil)
		if wait > 0 && !IsCheap(p.stateBytes) && p.retired.Len() > 0 && p.allocated >= 2*p.stateBytes {
			p.awaitRelease(wait)
			continue
		}
		p.trim(limit - size)
		if p.allocated+size > limit && p.retired.Len() > 0 {
			if err := p.spillOldest(); err != nil {
				return nil, err
			}
			continue
		}
		data, err := p.allocate(size)
		if err != nil {
			return nil, err
		}
		p.shelve(data)
	}
	spares := p.free[size]
	b := &block{pool: p, size: size, data: spares[len(spares)-1]}
	spares[len(spares)-1], p.free[size] = nil, spares[:len(spares)-1]
	b.retain()
	return b, nil
}

func (p *Pool) allocate(size int64) (data []byte, err error) {
	if p.Cache != nil {
		data = p.Cache.Take(size)
	}
	if data == nil {
		data, err = offheap.Allocate(size)
	}
	p.allocated += int64(len(data))
	return data, err
}

func (p *Pool) giveBack(data []byte) {
	p.allocated -= int64(len(data))
	if p.Cache != nil && IsCheap(p.stateBytes) {
		p.Cache.Put(data)
	} else {
		offheap.Free(data)
	}
}

// awaitRelease needs mu, and lets go of it until a block is released or the time is up.
func (p *Pool) awaitRelease(wait time.Duration) {
	if p.released == nil {
		p.released = make(chan struct{})
	}
	released := p.released
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-released:
	case <-time.After(wait):
	}
}

func (p *Pool) spillOldest() error {
	b := p.retired.Front().Value.(*block)
	spilled, err := p.Spill(b.data)
	if err != nil {
		return err
	}
	p.unlist(b)
	b.mu.Lock()
	defer b.mu.Unlock()
	p.shelve(b.data)
	b.data, b.spilled = nil, spilled
	return nil
}

func (p *Pool) shelve(data []byte) {
	if p.free == nil {
		p.free = map[int64][][]byte{}
	}
	p.free[int64(len(data))] = append(p.free[int64(len(data))], data)
}

// trim gives back spare memory until at most limit is allocated.
func (p *Pool) trim(limit int64) {
	if p.allocated <= limit {
		return
	}
	for size, spares := range p.free {
		for len(spares) > 0 && p.allocated > limit {
			p.giveBack(spares[len(spares)-1])
			spares[len(spares)-1], spares = nil, spares[:len(spares)-1]
		}
		p.free[size] = spares
	}
}

// Allocated returns the bytes that the pool holds.
func (p *Pool) Allocated() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.allocated
}

func (b *block) retain() { b.refs.Add(1) }

func (b *block) release() {
	if b.refs.Add(-1) > 0 {
		return
	}
	p := b.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unlist(b)
	switch {
	case b.spilled != nil:
		_ = b.spilled.Close() // Nobody will read it again.
	case p.allocated > p.allowance():
		p.giveBack(b.data)
	default:
		p.shelve(b.data)
	}
	b.data = nil
	if p.released != nil {
		close(p.released)
		p.released = nil
	}
}

func (b *block) read(dst []byte, offset int64) error {
	if b == nil {
		clear(dst)
		return nil
	}
	b.mu.RLock()
	defer b.mu.RUnlock()
	if b.spilled != nil {
		_, err := b.spilled.ReadAt(dst, offset)
		return err
	}
	copy(dst, b.data[offset:offset+int64(len(dst))])
	return nil
}
