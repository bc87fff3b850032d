package edge

import (
	"fmt"
	"net/http"
	"os"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/status"

	"github.com/optstate/optstate/server/access"
)

// Metrics returns the server's metrics, and those of the process.
func (e *Edge) Metrics() prometheus.Gatherer { return e.metrics.registry }

// Monitoring returns handlers by their patterns for an [http.ServeMux]. The probes need no token, and the
// metrics need one that covers all sessions.
func (e *Edge) Monitoring() map[string]http.Handler {
	return map[string]http.Handler{
		"GET /healthz": http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") }),
		"GET /readyz":  http.HandlerFunc(e.serveReadiness),
		"GET /metrics": e.Guard(e.forAllSessions(promhttp.HandlerFor(e.Metrics(), promhttp.HandlerOpts{
			MaxRequestsInFlight: 8,
		}))),
	}
}

// Guard refuses the users of this machine that calls are refused from.
func (e *Edge) Guard(next http.Handler) http.Handler { return e.users.Guard(next) }

// serveReadiness does not count a full disk, on which reads and deletes must still reach the server.
func (e *Edge) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	select {
	case <-e.config.Stopping:
		http.Error(w, "stopping", http.StatusServiceUnavailable)
		return
	default:
	}
	if _, err := os.Stat(e.config.Data); err != nil && e.config.Data != "" {
		http.Error(w, "the data directory cannot be reached", http.StatusServiceUnavailable)
		return
	}
	if fleet := e.config.Placement; fleet != nil {
		if err := fleet.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
	}
	fmt.Fprintln(w, "ok")
}

func (e *Edge) forAllSessions(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "bearer") {
			token = ""
		}
		refuse := func(code int, err error) { http.Error(w, status.Convert(e.toStatus(err)).Message(), code) }
		switch key, err := e.identify(token); {
		case err != nil:
			w.Header().Set("WWW-Authenticate", "Bearer")
			refuse(http.StatusUnauthorized, err)
		case key != nil && key.Role == access.Contributor:
			refuse(http.StatusForbidden,
				forbidden("token %q has the role contributor, and the metrics need read", key.Name))
		case key != nil && key.Prefix != "":
			refuse(http.StatusForbidden, forbidden("token %q covers only some sessions, "+
				"and the metrics are about all; use one without a prefix", key.Name))
		default:
			next.ServeHTTP(w, r)
		}
	})
}
