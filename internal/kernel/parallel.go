package kernel

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

const (
	// serialBytes is the size up to which waking another core costs more than it saves.
	serialBytes = 1 << 20
	// blockLength is the number of elements that a core claims at a time.
	blockLength = 1 << 15
)

func isLarge[T Float](s []T) bool {
	return len(s) > serialBytes/int(unsafe.Sizeof(s[0]))
}

// inParallel covers [0, n) with calls of work. Cores claim blocks as they
// become free, so one that starts late delays nobody, and the blocks' sums are
// added in order, so the total does not depend on who took which.
func inParallel(n int, work func(from, to int) Sums) Sums {
	blocks := make([]Sums, (n+blockLength-1)/blockLength)
	var claimed atomic.Int64
	var unfinished sync.WaitGroup
	unfinished.Add(len(blocks))
	drain := func() {
		for {
			i := int(claimed.Add(1)) - 1
			if i >= len(blocks) {
				return
			}
			blocks[i] = work(i*blockLength, min((i+1)*blockLength, n))
			unfinished.Done()
		}
	}
	for range min(runtime.GOMAXPROCS(0), len(blocks)) - 1 {
		go drain()
	}
	drain()
	unfinished.Wait()

	var total Sums
	for _, block := range blocks {
		total.add(block)
	}
	return total
}
