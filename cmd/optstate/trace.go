package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

const traceCleanupTimeout = 5 * time.Second

type traceOptions struct {
	credentials
	rule, start, center, curvature, velocity, lr, momentum string
	steps                                                  count
	noGuard, exact                                         bool
	address, session                                       string
	output
}

func traceCommand() *cobra.Command {
	o := traceOptions{steps: 4}
	cmd := &cobra.Command{
		Use:   "trace",
		Short: "Run a momentum rule on a quadratic, and print every step",
		Long: "Run a momentum rule on f(x) = ½ Σ curvature·(x − center)², and print every step. " +
			"The steps go through a\n" +
			"real session, on a server of the command's own unless --server is given. Numbers are written as 0.8 or\n" +
			"4/5, and vectors as 2,1. A row's probe and g belong to the update that led to it.",
		Example: "  optstate trace --rule heavy-ball --start 4 --center 0 --curvature 1 --lr 0.5 --momentum 0.5 " +
			"--steps 4\n" +
			"  optstate trace --rule momentum --start 2,1 --curvature 1,4 --lr 1/4 --momentum 4/5 --steps 2 --exact",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.trace(cmd.Context()) },
	}
	o.register(cmd)
	shareEnv(cmd)
	flags := cmd.Flags()
	flags.StringVar(&o.rule, "rule", string(optimizer.HeavyBall), "the `rule`: momentum, heavy-ball or nesterov")
	flags.StringVar(&o.start, "start", "4", "the starting `vector`")
	flags.StringVar(&o.center, "center", "", "the `vector` at which f is least (default zeros)")
	flags.StringVar(&o.curvature, "curvature", "", "the `vector` of curvatures (default ones)")
	flags.StringVar(&o.velocity, "velocity", "", "the starting velocity `vector` (default zeros)")
	flags.StringVar(&o.lr, "lr", "0.5", "the learning rate, a `number`")
	flags.StringVar(&o.momentum, "momentum", "0.5", "the momentum, a `number`")
	flags.Var(&o.steps, "steps", "how many steps to take")
	flags.BoolVar(&o.noGuard, "no-guard", false, "allow a learning rate above 1/L, where L is the largest curvature")
	flags.BoolVar(&o.exact, "exact", false, "compute in fractions, without a server")
	flags.BoolVar(&o.json, "json", false, "print JSON, at full precision")
	flags.StringVar(&o.address, "server", "", "`address` of a server to step through")
	flags.StringVar(&o.session, "session", "", "leave the run on that server, under this `name`")
	cmd.MarkFlagsMutuallyExclusive("exact", "server")
	return cmd
}

func (o *traceOptions) trace(ctx context.Context) (err error) {
	if o.session != "" && o.address == "" {
		return failf(errUsage, "--session needs --server")
	}
	var result fmt.Stringer
	if o.exact {
		result, err = o.solveExact()
	} else {
		result, err = o.solve(ctx)
	}
	if err != nil {
		return err
	}
	if o.json {
		return printJSON(result)
	}
	_, err = fmt.Println(result)
	return err
}

// traceInputs is the numbers of a problem, in either arithmetic.
type traceInputs[N any] struct {
	start, center, curvature, velocity []N
	lr, momentum                       N
}

func parseTrace[N any](
	o *traceOptions, number func(string) (N, error), vector func(string) ([]N, error),
) (in traceInputs[N], err error) {
	check := func(flag string, parseErr error) {
		if err == nil && parseErr != nil {
			err = failf(errUsage, "--%s: %v", flag, parseErr)
		}
	}
	var parseErr error
	in.start, parseErr = vector(o.start)
	check("start", parseErr)
	filled := func(flag, text, fill string) []N {
		if text == "" {
			text = fill + strings.Repeat(","+fill, max(len(in.start)-1, 0))
		}
		values, parseErr := vector(text)
		check(flag, parseErr)
		return values
	}
	in.center = filled("center", o.center, "0")
	in.curvature = filled("curvature", o.curvature, "1")
	in.velocity = filled("velocity", o.velocity, "0")
	in.lr, parseErr = number(o.lr)
	check("lr", parseErr)
	in.momentum, parseErr = number(o.momentum)
	check("momentum", parseErr)
	return in, err
}

func (o *traceOptions) stepCount() int { return int(min(o.steps, math.MaxInt)) }

func invalidProblem(err error) error {
	if _, ok := errors.AsType[*quadratic.GuardError](err); ok {
		return failf(errUsage, "%v; --no-guard allows it", err)
	}
	return failf(errUsage, "%v", err)
}

func (o *traceOptions) solveExact() (fmt.Stringer, error) {
	in, err := parseTrace(o, quadratic.ParseNumber, quadratic.ParseVector)
	if err != nil {
		return nil, err
	}
	problem := quadratic.ExactProblem{
		Rule: optimizer.Rule(o.rule), Start: in.start, Center: in.center,
		Curvature: in.curvature, Velocity: in.velocity,
		LR: in.lr, Momentum: in.momentum, Steps: o.stepCount(), NoGuard: o.noGuard,
	}
	if err := problem.Validate(); err != nil {
		return nil, invalidProblem(err)
	}
	return quadratic.SolveExact(problem)
}

func (o *traceOptions) solve(ctx context.Context) (result fmt.Stringer, err error) {
	in, err := parseTrace(o, quadratic.ParseFloat, quadratic.ParseFloats)
	if err != nil {
		return nil, err
	}
	problem := quadratic.Problem{
		Rule: optimizer.Rule(o.rule), Start: in.start, Center: in.center,
		Curvature: in.curvature, Velocity: in.velocity,
		LR: in.lr, Momentum: in.momentum, Steps: o.stepCount(), NoGuard: o.noGuard,
	}
	if err := problem.Validate(); err != nil {
		return nil, invalidProblem(err)
	}
	run := func(c *client.Client) (err error) {
		result, err = o.solveThrough(ctx, c, problem)
		return err
	}
	if o.address != "" {
		err = target{address: o.address, retry: defaultRetry, credentials: o.credentials}.use(ctx, run)
		return result, err
	}
	data, err := os.MkdirTemp("", "optstate-trace-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(data)
	err = embed(ctx, data, run)
	return result, err
}

func (o *traceOptions) solveThrough(
	ctx context.Context, c *client.Client, p quadratic.Problem,
) (result quadratic.Result, err error) {
	session, err := c.Create(ctx, cmp.Or(o.session, "trace-"+rand.Text()), &client.State{
		Rule:       p.Rule,
		Groups:     []*client.Hyperparameters{{Lr: &p.LR, Momentum: &p.Momentum}},
		Parameters: client.Tensors{"x": client.NewTensor(p.Start)},
		Velocity:   client.Tensors{"x": client.NewTensor(p.Velocity)},
	}, client.WithVelocity())
	if err != nil {
		return result, err
	}
	defer session.Close()
	result, err = quadratic.SolveWith(p, sessionStepper{ctx, session})
	if o.session == "" {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), traceCleanupTimeout)
		defer cancel()
		err = cmp.Or(err, session.Delete(ctx))
	}
	return result, err
}

// sessionStepper has a session make the solver's updates.
type sessionStepper struct {
	ctx     context.Context
	session *client.Session
}

func (s sessionStepper) Probe() []float64 { return s.session.Probe()["x"].Float64s() }

func (s sessionStepper) Step(gradient []float64) (x, v []float64, err error) {
	_, err = s.session.Step(s.ctx, client.Tensors{"x": client.NewTensor(gradient)})
	return s.session.Parameters()["x"].Float64s(), s.session.Velocity()["x"].Float64s(), err
}
