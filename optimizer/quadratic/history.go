package quadratic

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
)

// Row is the state after K updates. Probe and G describe the update that led to
// it, so G is not the gradient at X, and both are nil in row 0.
type Row struct {
	K     int       `json:"k"`
	X     []float64 `json:"x"`
	V     []float64 `json:"v"`
	Probe []float64 `json:"probe"`
	G     []float64 `json:"g"`
	F     float64   `json:"f"` // the loss at X
}

// String formats the row with eight decimals:
//
//	k=0 x=(4.00000000) v=(0.00000000) probe=NONE g=NONE f=8.00000000
func (r Row) String() string {
	decimals := func(x float64) string { return strconv.FormatFloat(x, 'f', 8, 64) }
	return formatRow(decimals, r.K, r.X, r.V, r.Probe, r.G, r.F)
}

// ExactRow is a [Row] in rational numbers, with the intermediate values of its
// update. In JSON it has a Row's keys, and numbers are strings such as "29/40".
// Rows may share numbers, so treat them as read-only.
type ExactRow struct {
	K     int        `json:"k"`
	X     []*big.Rat `json:"x"`
	V     []*big.Rat `json:"v"`
	Probe []*big.Rat `json:"probe"`
	G     []*big.Rat `json:"g"`
	F     *big.Rat   `json:"f"`

	// These are nil in row 0.
	PreviousVelocity []*big.Rat `json:"-"`
	Carry            []*big.Rat `json:"-"` // β times PreviousVelocity
	Displacement     []*big.Rat `json:"-"` // X minus the previous row's X
}

// String formats the row like a [Row], with fractions in lowest terms.
func (r ExactRow) String() string {
	return formatRow((*big.Rat).RatString, r.K, r.X, r.V, r.Probe, r.G, r.F)
}

func formatRow[N any](format func(N) string, k int, x, v, probe, g []N, f N) string {
	vector := func(values []N) string {
		if len(values) == 0 {
			return "NONE"
		}
		return "(" + strings.Join(mapEach(values, format), ",") + ")"
	}
	return fmt.Sprintf("k=%d x=%s v=%s probe=%s g=%s f=%s", k, vector(x), vector(v), vector(probe), vector(g),
		format(f))
}

func mapEach[From, To any](values []From, f func(From) To) []To {
	mapped := make([]To, len(values))
	for i, value := range values {
		mapped[i] = f(value)
	}
	return mapped
}

// Trace is a finished run: the starting row, then one for each update. In JSON it
// is {"history": [...]}.
type Trace[R fmt.Stringer] struct {
	History             []R `json:"history"`
	GradientEvaluations int `json:"-"`
	LossEvaluations     int `json:"-"`
}

// Result is the trace of a [Problem].
type Result = Trace[Row]

// ExactResult is the trace of an [ExactProblem].
type ExactResult = Trace[ExactRow]

// Final returns the last row, which need not have the lowest loss.
func (t Trace[R]) Final() R { return t.History[len(t.History)-1] }

// String returns a line for each row, then one such as "steps=4 gradients=4
// losses=5", with no newline after it.
func (t Trace[R]) String() string {
	counts := fmt.Sprintf("steps=%d gradients=%d losses=%d", len(t.History)-1, t.GradientEvaluations, t.LossEvaluations)
	return strings.Join(append(mapEach(t.History, R.String), counts), "\n")
}
