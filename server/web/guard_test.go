package web

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
)

// routeCases has a request for every route. NAME stands for a session.
var routeCases = map[string]struct {
	path   string
	public bool
}{
	"/{$}":                         {"/", true},
	"/assets/":                     {"/assets/main.js", true},
	"/api/sessions":                {"/api/sessions", false},
	"/api/sessions/{name}":         {"/api/sessions/NAME", false},
	"/api/sessions/{name}/tensors": {"/api/sessions/NAME/tensors", false},
	"/api/sessions/{name}/curve":   {"/api/sessions/NAME/curve", false},
	"/api/sessions/{name}/recent":  {"/api/sessions/NAME/recent", false},
	"/api/sessions/{name}/workers": {"/api/sessions/NAME/workers", false},
	"/api/trace":                   {tracePath(""), false},
}

func TestEveryRouteHasACase(t *testing.T) {
	require.ElementsMatch(t, slices.Collect(maps.Keys((&page{}).routes())), slices.Collect(maps.Keys(routeCases)))
}

func TestEveryRouteChecksItsVisitor(t *testing.T) {
	s := newSecuredSite(t)
	rounds := client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 1}})
	s.train(s.create("team-run", rounds, client.AsWorker("a")), 1)
	s.train(s.create("secret"), 1)
	bearer := []string{"Authorization", "Bearer " + s.teamToken}
	for pattern, route := range routeCases {
		t.Run(pattern, func(t *testing.T) {
			path := strings.Replace(route.path, "NAME", "team-run", 1)
			allowed := s.send(http.MethodGet, path, bearer...)
			require.Equal(t, http.StatusOK, allowed.status, allowed.body)
			assert.NotContains(t, allowed.body, "secret")
			assert.Contains(t, allowed.header.Get("Content-Security-Policy"), "default-src 'none'")

			for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
				assert.Equal(t, http.StatusMethodNotAllowed, s.send(method, path, bearer...).status, method)
			}
			assert.Equal(t, http.StatusMisdirectedRequest, s.send(http.MethodGet, path, append(bearer, "Host", "other.example")...).status)
			if route.public {
				assert.Equal(t, allowed.body, s.send(http.MethodGet, path).body)
				return
			}

			for name, header := range map[string]string{
				"missing": "", "empty": "Bearer ", "wrong": "Bearer " + s.teamToken + "x", "not ASCII": "Bearer é", "another scheme": "Basic " + s.teamToken,
			} {
				refused := s.send(http.MethodGet, path, "Authorization", header)
				assert.Equal(t, http.StatusUnauthorized, refused.status, name)
				assert.Equal(t, "Bearer", refused.header.Get("WWW-Authenticate"), name)
				assert.NotContains(t, refused.body, s.teamToken, name)
			}
			assert.Equal(t, http.StatusForbidden, s.send(http.MethodGet, path, append(bearer, "Sec-Fetch-Site", "cross-site")...).status)
			if path == route.path {
				return
			}
			for _, outOfScope := range []string{"secret", "absent"} {
				assert.Equal(t, http.StatusForbidden, s.send(http.MethodGet, strings.Replace(route.path, "NAME", outOfScope, 1), bearer...).status)
			}
		})
	}
}

func TestAServerWithoutTokensAsksForNone(t *testing.T) {
	s := newSite(t)
	s.create("run", client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 1}}))
	for _, route := range routeCases {
		assert.Equal(t, http.StatusOK, s.send(http.MethodGet, strings.Replace(route.path, "NAME", "run", 1)).status, route.path)
	}
}

func TestHostHeader(t *testing.T) {
	s := newSite(t, "trainer", "Runs.Example.com:8443", "*.lab.example", "")
	for host, known := range map[string]bool{
		"localhost": true, "LOCALHOST:7421": true, "localhost.": true, "runs.localhost:1": true,
		"127.0.0.1:80": true, "192.0.2.7": true, "[::1]:7421": true, "[2001:db8::1]": true,
		"trainer:7421": true, "runs.example.com": true, "gpu1.lab.example:443": true,
		"example.com": false, "localhost.example.com": false, "127.0.0.1.example.com": false, "notlocalhost": false,
		"runs.example.com.other.example": false, "lab.example": false, "a.b.lab.example": false, ":80": false,
	} {
		want := map[bool]int{true: http.StatusOK, false: http.StatusMisdirectedRequest}[known]
		assert.Equal(t, want, s.send(http.MethodGet, "/api/sessions", "Host", host).status, host)
	}
}
