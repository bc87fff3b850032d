//go:build browser

package web

import (
	"math"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
)

// lineHeight is the share of the loss chart's height that the first run's line covers in the chart's left third.
const lineHeight = `(canvas => {
	const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d", { willReadFrequently: true });
	copy.drawImage(canvas, 0, 0);
	const { data, width, height } = copy.getImageData(0, 0, canvas.width / 3, canvas.height);
	const rows = new Set();
	for (let i = 0; i < data.length; i += 4) if (data[i + 3] > 200 && data[i + 2] - data[i] > 90) rows.add(Math.floor(i / 4 / width));
	return rows.size / height;
})(document.querySelector("#loss canvas"))`

func TestBrowserFindsADivergenceForksAndCompares(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	for step := 1; step <= 12; step++ {
		s.record(run, 10/float64(step))
	}
	s.record(run, 1e3, 1e8, 1e20, 1e50, 1e100, 1e200, 1e300, math.Inf(1), math.NaN(), math.NaN())
	b := openTab(t, s.url+"/#/runs/run")
	b.sees("#loss .flags", "off the scale at step 13. It is first not finite at step 20.")
	b.await(lineHeight+" > 0.12", "true")
	b.press("Log scale for Loss")
	b.await(lineHeight+" > 0.12", "true")
	b.press("Show the peaks of Loss")
	b.await(lineHeight+" < 0.05", "true")

	b.do(chromedp.Focus(chromedp.CSS("#loss .chart-canvas")), chromedp.KeyEvent(kb.Home+kb.ArrowRight+kb.ArrowRight))
	b.sees("#loss .readout", "3.3333333333333335 at step 3")
	b.sees(".fork-command code", "optstate fork run run-from-3 --step 3")
	_, err := run.Fork(t.Context(), "run-from-3", client.ForkOptions{At: client.AtStep(3)})
	require.NoError(t, err)
	s.record(servertest.Open(t, s.client, "run-from-3"), 0.5)

	b.press("Compare with run-from-3")
	b.sees("#loss .readout", "run3.3333333333333335 run-from-33.3333333333333335 at step 3")
	b.press("Stop comparing")
	b.counts("#loss .readout .key", 0)
	b.enter(`[list="run-names"]`, "run-from-3\r")
	b.counts("#loss .readout .key", 2)

	b.evaluate(`location.hash = "#/runs/run-from-3?at=4"`)
	b.sees("#loss .readout", "run-from-30.5 run2.5 at step 4")
}

func TestBrowserSaysWhatARewindDid(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	s.train(run, 9)
	b := openTab(t, s.url+"/#/runs/run")
	b.sees("#loss .readout", "9 at step 9")
	amend := func() {
		_, err := run.Amend(t.Context(), client.WithParameters(unitGradient))
		require.NoError(t, err)
	}
	amend()
	s.train(run, 1)
	b.sees("#loss .readout", "10 at step 10")
	b.counts(".news *", 0)

	require.NoError(t, run.Rewind(t.Context(), client.AtStep(4)))
	amend()
	s.record(run, 1, 1, 1, 1, 1, 1, 77)
	b.sees(".news", "from step 10 to step 4 (rewind to step 4)")
	b.sees("#loss .readout", "77 at step 11")
	b.press("Dismiss")
	b.counts(".news *", 0)
}

func TestBrowserTellsAParentFromALaterSessionOfItsName(t *testing.T) {
	s := newSite(t)
	run := s.create("run")
	s.train(run, 2)
	_, err := run.Fork(t.Context(), "branch", client.ForkOptions{})
	require.NoError(t, err)
	b := openTab(t, s.url+"/#/runs/run")
	b.sees("#forks", "branch 2 2")

	require.NoError(t, run.Delete(t.Context()))
	s.train(s.create("run"), 1)
	b.sees(".news", "another of its name")
	b.sees("#forks", "No session was forked from this one")
	b.sees(".sessions", "fork of a former run")
	b.press("branch")
	b.sees(".session > header", "forked from a former run at step 2")
	b.counts(".chip", 0)
}

func TestBrowserKeepsChoicesThroughAReload(t *testing.T) {
	s := newSite(t)
	s.train(s.create("run"), 40)
	s.create("other")
	b := openTab(t, s.url)
	b.enter(`[aria-label="Filter sessions"]`, "ru")
	b.sees("#session-count", "1 of 2")
	b.press("run")
	b.press("Log scale for Loss")
	b.enter(`[aria-label="First step"]`, "10\t")
	b.enter(`[aria-label="Last step"]`, "20\r")
	b.await("location.hash", "steps=10-20")

	b.do(chromedp.Reload())
	b.sees("#session-count", "1 of 2")
	b.sees("#loss .readout", "20 at step 20")
	b.sees(`#loss [aria-pressed="true"]`, "log")
	b.evaluate("history.back()")
	b.sees(".chart-tools", "Steps 10 to 40")
}

func TestBrowserZoomsByKeyboardAndByTouch(t *testing.T) {
	s := newSite(t)
	s.train(s.create("run"), 100)
	b := openTab(t, s.url+"/#/runs/run")
	b.sees("#loss .readout", "at step 100")
	b.do(chromedp.Focus(chromedp.CSS("#loss .chart-canvas")), chromedp.KeyEvent("+"))
	b.sees(".chart-tools", "Steps 50 to 100")
	b.do(chromedp.KeyEvent(kb.Home + strings.Repeat(kb.ArrowRight, 10) + "]"))
	b.sees(".chart-tools", "Steps 50 to 60")
	b.do(chromedp.KeyEvent("0"))
	b.sees(".chart-tools", "Steps 1 to 100")

	b.do(chromedp.EmulateViewport(390, 1200, chromedp.EmulateTouch))
	b.await(`document.querySelector("#loss .u-over").clientWidth < 390`, "true")
	box := b.plotBox()
	touch := func(kind input.DispatchTouchEventType, shares ...float64) {
		points := []*input.TouchPoint{}
		for _, share := range shares {
			points = append(points, &input.TouchPoint{X: box.Left + share*box.Width, Y: box.Top + 20})
		}
		_, err := chromedp.Call(b.ctx, input.DispatchTouchEvent, input.DispatchTouchEventParams{Type: kind, TouchPoints: points})
		require.NoError(t, err)
	}
	touch("touchStart", 0.205)
	touch("touchMove", 0.4)
	touch("touchMove", 0.595)
	touch("touchEnd")
	b.sees(".chart-tools", "Steps 20 to 60")
	box = b.plotBox()
	touch("touchStart", 0.5)
	touch("touchEnd")
	b.sees(".fork-command", "--step 40")
}
