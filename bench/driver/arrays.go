//go:build linux

package main

import (
	"golang.org/x/sys/unix"

	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
)

// passElements keeps a gradient's block in the core's own cache between passes.
const passElements = 32 << 10

func onHugePages(values []float32) []float32 {
	array := make([]float32, len(values))
	_ = unix.Madvise(tensor.Bytes(array), unix.MADV_HUGEPAGE) // Only a hint.
	copy(array, values)
	return array
}

func (j *job) gradientsOnHugePages() [2][]float32 {
	gradients := j.gradients()
	return [2][]float32{onHugePages(gradients[0][only].Float32s()), onHugePages(gradients[1][only].Float32s())}
}

// freshSlots is a state for `sgd`, whose first step overwrites the velocity.
func freshSlots(initial []float32) optimizer.Slots[float32] {
	return optimizer.Slots[float32]{Parameters: onHugePages(initial), Velocity: onHugePages(initial)}
}

func cut(s optimizer.Slots[float32], from, to int) optimizer.Slots[float32] {
	return optimizer.Slots[float32]{Parameters: s.Parameters[from:to], Velocity: s.Velocity[from:to]}
}
