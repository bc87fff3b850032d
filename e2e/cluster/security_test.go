//go:build cluster && linux

package cluster

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	etcd "go.etcd.io/etcd/client/v3"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server/access"
)

// requirePassword leaves etcd to its user "root".
func requirePassword(t *testing.T, address, password string) {
	admin, err := etcd.New(etcd.Config{Endpoints: []string{address}})
	require.NoError(t, err)
	defer admin.Close()
	_, err = admin.UserAdd(t.Context(), "root", password)
	require.NoError(t, err)
	_, err = admin.UserGrantRole(t.Context(), "root", "root")
	require.NoError(t, err)
	_, err = admin.AuthEnable(t.Context())
	require.NoError(t, err)
}

func TestTokensAndTLSHoldOnEveryNode(t *testing.T) {
	authority, tokens := servertest.NewAuthority(t), filepath.Join(t.TempDir(), "tokens")
	own, visitor := authority.Issue(t), authority.Issue(t)
	admin, ours := servertest.Token(t, tokens, "admin", access.Admin, ""), servertest.Token(t, tokens, "ours", access.Worker, "ours-")
	store, location := clustertest.StartS3(t, "127.0.0.1", t.TempDir()), clustertest.NewLocation()
	coordinator, secureEtcd := clustertest.StartSecureEtcd(t, authority, own)
	requirePassword(t, coordinator.Address, "secret")
	flags := []string{
		"--etcd", secureEtcd, "--etcd-ca", authority.Cert, "--etcd-cert", own.Cert, "--etcd-key", own.Key, "--etcd-user", "root",
		"--tokens", tokens, "--tls-cert", own.Cert, "--tls-key", own.Key, "--tls-client-ca", authority.Cert,
	}
	output, err := optstate(t, nil, clustertest.Env(store.Address), append([]string{"serve", "--listen", "127.0.0.1:0", "--data", location}, flags...)...)
	require.Error(t, err)
	assert.Contains(t, output, "--tls-peer-ca")

	var nodes []*servertest.Process
	var pages []string
	for i := range 2 {
		pages = append(pages, servertest.FreeAddress(t, "127.0.0.1"))
		nodes = append(nodes, clustertest.NewServer(t, store.Address, location, append(flags, "--tls-peer-ca", authority.Cert, "--http", pages[i])...))
		nodes[i].Env = append(nodes[i].Env, "OPTSTATE_ETCD_PASSWORD=secret")
		nodes[i].Start()
	}
	config, err := client.LoadTLS(authority.Cert, visitor.Cert, visitor.Key)
	require.NoError(t, err)
	connect := func(token string) *client.Client {
		return servertest.Connect(t, nodes[0].Address, client.WithTLS(config), client.WithToken(token))
	}
	start := servertest.NewTwin(t, optimizer.SGD, 10).Start
	for prefix, token := range map[string]string{"ours-": ours, "theirs-": admin} {
		for i := range 2 { // One for each node, with steps that only that node knows of.
			servertest.Train(t, servertest.Create(t, connect(token), fmt.Sprint(prefix, i), start, unlogged), 7)
		}
		require.Len(t, loads(t, connect(token), prefix), 2)
	}
	browser := &http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	get := func(url string, want int) string {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
		require.NoError(t, err)
		request.Header.Set("Authorization", "Bearer "+ours)
		answer, err := browser.Do(request)
		require.NoError(t, err)
		defer answer.Body.Close()
		body, err := io.ReadAll(answer.Body)
		require.NoError(t, err)
		require.Equal(t, want, answer.StatusCode, "%s: %s", url, body)
		return string(body)
	}
	for _, page := range pages {
		list := get("https://"+page+"/api/sessions", http.StatusOK)
		assert.NotContains(t, list, "theirs")
		for i := range 2 {
			assert.Regexp(t, fmt.Sprintf(`"ours-%d",[^}]*"rule":"sgd","step":7`, i), list)
			assert.Regexp(t, `"step": ?"7"`, get(fmt.Sprintf("https://%s/api/sessions/ours-%d", page, i), http.StatusOK))
			get(fmt.Sprintf("https://%s/api/sessions/ours-%d/curve", page, i), http.StatusOK)
			get(fmt.Sprintf("https://%s/api/sessions/theirs-%d", page, i), http.StatusForbidden)
			_, err := connect(ours).Open(t.Context(), fmt.Sprint("theirs-", i))
			assert.ErrorContains(t, err, "covers only sessions")
			assert.ErrorContains(t, connect(ours).Handle(fmt.Sprint("ours-", i)).Delete(t.Context()), "needs admin")
		}
	}
}
