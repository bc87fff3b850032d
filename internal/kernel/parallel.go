package kernel

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"
)

const (
	// SerialBytes is the size up to which waking another core costs more than it saves.
	SerialBytes = 1 << 20
	// blockLength is the number of elements that a core claims at a time.
	blockLength = 1 << 14
	// spinTime bounds every busy wait. It is longer than a block takes, and than a server spends between two chunks.
	spinTime = 200 * time.Microsecond
)

// processors is the limit that Go found at start-up, which a server raises only for goroutines that wait for a disk.
var processors = min(runtime.GOMAXPROCS(0), runtime.NumCPU())

// Cores returns how many cores the process can keep busy.
func Cores() int { return min(processors, runtime.GOMAXPROCS(0)) }

func isLarge[T Float](s []T) bool {
	return len(s) > SerialBytes/int(unsafe.Sizeof(s[0]))
}

// spin is a busy wait. It counts its turns too, since the clock stands still under testing/synctest.
type spin struct {
	began time.Time
	turns int
}

func startSpin() spin { return spin{began: time.Now()} }

func (s *spin) goesOn() bool {
	s.turns++
	return s.turns < int(spinTime/time.Nanosecond) && time.Since(s.began) < spinTime
}

// share is a run of blocks that one core takes first.
type share struct {
	next atomic.Int64
	end  int
	_    [112]byte // keeps the counters on different cache lines
}

// job is work that several cores divide. Each begins with a contiguous share, which
// its cache may hold from the last step, and then helps with the others, so a core
// that starts late delays nobody.
type job struct {
	length     int
	work       func(from, to int) Sums
	shares     []share
	sums       []Sums // by block
	joined     atomic.Int64
	unfinished atomic.Int64
	finished   chan struct{}
}

var (
	posted  atomic.Pointer[job] // the newest job, while it has blocks to claim
	helpers atomic.Int64        // the goroutines in help
)

// InParallel covers [0, length) with calls of work on up to so many cores. It adds the blocks' sums in
// order, so the total does not depend on who took which.
func InParallel(cores, length int, work func(from, to int) Sums) Sums {
	blocks := (length + blockLength - 1) / blockLength
	cores = min(cores, blocks)
	j := &job{
		length: length, work: work, shares: make([]share, cores), sums: make([]Sums, blocks),
		finished: make(chan struct{}),
	}
	j.unfinished.Store(int64(blocks))
	for i := range j.shares {
		j.shares[i].next.Store(int64(blocks * i / cores))
		j.shares[i].end = blocks * (i + 1) / cores
	}
	posted.Store(j)
	if missing := cores - 1 - int(helpers.Load()); missing > 0 {
		// One too many, because the scheduler reserves the newest goroutine for this
		// core, and an idle core sleeps before it steals that one.
		for range missing + 1 {
			go help(cores - 1)
		}
	}
	j.drain(0)
	posted.CompareAndSwap(j, nil)
	j.wait()

	var total Sums
	for _, block := range j.sums {
		total.Add(block)
	}
	return total
}

// help works on posted jobs until none has come for spinTime. A model's tensors come
// one right after another, and waking a core takes as long as updating a million
// elements.
func help(limit int) {
	defer helpers.Add(-1)
	if int(helpers.Add(1)) > limit {
		return
	}
	var last *job
	for idle := startSpin(); idle.goesOn(); {
		if j := posted.Load(); j != nil && j != last {
			j.drain(int(j.joined.Add(1)))
			last, idle = j, startSpin()
		}
	}
}

func (j *job) drain(first int) {
	done := int64(0)
	for i := range j.shares {
		s := &j.shares[(first+i)%len(j.shares)]
		for block := int(s.next.Add(1)) - 1; block < s.end; block = int(s.next.Add(1)) - 1 {
			j.sums[block] = j.work(block*blockLength, min((block+1)*blockLength, j.length))
			done++
		}
	}
	if done > 0 && j.unfinished.Add(-done) == 0 {
		close(j.finished)
	}
}

// wait spins first: a goroutine that parks wakes on the core that woke it, away
// from its cached share.
func (j *job) wait() {
	for idle := startSpin(); idle.goesOn(); {
		if j.unfinished.Load() == 0 {
			return
		}
	}
	<-j.finished
}
