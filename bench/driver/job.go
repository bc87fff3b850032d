//go:build linux

package main

import (
	"bytes"
	"fmt"
	"maps"
	"slices"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/optimizer"
)

// job is the Job of workload.py.
type job struct {
	Address           string
	Shapes            [][]int
	Warmup, Steps     int
	Rule              optimizer.Rule
	Hyperparameters   *client.Hyperparameters
	Durable           bool
	Wire              string
	Sessions, Workers int
	ChunkBytes        int `json:"chunk_bytes"`
	// Patterns holds one period of the initial parameters and of each gradient.
	Patterns [3][]byte
}

func (j *job) turn(lane, step int) int {
	if j.Workers > 0 {
		step += lane
	}
	return step % 2
}

func (j *job) hyperparameters() optimizer.Hyperparameters {
	h, given := j.Rule.Defaults(), j.Hyperparameters
	h.LR, h.Momentum = given.GetLr(), given.GetMomentum()
	h.Nesterov, h.WeightDecay = given.GetNesterov(), given.GetWeightDecay()
	return h
}

func (j *job) initial() client.Tensors { return j.tile(j.Patterns[0]) }

func (j *job) gradients() [2]client.Tensors {
	return [2]client.Tensors{j.tile(j.Patterns[1]), j.tile(j.Patterns[2])}
}

func (j *job) tile(pattern []byte) client.Tensors {
	period, offset := tensor.View[float32](pattern), 0
	tensors := client.Tensors{}
	for i, shape := range j.Shapes {
		size := 1
		for _, length := range shape {
			size *= length
		}
		values := make([]float32, size)
		for rest := values; len(rest) > 0; {
			n := copy(rest, period[offset:])
			rest, offset = rest[n:], (offset+n)%len(period)
		}
		tensors[fmt.Sprintf("t%04d", i)] = client.NewTensor(values, shape...)
	}
	return tensors
}

// fold checks that tensors repeat a period, and returns it. It takes a nil period from the tensors.
func (j *job) fold(tensors client.Tensors, period []byte) ([]byte, error) {
	length, offset := len(j.Patterns[0]), 0
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		for rest := tensor.Bytes(tensors[name].Float32s()); len(rest) > 0; {
			n := min(len(rest), length-offset)
			if len(period) < length {
				period = append(period, rest[:n]...)
			} else if !bytes.Equal(rest[:n], period[offset:offset+n]) {
				return nil, fmt.Errorf("tensor %s is wrong: elements with the same inputs ended with different bits",
					name)
			}
			rest, offset = rest[n:], (offset+n)%length
		}
	}
	return period, nil
}
