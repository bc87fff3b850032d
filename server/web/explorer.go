package web

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"net/http"
	"strings"

	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

const (
	// maxConcurrentTraces leaves the other cores to training, however many visitors drag a slider.
	maxConcurrentTraces = 1
	// exactBudget bounds how many bits a fraction may gain over a run. Later steps are in binary64 alone.
	exactBudget = 1500
	// edge is how near 1 a spectral radius must be for rounding to hide which side it is on.
	edge = 1e-12
)

type traced struct {
	Center    numbers     `json:"center"`
	Curvature numbers     `json:"curvature"`
	LR        float64     `json:"lr"`
	Momentum  float64     `json:"momentum"`
	Runs      []tracedRun `json:"runs"`
}

type tracedRun struct {
	Rule string `json:"rule"`
	// Frames has the start, then one for each step. Exact has as many as fit exactBudget.
	Frames []frame[numbers]    `json:"frames"`
	Exact  []frame[[]*big.Rat] `json:"exact"`
	// Overflow is the step that binary64 could not hold, if the frames end before it.
	Overflow  int         `json:"overflow,omitempty"`
	Stability []stability `json:"stability"`
	// Command prints the same run in a terminal.
	Command string `json:"command"`
}

// frame is a state, with the terms of the step that led to it.
type frame[V any] struct {
	X    V `json:"x"`
	V    V `json:"v"`
	Loss V `json:"loss"` // of one element

	Probe    V `json:"probe,omitempty"`
	Gradient V `json:"gradient,omitempty"`
	// Carry is how far the previous velocity alone would move. With GradientTerm it adds up to Displacement.
	Carry        V `json:"carry,omitempty"`
	GradientTerm V `json:"gradientTerm,omitempty"`
	Displacement V `json:"displacement,omitempty"`
}

// stability describes one coordinate in the long run.
type stability struct {
	Radius  float64 `json:"radius"`
	Verdict string  `json:"verdict"` // converges, diverges, edge or flat
}

func (p *page) trace(r *http.Request) (any, error) {
	rules, problem, err := parseTraceRequest(r.URL.Query())
	if err != nil {
		return nil, err
	}
	select {
	case p.tracing <- struct{}{}:
		defer func() { <-p.tracing }()
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	floats := rounded(problem)
	result := traced{Center: floats.Center, Curvature: floats.Curvature, LR: floats.LR, Momentum: floats.Momentum}
	for _, rule := range rules {
		run, err := traceRule(rule, problem)
		if err != nil {
			return nil, invalid("%v", err)
		}
		result.Runs = append(result.Runs, run)
	}
	return result, nil
}

func traceRule(rule string, exact quadratic.ExactProblem) (run tracedRun, err error) {
	run.Rule, exact.Rule = rule, optimizer.Rule(rule)
	if rule == descent {
		exact.Rule, exact.Momentum = optimizer.Momentum, new(big.Rat)
	}
	problem := rounded(exact)
	solved, err := quadratic.Solve(problem)
	if overflow, ok := errors.AsType[*quadratic.StepError](err); ok {
		run.Overflow, problem.Steps = overflow.Step, overflow.Step-1
		solved, err = quadratic.Solve(problem)
	}
	if err != nil {
		return run, err
	}
	exact.Steps = problem.Steps
	run.Frames, run.Command = floatFrames(problem, solved.History), command(exact)
	run.Exact, err = exactFrames(exact)
	if err != nil {
		return run, err
	}
	run.Stability, err = judge(problem)
	return run, err
}

func floatFrames(p quadratic.Problem, rows []quadratic.Row) []frame[numbers] {
	frames := make([]frame[numbers], len(rows))
	for k, row := range rows {
		f := frame[numbers]{X: row.X, V: row.V, Loss: numbers{row.F}, Probe: row.Probe, Gradient: row.G}
		for j, g := range row.G {
			carry := p.Momentum * rows[k-1].V[j]
			if p.Rule == optimizer.Momentum {
				carry *= -p.LR
			}
			f.Carry = append(f.Carry, carry)
			f.GradientTerm = append(f.GradientTerm, -p.LR*g)
			f.Displacement = append(f.Displacement, row.X[j]-rows[k-1].X[j])
		}
		frames[k] = f
	}
	return frames
}

func exactFrames(p quadratic.ExactProblem) ([]frame[[]*big.Rat], error) {
	// Each step multiplies a coordinate's state by the rate, the momentum and its curvature.
	growth := bits(p.LR) + bits(p.Momentum) + max(bits(p.Curvature[0]), bits(p.Curvature[1]))
	p.Steps = min(p.Steps, exactBudget/growth)
	solved, err := quadratic.SolveExact(p)
	frames := make([]frame[[]*big.Rat], len(solved.History))
	for k, row := range solved.History {
		f := frame[[]*big.Rat]{
			X: row.X, V: row.V, Loss: []*big.Rat{row.F}, Probe: row.Probe,
			Gradient: row.G, Displacement: row.Displacement,
		}
		for j, g := range row.G {
			term := new(big.Rat).Mul(p.LR, g)
			f.Carry = append(f.Carry, new(big.Rat).Add(row.Displacement[j], term))
			f.GradientTerm = append(f.GradientTerm, term.Neg(term))
		}
		frames[k] = f
	}
	return frames, err
}

func judge(p quadratic.Problem) ([]stability, error) {
	var coordinates []stability
	for _, curvature := range p.Curvature {
		radius, err := quadratic.SpectralRadius(p.Rule, p.LR, p.Momentum, curvature)
		if err != nil {
			return nil, err
		}
		verdict := "converges"
		switch {
		case curvature == 0:
			verdict = "flat"
		case math.Abs(radius-1) < edge:
			verdict = "edge"
		case radius > 1:
			verdict = "diverges"
		}
		coordinates = append(coordinates, stability{radius, verdict})
	}
	return coordinates, nil
}

// command is built from the parsed numbers, so nothing that a link's author typed reaches a shell.
func command(p quadratic.ExactProblem) string {
	vector := func(v []*big.Rat) string { return v[0].RatString() + "," + v[1].RatString() }
	words := []string{fmt.Sprintf(
		"optstate trace --rule %s --start %s --center %s --curvature %s --lr %s --momentum %s --steps %d",
		p.Rule, vector(p.Start), vector(p.Center), vector(p.Curvature),
		p.LR.RatString(), p.Momentum.RatString(), p.Steps)}
	if p.Velocity[0].Sign() != 0 || p.Velocity[1].Sign() != 0 {
		words = append(words, "--velocity", vector(p.Velocity))
	}
	p.NoGuard = false
	if p.Validate() != nil {
		words = append(words, "--no-guard")
	}
	return strings.Join(append(words, "--exact"), " ")
}
