package main

import (
	"os"
	"runtime"
	"runtime/debug"
)

// ballast is never touched, so it takes no memory. It spaces out the collections of a small heap.
var ballast []byte //nolint:unused // Only its size counts.

// tuneRuntime suits Go's runtime to a server, but leaves alone what Go's own variables set.
func tuneRuntime() {
	if os.Getenv("GOMAXPROCS") == "" {
		// A goroutine keeps its processor through most of a quick sync, which leaves cores idle under many sessions.
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 4)
	}
	if os.Getenv("GOGC") == "" {
		// A large heap is mostly buffers, which cost nothing to mark, and should not double.
		debug.SetGCPercent(20)
		ballast = make([]byte, 24<<20)
	}
}
