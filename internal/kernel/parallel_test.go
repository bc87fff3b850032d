package kernel

import (
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

func TestConcurrentJobsCoverEachElementOnce(t *testing.T) {
	defer goleak.VerifyNone(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, cores := range []int{1, 2, 7} {
		runtime.GOMAXPROCS(cores)
		var callers sync.WaitGroup
		for caller := range 4 {
			callers.Go(func() {
				const jobs = 10
				visits := make([]uint8, (3*caller+1)*blockLength+caller)
				for range jobs {
					total := InParallel(cores, len(visits), func(from, to int) Sums {
						for i := from; i < to; i++ {
							visits[i]++
						}
						return Sums{Gradient: float64(to - from)}
					})
					assert.Equal(t, len(visits), int(total.Gradient))
				}
				assert.Equal(t, []uint8{jobs}, slices.Compact(visits))
			})
		}
		callers.Wait()
	}
}

func TestHelpersEndWhileTheClockStandsStill(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	synctest.Test(t, func(t *testing.T) {
		InParallel(2, 4*blockLength, func(int, int) Sums { return Sums{} })
		synctest.Wait()
		assert.Zero(t, helpers.Load())
	})
}
