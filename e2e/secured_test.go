package e2e

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/server/access"
)

// site is a server with --http.
type site struct {
	t            *testing.T
	address, url string
	pid          int
	http         *http.Client
	// stop returns the log.
	stop func() string
}

func startSite(t *testing.T, flags ...string) *site {
	var log bytes.Buffer
	cmd := servertest.Command(t, append([]string{"serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--data", t.TempDir()}, flags...)...)
	cmd.Stderr = &log
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	s := &site{t: t, pid: cmd.Process.Pid, http: &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
	s.stop = func() string {
		if cmd.ProcessState == nil {
			assert.NoError(t, cmd.Process.Signal(os.Interrupt))
			assert.NoError(t, cmd.Wait(), &log)
		}
		return log.String()
	}
	t.Cleanup(func() { s.stop() })
	lines := bufio.NewScanner(stdout)
	require.True(t, lines.Scan(), "the server did not start")
	s.address = strings.TrimPrefix(lines.Text(), "listening on ")
	require.True(t, lines.Scan())
	s.url = strings.TrimPrefix(lines.Text(), "page at ")
	return s
}

func (s *site) get(path, token string) (int, string) {
	request, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, s.url+path, nil)
	require.NoError(s.t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := s.http.Do(request)
	require.NoError(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return response.StatusCode, string(body)
}

func TestFromNothingToASecuredServer(t *testing.T) {
	ca := servertest.NewAuthority(t)
	own, member := ca.Issue(t, "optstate.example"), ca.Issue(t)
	t.Setenv("OPTSTATE_TOKENS", filepath.Join(t.TempDir(), "tokens"))
	run := cli{t: t}
	worker := strings.TrimSpace(run.ok(words("token create trainer --role worker --prefix team.")...))
	admin := run.json(words("token create root --role admin"), "token").(string)
	assert.Equal(t, "NAME ROLE SESSIONS\ntrainer worker team.*\nroot admin *\n", run.table("token", "list"))
	run.fails(4, `already has a token named "root"`, words("token create root --role read")...)
	run.fails(2, "role", words("token create x")...)
	run.fails(2, `"team/"`, words("token create x --role read --prefix team/")...)
	run.fails(2, "empty", "token", "create", "x", "--role", "read", "--prefix", "")
	run.fails(3, `no token named "x"`, words("token revoke x")...)

	s := startSite(t, "--tls-cert", own.Cert, "--tls-key", own.Key, "--tls-client-ca", ca.Cert, "--log-format", "json")
	config, err := client.LoadTLS(ca.Cert, member.Cert, member.Key)
	require.NoError(t, err)
	heavyBall(t, servertest.Connect(t, s.address, client.WithTLS(config), client.WithToken(worker)), "team.run", 2)

	t.Setenv("OPTSTATE_SERVER", s.address)
	run.fails(5, "may need TLS", "sessions")
	t.Setenv("OPTSTATE_CA", ca.Cert)
	run.fails(5, "certificate", "sessions")
	t.Setenv("OPTSTATE_CERT", member.Cert)
	t.Setenv("OPTSTATE_KEY", member.Key)
	run.fails(8, "needs a bearer token", "sessions")
	t.Setenv("OPTSTATE_TOKEN", worker)
	assert.Contains(t, run.table("sessions"), "team.run heavy-ball 2")
	completions, _, _ := run.run("__complete", "show", "")
	assert.Contains(t, completions, "team.run\n")
	run.fails(8, "needs admin", words("delete team.run --yes")...)

	transport := s.http.Transport.(*http.Transport)
	transport.TLSClientConfig, err = client.LoadTLS(ca.Cert, "", "")
	require.NoError(t, err)
	_, err = s.http.Get(s.url + "/healthz") //nolint:bodyclose // There is none.
	require.Error(t, err, "HTTP needs the client certificate too")
	transport.TLSClientConfig = config
	code, body := s.get("/api/sessions", worker)
	assert.Equal(t, http.StatusOK, code)
	assert.Contains(t, body, "team.run")
	_, body = s.get("/metrics", admin)
	assert.Greater(t, servertest.Metric(t, body, "optstate_certificate_expiry_timestamp_seconds"), 1e9)

	saved := filepath.Join(t.TempDir(), "admin.txt")
	require.NoError(t, os.WriteFile(saved, []byte("\ufeff"+admin+"\r\n"), 0o600))
	run.ok("delete", "team.run", "--yes", "--token-file", saved)

	log := s.stop()
	for line := range strings.Lines(log) {
		assert.True(t, json.Valid([]byte(line)), line)
	}
	assert.Regexp(t, `DeleteSession","token":"root",.*"session":"team.run"`, log)
	assert.Regexp(t, `"token":"trainer".*PermissionDenied`, log)
	assert.NotContains(t, log, "optstate_")
}

func TestEveryHTTPRouteChecksItsToken(t *testing.T) {
	const public, anyToken, inScope, allSessions = 0, 1, 2, 3
	table := map[string]int{
		"/healthz": public, "/readyz": public, "/{$}": public, "/assets/": public, // They say nothing of any session.
		"/metrics":   allSessions,
		"/api/trace": anyToken, "/api/sessions": anyToken,
		"/api/sessions/{name}": inScope, "/api/sessions/{name}/tensors": inScope, "/api/sessions/{name}/curve": inScope,
		"/api/sessions/{name}/recent": inScope, "/api/sessions/{name}/workers": inScope,
	}
	// A mux does not list its patterns, so they are read from the files that hold them.
	var routes, rows []string
	for _, file := range []string{"server/internal/edge/monitor.go", "server/web/web.go", "cmd/optstate/http.go"} {
		source, err := os.ReadFile(filepath.Join(servertest.Root(), file))
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`"(?:[A-Z]+ )?(/[^"]+)"`).FindAllSubmatch(source, -1) {
			routes = append(routes, string(match[1]))
		}
	}
	for route := range table {
		rows = append(rows, route)
	}
	require.ElementsMatch(t, routes, rows, "each route needs a row")

	tokens := filepath.Join(t.TempDir(), "tokens")
	all, team := servertest.Token(t, tokens, "all", access.Read, ""), servertest.Token(t, tokens, "team", access.Worker, "team.")
	other := servertest.Token(t, tokens, "other", access.Admin, "other.")
	s := startSite(t, "--tokens", tokens)
	servertest.Create(t, servertest.Connect(t, s.address, client.WithToken(team)), "team.run", servertest.Counter(),
		client.WithSettings(client.Settings{Rounds: &client.Rounds{Workers: 1}}))
	paths := strings.NewReplacer("{$}", "", "{name}", "team.run", "/trace",
		"/trace?rule=momentum&lr=1/2&momentum=1/2&steps=2"+strings.Repeat("&start=4&center=0&curvature=1&velocity=0", 2))
	for route, needs := range table {
		for token, reaches := range map[string]int{"": public, "optstate_wrong": public, other: anyToken, team: inScope, all: allSessions} {
			want := http.StatusOK
			if reaches < needs && reaches == public {
				want = http.StatusUnauthorized
			} else if reaches < needs {
				want = http.StatusForbidden
			}
			code, body := s.get(paths.Replace(route), token)
			assert.Equal(t, want, code, "%s with a token of reach %d: %.200s", route, reaches, body)
			if reaches < inScope && want == http.StatusOK {
				assert.NotContains(t, body, "team.run", route)
			}
		}
	}
}

func TestServeRefusesToBeExposed(t *testing.T) {
	run := cli{t: t, flags: []string{"--data", t.TempDir()}}
	// No machine has this address, so nothing could listen on it if the check failed.
	const beyond = "192.0.2.1:7420"
	run.fails(2, "other machines can reach "+beyond, "serve", "--listen", beyond)
	run.fails(2, "--insecure", "serve", "--listen", "127.0.0.1:0", "--http", beyond)
	run.fails(2, "--tokens is empty", "serve", "--listen", "127.0.0.1:0", "--tokens", "")
}

func TestEveryFlagHasAVariable(t *testing.T) {
	run, flags := cli{t: t}, 0
	var visit func(command []string)
	visit = func(command []string) {
		help := run.ok(append(command, "--help")...)
		for _, flag := range regexp.MustCompile(`(?m)^ +(?:-\w, )?--([\w-]+).*$`).FindAllStringSubmatch(strings.SplitAfter(help, "\nFlags:")[1], -1) {
			if flags++; flag[1] != "help" && flag[1] != "version" {
				assert.Regexp(t, `\[\$OPTSTATE_(\w+_)?`+strings.ToUpper(strings.ReplaceAll(flag[1], "-", "_"))+`\]`, flag[0], command)
			}
		}
		_, children, _ := strings.Cut(help, "Available Commands:")
		children, _, _ = strings.Cut(children, "\n\n")
		for _, child := range regexp.MustCompile(`(?m)^  (\w+)`).FindAllStringSubmatch(children, -1) {
			if child[1] != "completion" && child[1] != "help" { // Those are cobra's.
				visit(append(command[:len(command):len(command)], child[1]))
			}
		}
	}
	visit(nil)
	assert.Greater(t, flags, 100)
}

func TestTheCommandLineOutranksVariables(t *testing.T) {
	p := servertest.StartProcess(t)
	heavyBall(t, servertest.Connect(t, p.Address), "run", 2)
	run := cli{t: t}
	t.Setenv("OPTSTATE_SERVER", p.Address+"\r")
	t.Setenv("OPTSTATE_DATA", p.Data) // It is the server's, as in its container.
	t.Setenv("OPTSTATE_YES", "true")
	run.fails(2, "--yes", "delete", "run")

	t.Setenv("OPTSTATE_REWIND_STEP", "1")
	run.ok("rewind", "run")
	assert.Contains(t, run.table("sessions"), "run heavy-ball 1")
	run.ok("rewind", "run", "--step", "0")
	assert.Contains(t, run.table("sessions"), "run heavy-ball 0")
	p.Stop()
	assert.Contains(t, run.table("sessions", "--data", p.Data), "run heavy-ball 0")

	t.Setenv("OPTSTATE_MEMORY_BUDGET", "1,5GiB")
	run.fails(2, "OPTSTATE_MEMORY_BUDGET", "serve", "--listen", "127.0.0.1:0")
}
