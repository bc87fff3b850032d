package state

import (
	"fmt"
	"os"

	"github.com/optstate/optstate/internal/kernel"
)

const (
	// sharedModelBytes is the size from which an update waits for memory, which several cores fetch faster than one.
	// A smaller model is quickest on the core whose cache holds it.
	sharedModelBytes = 16 << 20
	// maxUpdateCores is where the chunk's other work, which stays on one core, takes most of the time.
	maxUpdateCores = 4
)

// updateCores returns how many cores should share an attempt's updates. It takes only idle ones, because an update
// that is shared with a busy core is slower than one that is not shared.
func updateCores(modelBytes int64, stored bool) int {
	cores := kernel.Cores()
	if !stored {
		cores-- // The transport needs one, although it may be resting now.
	}
	if modelBytes < sharedModelBytes || cores <= 1 {
		return 1
	}
	return max(1, min(cores, maxUpdateCores, kernel.Cores()-otherRunningThreads()))
}

// otherRunningThreads counts those of the whole host. Where the system does not say, it is 0.
func otherRunningThreads() int {
	load, _ := os.ReadFile("/proc/loadavg")
	var average float64
	running := 1
	_, _ = fmt.Sscanf(string(load), "%f %f %f %d/", &average, &average, &average, &running)
	return max(running-1, 0)
}
