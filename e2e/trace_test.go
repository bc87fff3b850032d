package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/optstate/optstate/internal/servertest"
)

const traceFlags = " --start 4 --center 0 --curvature 1 --lr 0.5 --momentum 0.5 --steps 4"

func TestTracePrintsTheWorkedRuns(t *testing.T) {
	p := servertest.StartProcess(t)
	for _, c := range []cli{{t: t}, through(t, p)} {
		assert.Equal(t, `k=0 x=(4.00000000) v=(0.00000000) probe=NONE g=NONE f=8.00000000
k=1 x=(2.00000000) v=(-2.00000000) probe=(4.00000000) g=(4.00000000) f=2.00000000
k=2 x=(0.00000000) v=(-2.00000000) probe=(2.00000000) g=(2.00000000) f=0.00000000
k=3 x=(-1.00000000) v=(-1.00000000) probe=(0.00000000) g=(0.00000000) f=0.50000000
k=4 x=(-1.00000000) v=(0.00000000) probe=(-1.00000000) g=(-1.00000000) f=0.50000000
steps=4 gradients=4 losses=5
`, c.ok(words("trace --rule heavy-ball"+traceFlags)...))
		assert.Equal(t, map[string]any{
			"k": 4.0, "x": []any{-7.0 / 32}, "v": []any{-3.0 / 32}, "probe": []any{-7.0 / 16}, "g": []any{-7.0 / 16}, "f": 49.0 / 2048,
		}, c.json(words("trace --rule nesterov"+traceFlags), "history", 4))
	}
	assert.Empty(t, through(t, p).json(words("sessions"), "sessions"), "a trace removes its session")
	through(t, p).ok(words("trace --session kept" + traceFlags)...)
	assert.Equal(t, 4.0, through(t, p).json(words("show kept"), "position", "step"))
}

func TestExactTrace(t *testing.T) {
	c, run := cli{t: t}, words("trace --exact --rule momentum --start 2,1 --curvature 1,4 --lr 1/4 --momentum 0.8 --steps 2")
	assert.Equal(t, []any{"29/40", "-4/5"}, c.json(run, "history", 2, "x"))
	assert.Equal(t, "4937/3200", c.json(run, "history", 2, "f"))
	assert.Nil(t, c.json(run, "history", 0, "probe"))
}

func TestTraceFromAVelocity(t *testing.T) {
	run := words("trace --rule momentum --start 0,0 --velocity 1,-2 --curvature 1,4 --lr 0.25 --momentum 0.8 --steps 1")
	assert.Equal(t, []any{-0.2, 0.4}, cli{t: t}.json(run, "history", 1, "x"))
}

func TestTraceRefusesBadInput(t *testing.T) {
	c := cli{t: t}
	for flags, message := range map[string]string{
		"--lr 1.5": "--no-guard", "--lr 1.5 --exact": "--no-guard", "--lr x": "--lr", "--momentum 1": "momentum",
		"--start 1,2 --center 0": "center", "--start NaN": "--start", "--steps 2001": "2000", "--steps -1": "--steps", "--rule adam": "adam",
	} {
		c.fails(2, message, words("trace "+flags)...)
	}
	c.ok(words("trace --lr 1.5 --no-guard")...)
	stdout, stderr, code := c.run(words("trace --lr 1000 --no-guard --steps 200")...)
	assert.Equal(t, 1, code)
	assert.Empty(t, stdout)
	assert.Contains(t, stderr, "step ")
}
