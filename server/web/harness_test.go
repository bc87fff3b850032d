package web

import (
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

func TestMain(m *testing.M) { servertest.Main(m) }

// site is a real server with the page in front of it, and a client that may do anything.
type site struct {
	t      testing.TB
	url    string
	client *client.Client
	// A secured site has these. The token "team" reads the sessions whose names begin with "team-".
	tokenFile, teamToken string
}

func newSite(t testing.TB, hosts ...string) *site {
	return (&site{t: t}).start(hosts)
}

func newSecuredSite(t testing.TB, hosts ...string) *site {
	s := &site{t: t, tokenFile: filepath.Join(t.TempDir(), "tokens")}
	admin, err := access.Create(s.tokenFile, access.Grant{Name: "admin", Role: access.Admin})
	require.NoError(t, err)
	s.teamToken, err = access.Create(s.tokenFile, access.Grant{Name: "team", Role: access.Read, Prefix: "team-"})
	require.NoError(t, err)
	return s.start(hosts, client.WithToken(admin))
}

func (s *site) start(hosts []string, options ...client.Option) *site {
	srv, err := server.New(server.Config{Data: s.t.TempDir(), Tokens: s.tokenFile, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { require.NoError(s.t, srv.Stop(context.Background())) })
	listener, err := server.Listen("127.0.0.1:0")
	require.NoError(s.t, err)
	go srv.Serve(listener) //nolint:errcheck // The client would fail to connect.
	conn, err := srv.Connect()
	require.NoError(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	page := httptest.NewServer(New(Config{Client: pb.NewOptimizerServiceClient(conn), Authenticate: srv.Authenticate, Hosts: hosts}))
	s.t.Cleanup(page.Close)
	s.url, s.client = page.URL, servertest.Connect(s.t, listener.Addr().String(), options...)
	return s
}

// create starts a session of one tensor, "w", at 0 with η = β = 1/2.
func (s *site) create(name string, options ...client.SessionOption) *client.Session {
	session, err := s.client.Create(s.t.Context(), name, &client.State{
		Rule:       optimizer.Momentum,
		Groups:     []*client.Hyperparameters{{Lr: new(0.5), Momentum: new(0.5)}},
		Parameters: client.Tensors{"w": client.NewTensor([]float64{0})},
	}, options...)
	require.NoError(s.t, err)
	s.t.Cleanup(session.Close)
	return session
}

var unitGradient = client.Tensors{"w": client.NewTensor([]float64{1})}

// train takes steps whose gradient is 1 and whose loss is the step's number.
func (s *site) train(session *client.Session, steps int, options ...client.StepOption) {
	for range steps {
		loss := client.WithMetric("loss", float64(session.StepCount()+1))
		_, err := session.Step(s.t.Context(), unitGradient, append([]client.StepOption{loss}, options...)...)
		require.NoError(s.t, err)
	}
}

// record takes a step for each loss.
func (s *site) record(session *client.Session, losses ...float64) {
	for _, loss := range losses {
		s.train(session, 1, client.WithMetric("loss", loss))
	}
}

type answer struct {
	status int
	header http.Header
	body   string
}

// send makes a request with headers given as names and values.
func (s *site) send(method, path string, headers ...string) answer {
	request, err := http.NewRequestWithContext(s.t.Context(), method, s.url+path, nil)
	require.NoError(s.t, err)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	request.Host = request.Header.Get("Host")
	response, err := http.DefaultClient.Do(request)
	require.NoError(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(s.t, err)
	return answer{response.StatusCode, response.Header, string(body)}
}

func getJSON[T any](s *site, path string, headers ...string) (value T) {
	got := s.send(http.MethodGet, path, headers...)
	require.Equal(s.t, http.StatusOK, got.status, got.body)
	require.NoError(s.t, json.Unmarshal([]byte(got.body), &value))
	return value
}
