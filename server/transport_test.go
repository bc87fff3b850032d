package server_test

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

func serverFiles(c servertest.Certificate) access.TLSFiles {
	return access.TLSFiles{Cert: c.Cert, Key: c.Key}
}

func trusting(t *testing.T, authority, own servertest.Certificate) client.Option {
	config, err := client.LoadTLS(authority.Cert, own.Cert, own.Key)
	require.NoError(t, err)
	return client.WithTLS(config)
}

func reach(t *testing.T, address string, options ...client.Option) error {
	c, err := client.Connect(t.Context(), address, options...)
	if err != nil {
		return err
	}
	return c.Close()
}

var anonymous servertest.Certificate

func TestTLSFollowsItsFiles(t *testing.T) {
	oldCA, newCA := servertest.NewAuthority(t), servertest.NewAuthority(t)
	files, renewed := serverFiles(oldCA.Issue(t)), newCA.Issue(t)
	address := servertest.Embed(t, server.Config{TLS: files})
	assert.ErrorContains(t, reach(t, address), "TLS")
	assert.ErrorContains(t, reach(t, address, trusting(t, newCA, anonymous)), "unknown authority")

	twin := servertest.NewTwin(t, optimizer.Nesterov, 300_000)
	s := servertest.Create(t, servertest.Connect(t, address, trusting(t, oldCA, anonymous), client.WithRetryTimeout(0)), "run", twin.Start)
	servertest.Train(t, s, 2)

	require.NoError(t, os.Rename(renewed.Cert, files.Cert))
	require.NoError(t, reach(t, address, trusting(t, oldCA, anonymous)), "half a renewal changes nothing")
	require.NoError(t, os.Rename(renewed.Key, files.Key))
	require.NoError(t, reach(t, address, trusting(t, newCA, anonymous)))
	assert.ErrorContains(t, reach(t, address, trusting(t, oldCA, anonymous)), "unknown authority")

	servertest.Train(t, s, 2)
	twin.RequireSame(s, 4)
}

func TestMutualTLS(t *testing.T) {
	ca, clients, strangers := servertest.NewAuthority(t), servertest.NewAuthority(t), servertest.NewAuthority(t)
	files := serverFiles(ca.Issue(t))
	files.ClientCA = clients.Cert
	address := servertest.Embed(t, server.Config{TLS: files})
	member, stranger := trusting(t, ca, clients.Issue(t)), trusting(t, ca, strangers.Issue(t))
	require.NoError(t, reach(t, address, member))
	assert.ErrorIs(t, reach(t, address, stranger), client.ErrUnavailable)
	assert.ErrorContains(t, reach(t, address, trusting(t, ca, anonymous)), "certificate")

	require.NoError(t, os.Rename(strangers.Cert, files.ClientCA))
	require.NoError(t, reach(t, address, stranger))
	assert.ErrorIs(t, reach(t, address, member), client.ErrUnavailable)
}

func TestAUnixSocketHasTokensButNoTLS(t *testing.T) {
	ca := servertest.NewAuthority(t)
	h := startWithTokens(t, server.Config{TLS: serverFiles(ca.Issue(t))})
	address := "unix:" + filepath.Join(t.TempDir(), "s")
	listener, err := server.Listen(address)
	require.NoError(t, err)
	go func() { _ = h.server.Serve(listener) }()
	_, err = servertest.Connect(t, address).Sessions(t.Context(), "")
	assert.ErrorIs(t, err, client.ErrUnauthenticated)

	token := client.WithToken(servertest.Token(t, h.config.Tokens, "local", access.Worker, "run"))
	twin := servertest.NewTwin(t, optimizer.Momentum, 300_000) // Large enough for shared memory.
	s := servertest.Create(t, servertest.Connect(t, address, token, trusting(t, ca, anonymous)), "run", twin.Start)
	servertest.Train(t, s, 2)
	twin.RequireSame(s, 2)
}

func TestBadCredentialFilesAreNamed(t *testing.T) {
	ca := servertest.NewAuthority(t)
	own, absent := ca.Issue(t), filepath.Join(t.TempDir(), "absent")
	for want, config := range map[string]server.Config{
		"--tls-key":                         {TLS: access.TLSFiles{Cert: own.Cert}},
		"--tls-cert":                        {TLS: access.TLSFiles{ClientCA: ca.Cert}},
		"does not match":                    {TLS: access.TLSFiles{Cert: own.Cert, Key: ca.Key}},
		"reading the private key":           {TLS: access.TLSFiles{Cert: own.Cert, Key: absent}},
		ca.Key + " holds no certificate":    {TLS: access.TLSFiles{Cert: own.Cert, Key: own.Key, ClientCA: ca.Key}},
		"`optstate token create` makes one": {Tokens: absent},
	} {
		config.Data = absent
		assert.ErrorContains(t, second(server.New(config)), want)
		assert.NoDirExists(t, absent)
	}
}

// disguised is a loopback listener that claims another address.
type disguised struct {
	net.Listener
	address net.Addr
}

func (d disguised) Addr() net.Addr { return d.address }

func TestServingBeyondLoopbackNeedsTLSAndAuthentication(t *testing.T) {
	tls, mutual := access.TLSFiles{Cert: "c", Key: "k"}, access.TLSFiles{Cert: "c", Key: "k", ClientCA: "a"}
	for _, row := range []struct {
		config  server.Config
		missing string
	}{
		{server.Config{}, "give --tls-cert and --tls-key, and also --tokens"},
		{server.Config{TLS: tls}, "give --tokens or --tls-client-ca"},
		{server.Config{Tokens: "t"}, "give --tls-cert and --tls-key, or --insecure"},
		{server.Config{TLS: tls, Tokens: "t"}, ""},
		{server.Config{TLS: mutual}, ""},
		{server.Config{Insecure: true}, ""},
	} {
		for _, ip := range []string{"127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"} {
			assert.NoError(t, row.config.CheckAddress(&net.TCPAddr{IP: net.ParseIP(ip)}))
		}
		for _, ip := range []string{"", "0.0.0.0", "::", "192.0.2.1", "2001:db8::1"} {
			if err := row.config.CheckAddress(&net.TCPAddr{IP: net.ParseIP(ip)}); row.missing == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, row.missing)
			}
		}
	}

	listener, err := server.Listen("127.0.0.1:0")
	require.NoError(t, err)
	assert.ErrorIs(t, start(t, server.Config{}).server.Serve(disguised{listener, &net.TCPAddr{IP: net.IPv4zero}}), server.ErrExposed)
	assert.ErrorIs(t, second(listener.Accept()), net.ErrClosed)
}
