// Digits trains a classifier through an optstate server, kills the server partway, and shows that the run
// still ends with the bits of one that was never interrupted.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
)

const (
	killStep    = 60
	replaceStep = 300
	lastStep    = 600
)

func main() {
	log.SetFlags(0)
	var err error
	if len(os.Args) == 4 && os.Args[1] == "serve" {
		err = serve(os.Args[2], os.Args[3])
	} else {
		err = run()
	}
	if err != nil {
		log.Fatal(err)
	}
}

type experiment struct {
	client         *client.Client
	server         *serverProcess
	training, test []digit
}

// train creates the named run or resumes it, and steps it until the given step.
func (e *experiment) train(ctx context.Context, name string, until uint64, afterStep func(step uint64)) error {
	session, err := e.client.Create(ctx, name, &client.State{
		Rule:       optimizer.Nesterov,
		Groups:     []*client.Hyperparameters{{Lr: new(0.05), Momentum: new(0.9)}},
		Parameters: randomNetwork().tensors(),
	}, client.Resume())
	if err != nil {
		return err
	}
	defer session.Close()
	for session.StepCount() < until {
		gradient, loss := networkOf(session.Probe()).gradient(batch(e.training, session.StepCount()))
		if _, err := session.Step(ctx, gradient.tensors(), client.WithMetric("loss", loss)); err != nil {
			return err
		}
		if afterStep != nil {
			afterStep(session.StepCount())
		}
	}
	return nil
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	data, err := os.MkdirTemp("", "optstate-digits-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(data)
	e := experiment{server: &serverProcess{data: data, address: "127.0.0.1:0"}}
	if e.training, e.test, err = loadDigits(); err != nil {
		return err
	}
	if err := e.server.start(); err != nil {
		return err
	}
	defer e.server.kill()
	if e.client, err = client.Connect(ctx, e.server.address); err != nil {
		return err
	}
	defer e.client.Close()

	fmt.Printf("steady:    %d steps of Nesterov momentum on %d digits\n", lastStep, len(e.training))
	if err := e.train(ctx, "steady", lastStep, nil); err != nil {
		return err
	}
	if err := e.trainThroughCrash(ctx); err != nil {
		return err
	}
	if err := e.trainWithoutVelocity(ctx); err != nil {
		return err
	}
	return e.report(ctx)
}

// trainThroughCrash runs the same loop, which has no code for failures: the client retries by itself.
func (e *experiment) trainThroughCrash(ctx context.Context) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		return e.train(groupCtx, "killed", replaceStep, func(step uint64) {
			if step == killStep {
				fmt.Printf("killed:    kill -9 to the server at step %d; another starts on the same directory\n", step)
				e.server.kill()
				group.Go(e.server.start)
			}
		})
	})
	if err := group.Wait(); err != nil {
		return err
	}
	fmt.Printf("           a new trainer takes over at step %d\n", replaceStep)
	return e.train(ctx, "killed", lastStep, nil)
}

// trainWithoutVelocity resumes as a program would that had saved only its weights.
func (e *experiment) trainWithoutVelocity(ctx context.Context) error {
	fmt.Printf("forgetful: resumes at step %d with the parameters, but not the velocity\n", killStep)
	state, err := e.client.Handle("killed").State(ctx, client.AtStep(killStep))
	if err != nil {
		return err
	}
	state.Velocity = nil
	session, err := e.client.Create(ctx, "forgetful", state)
	if err != nil {
		return err
	}
	session.Close()
	return e.train(ctx, "forgetful", lastStep, nil)
}

func (e *experiment) report(ctx context.Context) error {
	steady, err := e.client.Handle("steady").State(ctx, client.Current())
	if err != nil {
		return err
	}
	fmt.Printf("\n%-10s  %-8s  %-20s  %s\n", "run", "accuracy", "distance from steady", "digest of the final state")
	digests := map[string]string{}
	for _, name := range []string{"steady", "killed", "forgetful"} {
		state, err := e.client.Handle(name).State(ctx, client.Current())
		if err != nil {
			return err
		}
		if digests[name], err = e.client.Handle(name).Digest(ctx, client.Current()); err != nil {
			return err
		}
		fmt.Printf("%-10s  %7.1f%%  %-20.3g  %.24s\n", name, 100*networkOf(state.Parameters).accuracy(e.test),
			distance(state.Parameters, steady.Parameters), digests[name])
	}
	if digests["killed"] != digests["steady"] {
		return errors.New("the killed run differs from the steady one")
	}
	fmt.Println("\nThe killed run ended with the same bits as the steady one.")
	return nil
}

func distance(a, b client.Tensors) (norm float64) {
	for name := range a {
		other := b[name].Float32s()
		for i, value := range a[name].Float32s() {
			norm = math.Hypot(norm, float64(value-other[i]))
		}
	}
	return norm
}
