//go:build linux

package main

import (
	"context"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
)

// only names the tensor of a model that has one.
const only = "t0000"

func stepInProcess(ctx context.Context, j *job) (*outcome, error) {
	state, err := optimizer.New(j.Rule, j.hyperparameters(), j.initial()[only].Float32s())
	if err != nil {
		return nil, err
	}
	gradients := j.gradients()
	return race(ctx, j, lane{
		step: func(_ context.Context, turn int) error {
			_, err := state.StepInPlace(gradients[turn][only].Float32s())
			return err
		},
		parameters: func() client.Tensors { return client.Tensors{only: client.NewTensor(state.Parameters)} },
	})
}
