//go:build !amd64 || purego

package kernel

func runVectors[T Float](*Step, *Slots[T], *Slots[T], []T) (sums Sums, done int) { return Sums{}, 0 }

func probeVectors[T Float](_, _, _ []T, _ T) (done int) { return 0 }
