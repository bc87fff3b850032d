//go:build browser

package web

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server/access"
)

// siteOf starts a server process with its page.
func siteOf(t *testing.T, server *servertest.Process, options ...client.Option) *site {
	address := servertest.FreeAddress(t, "127.0.0.1")
	server.Flags = append(server.Flags, "--http", address)
	server.Start()
	return &site{t: t, url: "http://" + address, client: servertest.Connect(t, server.Address, options...)}
}

func TestBrowserShowsNothingAsLiveWhileTheServerIsFrozen(t *testing.T) {
	server := servertest.NewProcess(t)
	s := siteOf(t, server)
	run := s.create("run")
	b := openTab(t, s.url+"/#/runs/run")
	s.train(run, 3)
	b.sees("#loss .readout", "3 at step 3")
	b.counts(".pill.active", 1)

	resume := server.Pause()
	b.sees(".session .notice", "not answering. What is shown dates from")
	b.sees(".session-list .notice", "not answering")
	b.counts(".active", 0)
	b.counts(".stale", 2)

	resume()
	s.train(run, 1)
	b.sees("#loss .readout", "4 at step 4")
	b.counts(".stale", 0)
}

func TestBrowserSignsInOverTLS(t *testing.T) {
	authority, tokens := servertest.NewAuthority(t), filepath.Join(t.TempDir(), "tokens")
	certificate, token := authority.Issue(t, "trainer.test"), servertest.Token(t, tokens, "admin", access.Admin, "")
	server := servertest.NewProcess(t, "--tls-cert", certificate.Cert, "--tls-key", certificate.Key, "--tokens", tokens)
	trust, err := client.LoadTLS(authority.Cert, "", "")
	require.NoError(t, err)
	s := siteOf(t, server, client.WithToken(token), client.WithTLS(trust))
	s.train(s.create("run"), 2)

	page, err := url.Parse(s.url)
	require.NoError(t, err)
	b := openTab(t, "https://trainer.test:"+page.Port()+"/#/runs/run",
		chromedp.IgnoreCertErrors, chromedp.Flag("host-resolver-rules", "MAP trainer.test 127.0.0.1"))
	b.enter("#token", token+"\r")
	b.sees("#loss .readout", "2 at step 2")
}

func TestBrowserWorksBehindAProxyWithAPathPrefix(t *testing.T) {
	s := newSite(t)
	s.train(s.create("run"), 2)
	page, err := url.Parse(s.url)
	require.NoError(t, err)
	mux := http.NewServeMux()
	mux.Handle("/tools/optstate/", http.StripPrefix("/tools/optstate", httputil.NewSingleHostReverseProxy(page)))
	proxy := httptest.NewServer(mux)
	t.Cleanup(proxy.Close)

	b := openTab(t, proxy.URL+"/tools/optstate")
	b.press("run")
	b.sees("#loss .readout", "2 at step 2")
	b.press("Last 100")
	b.await("location.href", "/tools/optstate/#/runs/run?steps=last100")
	b.press("Explorer")
	b.sees("#position", "Step 2 of 24")
}
