//go:build browser

package web

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/servertest"
)

// tab is the page in a real Chromium. The test fails if a script throws or the page breaks its own policy.
type tab struct {
	t   *testing.T
	ctx context.Context
}

func openTab(t *testing.T, url string, flags ...chromedp.ExecAllocatorOption) *tab {
	path, err := exec.LookPath("chromium")
	require.NoError(t, err, "the browser tests need chromium on PATH")
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.WindowSize(1400, 1000), chromedp.DisableGPU,
		chromedp.Flag("disable-background-networking", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("disable-sync", true), chromedp.Flag("disable-quic", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0))
	ctx, cancel := context.WithTimeout(context.Background(), 3*servertest.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(options, flags...)...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range messages {
			// Chromium logs each refusal of the server, and advice on forms, as well.
			if err == nil && message.Source != "network" && message.Type != "debug" {
				t.Errorf("the console says: %v", message)
			}
		}
	}()
	t.Cleanup(func() {
		assert.NoError(t, chromedp.Cancel(ctx))
		cancel()
		<-done
	})
	b := &tab{t, ctx}
	b.do(chromedp.Navigate(url))
	return b
}

func (b *tab) do(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, actions...))
}

// await waits until a JavaScript expression gives a string that contains want.
func (b *tab) await(expression, want string) {
	b.t.Helper()
	require.EventuallyWithT(b.t, func(t *assert.CollectT) {
		got, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
		require.NoError(t, err)
		require.Contains(t, got, want)
	}, servertest.Patience/3, 20*time.Millisecond, expression)
}

// sees waits until the visible text of what a selector finds contains want, with white space as single spaces.
func (b *tab) sees(selector, want string) {
	b.t.Helper()
	b.await(all(selector)+`.filter(e => e.checkVisibility()).map(e => e.innerText).join(" ").replace(/\s+/g, " ")`, want)
}

func (b *tab) counts(selector string, want int) {
	b.t.Helper()
	b.await(fmt.Sprintf("`(${%s.length})`", all(selector)), fmt.Sprintf("(%d)", want))
}

func (b *tab) evaluate(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	require.NoError(b.t, err)
	return value
}

// press finds a button or link by its label, and works it by keyboard.
func (b *tab) press(label string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`(%s.find(e => (e.ariaLabel ?? e.innerText).startsWith(%s)).focus(), "focused")`, all("button, a"), quote(label)), "focused")
	b.do(chromedp.KeyEvent("\r"))
}

// enter types over the text of a field.
func (b *tab) enter(selector, text string) {
	b.t.Helper()
	b.await(fmt.Sprintf(`(e => (e.focus(), e.select(), "focused"))(%s[0])`, all(selector)), "focused")
	b.do(chromedp.KeyEvent(text))
}

type box struct{ Left, Top, Width float64 }

// plotBox returns where the loss chart draws its lines.
func (b *tab) plotBox() box {
	b.t.Helper()
	found, err := chromedp.Run(b.ctx, chromedp.Evaluate[box](`document.querySelector("#loss .u-over").getBoundingClientRect().toJSON()`))
	require.NoError(b.t, err)
	return found
}

func all(selector string) string { return "[...document.querySelectorAll(" + quote(selector) + ")]" }

func quote(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted)
}
