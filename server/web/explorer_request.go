package web

import (
	"fmt"
	"math/big"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

// These bound the work of one request, with exactBudget.
const (
	maxTraceSteps = 200
	// maxInputBits bounds a number's numerator and denominator together, at about 48 digits.
	maxInputBits = 160
)

// descent names the momentum rule with β = 0, to compare the others with.
const descent = "descent"

var explorerRules = []string{
	string(optimizer.Momentum), string(optimizer.HeavyBall), string(optimizer.Nesterov), descent,
}

// parseTraceRequest returns the rules to run, and the problem for them. A vector is a key given twice.
func parseTraceRequest(query url.Values) (rules []string, problem quadratic.ExactProblem, err error) {
	rules = query["rule"]
	if len(rules) == 0 {
		return nil, problem, invalid("rule is missing: choose at least one")
	}
	for i, rule := range rules {
		if !slices.Contains(explorerRules, rule) || slices.Contains(rules[:i], rule) {
			return nil, problem, invalid("rule is %.32q, but must be one of %s, each at most once",
				rule, strings.Join(explorerRules, ", "))
		}
	}
	problem.Steps, err = strconv.Atoi(strings.TrimSpace(query.Get("steps")))
	if err != nil || problem.Steps < 1 || problem.Steps > maxTraceSteps {
		return nil, problem, invalid("steps is %.32q, but must be a whole number from 1 to %d",
			query.Get("steps"), maxTraceSteps)
	}
	var lr, momentum []*big.Rat
	for _, input := range []struct {
		name  string
		count int
		into  *[]*big.Rat
	}{
		{"lr", 1, &lr}, {"momentum", 1, &momentum},
		{"start", 2, &problem.Start}, {"velocity", 2, &problem.Velocity},
		{"curvature", 2, &problem.Curvature}, {"center", 2, &problem.Center},
	} {
		*input.into, err = parseInput(input.name, query[input.name], input.count)
		if err != nil {
			return nil, problem, err
		}
	}
	// The Explorer is the place to watch a run diverge.
	problem.Rule, problem.LR, problem.Momentum, problem.NoGuard = optimizer.Momentum, lr[0], momentum[0], true
	if err := rounded(problem).Validate(); err != nil {
		return nil, problem, invalid("%v", err)
	}
	return rules, problem, nil
}

func parseInput(name string, texts []string, count int) ([]*big.Rat, error) {
	if len(texts) != count {
		return nil, invalid("%s has %d values, but must have %d", name, len(texts), count)
	}
	values := make([]*big.Rat, count)
	for i, text := range texts {
		label := name
		if count > 1 {
			label = fmt.Sprintf("%s[%d]", name, i)
		}
		var err error
		values[i], err = quadratic.ParseNumber(text)
		if err != nil {
			return nil, invalid("%s: %v", label, err)
		}
		if bits(values[i]) > maxInputBits {
			return nil, invalid("%s has too many digits: as a fraction it may have about 48", label)
		}
	}
	return values, nil
}

func bits(x *big.Rat) int { return x.Num().BitLen() + x.Denom().BitLen() }

// rounded returns the nearest problem in binary64.
func rounded(p quadratic.ExactProblem) quadratic.Problem {
	nearest := func(values ...*big.Rat) []float64 {
		floats := make([]float64, len(values))
		for i, value := range values {
			floats[i], _ = value.Float64()
		}
		return floats
	}
	return quadratic.Problem{
		Rule: p.Rule, Start: nearest(p.Start...), Center: nearest(p.Center...), Curvature: nearest(p.Curvature...),
		Velocity: nearest(p.Velocity...), LR: nearest(p.LR)[0], Momentum: nearest(p.Momentum)[0],
		Steps: p.Steps, NoGuard: p.NoGuard,
	}
}
