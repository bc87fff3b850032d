package bench_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
)

// BenchmarkRound times a pass of four Go workers over 3.9M parameters on loopback, so what is left of it when links
// cost nothing. The workers' own encoding is part of that.
func BenchmarkRound(b *testing.B) {
	for _, setting := range []struct {
		name   string
		rounds client.Rounds
	}{
		{"float32", client.Rounds{}},
		{"median", client.Rounds{Aggregate: client.Median}},
		{"int4", client.Rounds{Wire: client.WireInt4, Outlier: 100}},
		{"int4 in 4 fragments", client.Rounds{Wire: client.WireInt4, Outlier: 100, Fragments: 4}},
	} {
		b.Run(setting.name, func(b *testing.B) { timePasses(b, setting.rounds) })
	}
}

func timePasses(b *testing.B, rounds client.Rounds) {
	rounds.Workers = 4
	model := client.Tensors{}
	for i := range 60 {
		values := make([]float32, 65_000)
		for j := range values {
			values[j] = rand.Float32()
		}
		model[fmt.Sprint("t", i)] = client.NewTensor(values)
	}
	address := servertest.StartProcess(b).Address
	outer := &client.Hyperparameters{Lr: new(0.7), Momentum: new(0.9), Nesterov: new(true)}
	state := &client.State{Rule: optimizer.SGD, Groups: []*client.Hyperparameters{outer}, Parameters: model}
	servertest.Create(b, servertest.Connect(b, address), "fed", state, client.WithSettings(client.Settings{Rounds: &rounds}))
	var workers []*client.Session
	for i := range rounds.Workers {
		workers = append(workers, servertest.Open(b, servertest.Connect(b, address), "fed", client.AsWorker(fmt.Sprint(i))))
	}
	pass := func() {
		var group errgroup.Group
		for _, s := range workers {
			group.Go(func() (err error) {
				for i := uint32(0); i < max(1, rounds.Fragments) && err == nil; i++ {
					gradients := client.Tensors{}
					for _, name := range s.Fragment() {
						gradients[name] = model[name]
					}
					_, err = s.Step(b.Context(), gradients)
				}
				return err
			})
		}
		require.NoError(b, group.Wait())
	}
	for range 3 {
		pass()
	}
	for b.Loop() {
		pass()
	}
}
