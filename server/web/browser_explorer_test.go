//go:build browser

package web

import (
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
)

func row(label string) string { return `[data-row="` + label + `"] .exact` }

func TestBrowserStepsThroughTheCanonicalRun(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer")
	b.press("Reset")
	b.sees("#position", "Step 0 of 24")
	b.sees(row("Position"), "2 1")
	b.counts(".plot .arrow", 0)

	b.press("Next step")
	b.sees(row("Position"), "3/2 0")
	b.do(chromedp.KeyEvent(kb.ArrowRight))
	b.sees(row("Position"), "29/40 −4/5")
	b.sees(`[data-row="Position"] .approximate`, "≈ 0.725 ≈ −0.8")
	b.sees(`[data-row="Loss"]`, "4937/3200 up from 1.125 ≈ 1.5428125")
	b.sees(".verdict", "Converges")
	b.counts(".plot .arrow", 3)

	b.await("location.hash", "step=2")
	b.do(chromedp.Reload())
	b.sees(row("Position"), "29/40 −4/5")

	b.press("Replay")
	b.sees("#position", "Step 4 of 24")
	b.press("Pause")
	b.sees("#play", "Replay")
}

func TestBrowserPresets(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer")
	for _, c := range []struct{ preset, selector, want string }{
		{"No memory", row("Position"), "9/8 0"},
		{"Zero gradient", row("Position"), "−1/5 2/5"},
		{"Heavy ball vs", row("Position"), "0 −1 1/2 0"},
		{"Four steps", row("Loss"), "1/2 49/2048"},
		{"Narrow valley", ".run h2", "Momentum Plain descent"},
		{"Too fast", ".verdict", "Diverges"},
		{"Canonical", row("Loss"), "4937/3200"},
	} {
		b.press(c.preset)
		b.sees(`.presets [aria-pressed="true"]`, c.preset)
		b.sees(c.selector, c.want)
	}
}

func TestBrowserEditsTheSettings(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer?step=1")
	b.sees(row("Position"), "3/2 0")
	b.enter(`[name="lr"]`, "1/8")
	b.sees(row("Position"), "7/4 1/2")

	b.enter(`[aria-label="Center c, y"]`, "<b>")
	b.sees(".notice", `center[1]: "<b>" is not a number`)
	b.await(`document.querySelector("[aria-invalid]").ariaLabel`, "Center c, y")
	b.enter(`[aria-label="Center c, y"]`, "3")
	b.sees(row("Position"), "7/4 2")
	b.counts("[aria-invalid]", 0)

	b.do(chromedp.Click(chromedp.CSS(".plot")))
	b.await(`document.querySelector('[name="start"]').value !== "2"`, "true")
	b.press("Reset")
	b.sees(row("Position"), "2 1")
}

func TestBrowserCarryAndGradientTermAddUpToTheDisplacement(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer?step=2")
	b.sees(".legend", "carry −ηβv")
	b.sees(`[data-row="Carry"]`, "−ηβv1 −2/5 ≈ −0.4 −4/5")
	b.sees(row("Gradient term"), "−3/8 0")
	b.sees(row("Displacement"), "−31/40 −4/5")
}

func TestBrowserKeepsTheAddressAtTheStepOfALongReplay(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer?steps=200&step=0")
	b.sees("#position", "Step 0 of 200")
	b.press("Replay")
	const shown, linked = `Number(document.querySelector("#position b").innerText)`, `location.hash.split("step=")[1]`
	b.await(shown+" > 10 && "+shown+" < 200 && "+shown+" - "+linked+" < 4", "true")
}

func TestBrowserGoesBackThroughChanges(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer?step=1")
	b.sees(row("Position"), "3/2 0")
	b.enter(`[name="lr"]`, "1/8")
	b.sees(row("Position"), "7/4 1/2")
	b.press("No memory")
	b.await("location.hash", "momentum=0&")
	b.evaluate("history.back()")
	b.sees(row("Position"), "7/4 1/2")
	b.evaluate("history.forward()")
	b.sees(row("Position"), "9/8 0")
}

func TestBrowserShowsABadFieldsErrorBesideItOnAPhone(t *testing.T) {
	b := openTab(t, newSite(t).url+"/#/explorer?step=1")
	b.do(chromedp.EmulateViewport(360, 500))
	b.sees(row("Position"), "3/2 0")
	for _, field := range []string{`[name="lr"]`, `[aria-label="Center c, y"]`} {
		b.enter(field, "x")
		b.await(`[".controls .notice", `+quote(field)+`].map(s => document.querySelector(s).getBoundingClientRect())`+
			`.every(r => r.height > 0 && r.top >= 0 && r.bottom <= innerHeight + 1)`, "true")
		b.await(`document.querySelector(".inspector").checkVisibility({visibilityProperty: true})`, "false")
		b.enter(field, "1")
	}
}

func TestBrowserDrawsExtremeProblems(t *testing.T) {
	url := newSite(t).url + "/#/explorer?"
	b := openTab(t, url)
	b.do(chromedp.Click(chromedp.CSS("#follow")))
	for _, c := range []struct{ query, want string }{
		{"lr=1e6&steps=200&step=200&" + allRules, "overflows binary64"},
		{"curvature=0&curvature=0", "Flat"},
		{"start=0&start=0", "Converges"},
		{"curvature=0&curvature=4", "Flat"},
		{"lr=0.9", "On the edge"},
		{"lr=0.99&momentum=0&curvature=1&curvature=1&steps=200&step=160", "too long to show"},
		{"center=1e6&center=-1e6&lr=1e-30", "On the edge"},
	} {
		b.evaluate("location.href = " + quote(url+c.query))
		b.sees(".run", c.want)
		assert.NotRegexp(t, "NaN|Infinity|undefined", b.evaluate(`document.querySelector(".stage").outerHTML`), c.query)
	}
}
