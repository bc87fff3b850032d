package client_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"sync"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// exampleClient stands for client.Connect(ctx, client.DefaultAddress), with a server of the example's own.
func exampleClient() (c *client.Client, done func()) {
	data := must(os.MkdirTemp("", "optstate-example-"))
	address, stop, err := servertest.Serve(server.Config{Data: data})
	check(err)
	c = must(client.Connect(context.Background(), address))
	return c, func() { check(errors.Join(c.Close(), stop(), os.RemoveAll(data))) }
}

func Example() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	// Resume opens the run if it exists, so the same program starts it and continues it.
	s := must(c.Create(ctx, "run", &client.State{
		Rule:       optimizer.Nesterov,
		Groups:     []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}},
		Parameters: client.Tensors{"x": client.NewTensor([]float64{4})},
	}, client.Resume()))
	defer s.Close()

	for s.StepCount() < 4 {
		gradient := []float64{s.Probe()["x"].Float64s()[0]} // of x²/2
		must(s.Step(ctx, client.Tensors{"x": client.NewTensor(gradient)}))
		fmt.Println(s.StepCount(), s.Parameters()["x"].Float64s())
	}
	// Output:
	// 1 [2]
	// 2 [0.5]
	// 3 [-0.125]
	// 4 [-0.21875]
}

func ExampleSession_Minimize() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	s := must(c.Create(ctx, "run", &client.State{
		Rule:       optimizer.HeavyBall,
		Groups:     []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}},
		Parameters: client.Tensors{"x": client.NewTensor([]float64{4})},
	}))
	defer s.Close()

	result := must(s.Minimize(ctx, func(at client.Tensors) (client.Tensors, error) {
		return client.Tensors{"x": client.NewTensor([]float64{at["x"].Float64s()[0] - 3})}, nil
	}, client.Until{Steps: 1000, AbsTol: 1e-9}))
	fmt.Printf("%v %.6f\n", result.Converged, s.Parameters()["x"].Float64s())
	// Output: true [3.000000]
}

func ExampleSession_Rewind() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	s := must(c.Create(ctx, "run", &client.State{
		Rule:       optimizer.SGD,
		Groups:     []*client.Hyperparameters{{Lr: new(0.5)}},
		Parameters: client.Tensors{"x": client.NewTensor([]float32{4})},
	}))
	defer s.Close()

	must(s.Checkpoint(ctx, "before"))
	must(s.Step(ctx, client.Tensors{"x": client.NewTensor([]float32{1000})}))
	fmt.Println(s.Parameters()["x"].Float32s())
	check(s.Rewind(ctx, client.AtCheckpoint("before")))
	fmt.Println(s.Parameters()["x"].Float32s())
	// Output:
	// [-496]
	// [4]
}

func ExampleClient_Import() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	s := must(c.Create(ctx, "run", &client.State{
		Rule:       optimizer.Adam,
		Parameters: client.Tensors{"x": client.NewTensor([]float32{1, 2, 3, 4}, 2, 2)},
	}))
	defer s.Close()

	var file bytes.Buffer
	exported := must(s.Export(ctx, &file, client.ExportOptions{}))
	must(c.Import(ctx, "copy", &file, client.ImportOptions{}))
	fmt.Println(must(c.Handle("copy").Digest(ctx, client.Current())) == exported.Digest)
	// Output: true
}

func ExampleAsWorker() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	run := must(c.Create(ctx, "fed", &client.State{
		Rule:       optimizer.SGD,
		Groups:     []*client.Hyperparameters{{Lr: new(1.0)}},
		Parameters: client.Tensors{"x": client.NewTensor([]float32{0})},
	}, client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 2}})))

	contribute := func(name string, gradient float32, weight float64) {
		s := must(c.Open(ctx, "fed", client.AsWorker(name)))
		defer s.Close()
		must(s.Step(ctx, client.Tensors{"x": client.NewTensor([]float32{gradient})}, client.WithWeight(weight)))
	}
	var workers sync.WaitGroup
	workers.Go(func() { contribute("a", 4, 3) })
	workers.Go(func() { contribute("b", 8, 1) })
	workers.Wait()

	check(run.Refresh(ctx))
	fmt.Println(run.StepCount(), run.Parameters()["x"].Float32s())
	// Output: 1 [-5]
}

func ExampleError() {
	ctx := context.Background()
	c, done := exampleClient()
	defer done()

	s := must(c.Create(ctx, "run", &client.State{
		Rule:       optimizer.SGD,
		Parameters: client.Tensors{"x": client.NewTensor([]float64{1, 2})},
	}))
	defer s.Close()

	_, err := s.Step(ctx, client.Tensors{"x": client.NewTensor([]float64{0, math.NaN()})})
	if e, ok := errors.AsType[*client.Error](err); ok && errors.Is(err, client.ErrNotFinite) {
		fmt.Println(e.Tensor, e.Index, e.OutcomeUnknown, s.StepCount())
	}
	// Output: x 1 false 0
}
