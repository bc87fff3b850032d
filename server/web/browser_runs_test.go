//go:build browser

package web

import (
	"context"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server/access"
)

const lossPixels = `document.querySelector("#loss canvas").toDataURL()`

func TestBrowserFollowsALiveSession(t *testing.T) {
	s := newSite(t)
	b := openTab(t, s.url)
	b.sees("main", "No sessions yet To start a run")
	run := s.create("run")
	b.press("run")
	b.sees(".session", "The charts begin with the next step")

	s.train(run, 3)
	b.sees("#loss .readout", "3 at step 3")
	b.sees(".chart", "Velocity norm log 1.75 at step 3")
	before := b.evaluate(lossPixels)
	s.train(run, 20)
	b.sees("#loss .readout", "23 at step 23")
	assert.NotEqual(t, before, b.evaluate(lossPixels))

	b.do(chromedp.Focus(chromedp.CSS("#loss .chart-canvas")), chromedp.KeyEvent(kb.Home+kb.ArrowRight))
	b.sees("#loss .readout", "2 at step 2")
	b.sees(".chart", "Velocity norm log 1.5 at step 2")
	b.press("Follow the latest step")

	_, err := run.Checkpoint(t.Context(), "best")
	require.NoError(t, err)
	_, err = run.Fork(t.Context(), "branch", client.ForkOptions{At: client.AtStep(7)})
	require.NoError(t, err)
	b.sees("#checkpoints", "best 23")
	b.sees("#forks", "branch 7 7")

	require.NoError(t, run.Rewind(t.Context(), client.AtStep(10)))
	s.train(run, 1, client.WithMetric("loss", math.NaN()))
	b.sees("#loss .readout", "NaN at step 11")
	b.sees("#settings", "rewind to step 10")

	require.NoError(t, run.Delete(t.Context()))
	b.sees(".session .notice", `"run"`)
	b.press("branch")
	b.sees(".session > header", "forked from a former run at step 7")
}

func TestBrowserZoomsAllChartsTogether(t *testing.T) {
	s := newSite(t)
	s.train(s.create("run"), 300)
	b := openTab(t, s.url+"/#/runs/run")
	b.sees(".chart-tools", "Steps 1 to 300")
	b.press("Last 100")
	b.sees(".chart-tools", "Steps 201 to 300")
	b.sees("#loss .readout", "300 at step 300")

	box := b.plotBox()
	b.do(chromedp.DragAndDropXY(box.Left+0.2*box.Width, box.Top+20, box.Left+0.49*box.Width, box.Top+20), chromedp.MouseEvent("mouseMoved", 1, 1))
	b.sees(".chart-tools", "Steps 220 to 250")
	b.sees(".chart", "Gradient norm log 1 at step 250")
	b.press("All")
	b.sees(".chart-tools", "Steps 1 to 300")
}

func TestBrowserShowsWhoIsMissingFromTheRound(t *testing.T) {
	s := newSite(t)
	s.create("fed", client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 3, Quorum: 2, Deadline: time.Hour}}))
	present, err := s.client.Open(t.Context(), "fed", client.AsWorker("present"))
	require.NoError(t, err)
	_, err = s.client.Open(t.Context(), "fed", client.AsWorker("silent"))
	require.NoError(t, err)
	ctx, giveUp := context.WithCancel(t.Context())
	waited := make(chan error, 1)
	go func() {
		_, err := present.Step(ctx, unitGradient)
		waited <- err
	}()

	b := openTab(t, s.url+"/#/runs/fed")
	b.sees(".round header", "1 of 3 in Needs 1 more for its quorum of 2. Open for")
	b.sees(".round .advice", "silent")
	b.sees(".round .in", "present in for")
	b.await(`/silent\s+missing for ([2-9]|\d\d) s/.test(document.querySelector(".round ul").innerText)`, "true")
	b.sees(".round", "1 more worker expected")
	giveUp()
	require.ErrorIs(t, <-waited, context.Canceled)
}

func TestBrowserShowsEachWorkersContributions(t *testing.T) {
	s := newSite(t)
	worker := s.create("fed", client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 1}}), client.AsWorker("site"))
	s.train(worker, 2, client.WithWeight(3))
	b := openTab(t, s.url+"/#/runs/fed")
	b.sees(".round li", "2 counted Last: counted, weight 3, norm 1, loss 2")

	_, err := worker.Step(t.Context(), client.Tensors{"w": client.NewTensor([]float64{math.NaN()})})
	require.Error(t, err)
	b.sees(".round li", "2 counted, 1 left out Last: refused")
}

func TestBrowserKeepsMarkupAsText(t *testing.T) {
	const tensor, metric = `<img src="x" id="planted"> & co`, `</h2><b id="planted">bold</b>`
	s := newSite(t)
	run := s.create("run")
	s.train(run, 1, client.WithNewTensors(client.Tensors{tensor: client.NewTensor([]float32{1, 2})}),
		client.WithMetric(metric, 7), client.WithMetric("__proto__", 8))
	b := openTab(t, s.url+"/#/runs/run")
	b.sees("#tensors", tensor+" 2 float32")
	b.sees(".chart", metric+" log 7 at step 1")
	b.sees(".chart", "__proto__ log 8 at step 1")
	b.counts("#planted", 0)
}

func TestBrowserFiltersALongList(t *testing.T) {
	s := newSite(t)
	for i := range 1005 { // more than a page of ListSessions
		s.create(fmt.Sprint("sweep-", i)).Close()
	}
	b := openTab(t, s.url)
	b.sees("#session-count", "1,005")
	b.counts(".sessions a", 100)
	b.press("Show more")
	b.counts(".sessions a", 200)
	b.enter(`[aria-label="Filter sessions"]`, "P-999")
	b.sees("#session-count", "1 of 1,005")
	b.sees(".sessions", "sweep-999")
}

func TestBrowserSignsInAndOut(t *testing.T) {
	s := newSecuredSite(t)
	s.train(s.create("team-run"), 2)
	s.create("secret")
	b := openTab(t, s.url+"/#/runs/team-run")
	b.enter("#token", "wrong\r")
	b.sees(".sign-in", "refused the token")
	b.enter("#token", " "+s.teamToken+" \r")
	b.sees("#loss .readout", "2 at step 2")
	b.sees(".sessions", "team-run")
	b.counts(".sessions a", 1)

	assert.Empty(t, b.evaluate("document.cookie"))
	assert.NotContains(t, b.evaluate("[location.href, ...performance.getEntries().map(e => e.name)]"), s.teamToken)
	assert.Empty(t, b.evaluate(`performance.getEntriesByType("resource").map(e => e.name).filter(url => !url.startsWith(location.origin))`))

	b.press("Sign out")
	b.sees(".sign-in", "Sign in")
	b.enter("#token", s.teamToken+"\r")
	b.sees("#loss .readout", "2 at step 2")
	require.NoError(t, access.Revoke(s.tokenFile, "team"))
	b.sees(".sign-in", "refused the token")
	b.counts(".session", 0)
}

func TestBrowserTakesNoTokenOverPlainHTTPBeyondLocalhost(t *testing.T) {
	s := newSecuredSite(t, "trainer.test")
	b := openTab(t, strings.Replace(s.url, "127.0.0.1", "trainer.test", 1), chromedp.Flag("host-resolver-rules", "MAP trainer.test 127.0.0.1"))
	b.sees(".sign-in", "not encrypted")
	b.counts(".sign-in :is(input, button):enabled", 0)
}

func TestBrowserFitsANarrowWindowAndFollowsTheTheme(t *testing.T) {
	s := newSite(t)
	name := fmt.Sprintf("%0120d", 1)
	s.train(s.create(name), 5, client.WithMetric(name, 1))
	b := openTab(t, s.url)
	b.do(chromedp.EmulateViewport(320, 640))
	for _, c := range []struct{ address, shown string }{{"runs", name}, {"explorer?step=20&" + allRules, "Nesterov"}, {"runs/" + name, "at step 5"}} {
		b.evaluate("location.hash = " + quote("#/"+c.address))
		b.sees("main", c.shown)
		b.await("document.documentElement.scrollWidth <= document.documentElement.clientWidth", "true")
	}

	drawnIn := func(scheme string) {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
		})
		require.NoError(t, err)
	}
	const background = `getComputedStyle(document.documentElement).backgroundColor.match(/\d+/)[0] < 128 ? "dark" : "light"`
	drawnIn("light")
	b.await(background, "light")
	b.evaluate("window.before = " + lossPixels)
	drawnIn("dark")
	b.await(background, "dark")
	b.await("window.before !== "+lossPixels, "true")
}
