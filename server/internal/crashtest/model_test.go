package crashtest

import (
	"maps"
	"math/rand/v2"
	"slices"
)

const lr, momentum = 0.25, 0.5

// point is a state of the heavy-ball rule.
type point struct {
	Step uint64
	X, V []float64
}

func (p point) next(gradient []float64) point {
	q := point{Step: p.Step + 1, X: slices.Clone(p.X), V: slices.Clone(p.V)}
	for i, g := range gradient {
		q.V[i] = float64(momentum*p.V[i]) - float64(lr*g)
		q.X[i] += q.V[i]
	}
	return q
}

func (p point) equal(q point) bool {
	return p.Step == q.Step && slices.Equal(p.X, q.X) && slices.Equal(p.V, q.V)
}

// numbers has stretches of zeros, which a log must not take for its end.
func numbers(seed uint64, count int) []float64 {
	values := make([]float64, count)
	if random := rand.New(rand.NewPCG(seed, 1)); seed%5 != 0 {
		for i := range values[:count/2] {
			values[i] = random.NormFloat64()
		}
	}
	return values
}

// run is what a session should hold. Its values are shared between models, and never altered.
type run struct {
	// past holds the states that led to the current one, which is last.
	past        []point
	checkpoints map[string]point
	// saved is how much of past survives a crash, or 0 if all does.
	saved int
	// iterates says that not every step ends an iteration.
	iterates bool
	// saves says that the session has no rule.
	saves bool
}

func (r run) now() point { return r.past[len(r.past)-1] }

func (r run) withCheckpoint(name string, p *point) run {
	r.checkpoints = maps.Collect(maps.All(r.checkpoints))
	if delete(r.checkpoints, name); p != nil {
		r.checkpoints[name] = *p
	}
	return r
}

func (r run) save() run {
	if r.saved > 0 {
		r.saved = len(r.past)
	}
	return r
}

// model is what the whole store should hold.
type model map[string]run

func (m model) with(name string, r *run) model {
	m = maps.Collect(maps.All(m))
	if delete(m, name); r != nil {
		m[name] = *r
	}
	return m
}

func (m model) each(change func(run) run) model {
	for name, r := range m {
		m = m.with(name, new(change(r)))
	}
	return m
}

// crashed drops the steps that checkpoint durability had not saved.
func (m model) crashed() model {
	return m.each(func(r run) run {
		if r.saved > 0 {
			r.past = r.past[:r.saved]
		}
		return r
	})
}

func (m model) equal(other model) bool {
	return maps.EqualFunc(m, other, func(a, b run) bool {
		return a.now().equal(b.now()) && maps.EqualFunc(a.checkpoints, b.checkpoints, point.equal)
	})
}

// steps summarises a model for messages.
func (m model) steps() map[string]uint64 {
	steps := map[string]uint64{}
	for name, r := range m {
		steps[name] = r.now().Step
		for checkpoint, p := range r.checkpoints {
			steps[name+"@"+checkpoint] = p.Step
		}
	}
	return steps
}
