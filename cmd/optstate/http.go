package main

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/net/netutil"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/pemfile"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/web"
)

const (
	maxHTTPConnections = 1024
	maxHTTPHeaderBytes = 64 << 10
	httpGrace          = time.Second
)

// startHTTP serves the page, the metrics and the probes, and sends to failed if that ends before stop.
func (o *serveOptions) startHTTP(srv *server.Server, failed chan<- error) (url string, stop func(), err error) {
	hosts, err := o.pageHosts()
	if err != nil {
		return "", nil, err
	}
	listener, err := o.open(o.http)
	if err != nil {
		return "", nil, err
	}
	conn, err := srv.Connect()
	if err != nil {
		return "", nil, errors.Join(err, listener.Close())
	}
	mux := http.NewServeMux()
	page := web.New(web.Config{
		Client: pb.NewOptimizerServiceClient(conn), Authenticate: srv.Authenticate, Hosts: hosts,
	})
	mux.Handle("/", srv.Guard(page))
	for pattern, handler := range srv.Monitoring() {
		mux.Handle(pattern, handler)
	}
	listener, url = netutil.LimitListener(listener, maxHTTPConnections), "http://"+addressOf(listener)
	if config := srv.TLSConfig(); listener.Addr().Network() == "unix" {
		url = addressOf(listener)
	} else if config != nil {
		listener, url = tls.NewListener(listener, config), "https://"+addressOf(listener)
	}
	httpServer := newHTTPServer(mux, o.Logger)
	go func() { failed <- httpServer.Serve(listener) }()
	return url, func() {
		ctx, cancel := context.WithTimeout(context.Background(), httpGrace)
		defer cancel()
		_ = errors.Join(httpServer.Shutdown(ctx), httpServer.Close(), conn.Close()) // Its requests only read.
	}, nil
}

func newHTTPServer(handler http.Handler, logger *slog.Logger) *http.Server {
	return &http.Server{
		Handler: handler, MaxHeaderBytes: maxHTTPHeaderBytes,
		ErrorLog:    slog.NewLogLogger(logger.Handler(), slog.LevelDebug),
		ReadTimeout: 10 * time.Second, WriteTimeout: 2 * time.Minute, IdleTimeout: time.Minute,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: 32, MaxReceiveBufferPerConnection: 64 << 10, MaxReadFrameSize: 16 << 10,
		},
	}
}

// pageHosts returns the names under which visitors may reach the page.
func (o *serveOptions) pageHosts() ([]string, error) {
	hosts := o.httpHosts
	if host, _, _ := net.SplitHostPort(o.http); host != "" {
		hosts = append(hosts, host)
	}
	if o.TLS.Cert == "" {
		return hosts, nil
	}
	pair, err := pemfile.Pair(o.TLS.Cert, o.TLS.Key)
	if err != nil {
		return nil, err
	}
	return append(hosts, pair.Leaf.DNSNames...), nil
}
