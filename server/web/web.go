// Package web serves optstate's page: Runs, which watches a server's sessions, and the Explorer, which shows
// what momentum does on a quadratic. The page only reads, and needs nothing from another host.
//
//	conn, err := srv.Connect()
//	page := web.New(web.Config{Client: pb.NewOptimizerServiceClient(conn), Authenticate: srv.Authenticate})
//	mux.Handle("/", srv.Guard(page))
package web

import (
	"embed"
	"net/http"

	pb "github.com/optstate/optstate/gen/optstate/v1"
)

//go:embed assets
var assets embed.FS

// Config connects the page to a server.
type Config struct {
	// Client reads the sessions. Each call carries the visitor's token, so the server decides what they see.
	// It must add no token of its own.
	Client pb.OptimizerServiceClient
	// Authenticate returns nil if a token, which is empty if the visitor gave none, may use the page. An error
	// with a gRPC status is reported as that status, and any other as a wrong token.
	Authenticate func(token string) error
	// Hosts are the names under which the page is reached, beside localhost and IP addresses. A name such as
	// "*.example.com" stands for any one label. Ports are ignored.
	Hosts []string
}

type page struct {
	Config
	// tracing holds a slot for each trace being computed.
	tracing chan struct{}
}

// New returns the page's handler. To mount it below "/", strip the prefix. It panics if the configuration lacks
// Client or Authenticate.
func New(config Config) http.Handler {
	if config.Client == nil || config.Authenticate == nil {
		panic("web: Config needs Client and Authenticate")
	}
	p := &page{Config: config, tracing: make(chan struct{}, maxConcurrentTraces)}
	mux := http.NewServeMux()
	for path, handler := range p.routes() {
		mux.HandleFunc("GET "+path, handler)
	}
	return p.guard(mux)
}

// routes lists every route. Only the page's own files need no token, since they hold the sign-in form.
func (p *page) routes() map[string]http.HandlerFunc {
	return map[string]http.HandlerFunc{
		"/{$}": func(w http.ResponseWriter, r *http.Request) {
			http.ServeFileFS(w, r, assets, "assets/index.html")
		},
		"/assets/":                     http.FileServerFS(assets).ServeHTTP,
		"/api/sessions":                p.api(p.listSessions),
		"/api/sessions/{name}":         p.api(p.getSession),
		"/api/sessions/{name}/tensors": p.api(p.listTensors),
		"/api/sessions/{name}/curve":   p.api(p.getCurves),
		"/api/sessions/{name}/recent":  p.api(p.listRecentSteps),
		"/api/sessions/{name}/workers": p.api(p.listWorkers),
		"/api/trace":                   p.api(p.trace),
	}
}

// api admits a request, and answers with what serve returns, as JSON.
func (p *page) api(serve func(*http.Request) (any, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var body any
		r, err := p.admit(r)
		if err == nil {
			body, err = serve(r)
		}
		reply(w, body, err)
	}
}
