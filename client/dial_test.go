package client_test

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/servertest"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

func TestNoTokenLeavesTheMachineInClearText(t *testing.T) {
	nowhere := client.WithDialOptions(grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
		return nil, errors.New("no network")
	}))
	for _, address := range []string{"192.0.2.1:7420", "[2001:db8::1]:7420", "0.0.0.0:7420", "passthrough:///127.0.0.1.example:7420", "passthrough:localhost"} {
		_, err := client.Connect(t.Context(), address, client.WithToken("secret"), nowhere)
		assert.ErrorContains(t, err, "clear text", address)
		assert.ErrorIs(t, err, client.ErrInvalid)
	}
	for _, address := range []string{"127.0.0.1:7420", "[::1]:7420", "unix:/socket"} {
		_, err := client.Connect(t.Context(), address, client.WithToken("secret"), nowhere)
		assert.ErrorContains(t, err, "no network", address)
	}
	config, err := client.LoadTLS("", "", "")
	require.NoError(t, err)
	_, err = client.Connect(t.Context(), "192.0.2.1:7420", client.WithToken("secret"), client.WithTLS(config), nowhere,
		client.WithDialOptions(grpc.WithTransportCredentials(insecure.NewCredentials())))
	assert.ErrorIs(t, err, client.ErrInvalid)
}

func TestAWorkersTokenTrainsUntilItIsRevoked(t *testing.T) {
	tokens := filepath.Join(t.TempDir(), "tokens")
	token := servertest.Token(t, tokens, "trainer", access.Worker, "team.")
	address := servertest.Embed(t, server.Config{Tokens: tokens})
	_, err := client.Connect(t.Context(), address, client.WithToken(token+"x"), client.WithStartupWait(time.Hour))
	assert.ErrorIs(t, err, client.ErrUnauthenticated)
	_, err = client.Connect(t.Context(), address, client.WithToken("Bearer "+token))
	assert.ErrorIs(t, err, client.ErrInvalid)

	c, twin := servertest.Connect(t, address, client.WithToken(token+"\r\n")), servertest.NewTwin(t, optimizer.Adam, 10)
	servertest.Train(t, servertest.Create(t, c, "team.run", twin.Start), 2)
	s := servertest.Create(t, c, "team.run", twin.Start, client.Resume())
	servertest.Train(t, s, 2)
	twin.RequireSame(s, 4)
	err = c.Handle("team.run").Delete(t.Context())
	assert.ErrorIs(t, err, client.ErrForbidden)
	assert.NotErrorIs(t, err, client.ErrOutcomeUnknown)

	require.NoError(t, access.Revoke(tokens, "trainer"))
	require.Eventually(t, func() bool {
		_, err = s.Step(t.Context(), servertest.NextGradient(s))
		return err != nil
	}, servertest.Patience, 50*time.Millisecond)
	assert.ErrorIs(t, err, client.ErrUnauthenticated)
}

func TestATokenFileIsRotatedInMidRun(t *testing.T) {
	tokens, file := filepath.Join(t.TempDir(), "tokens"), filepath.Join(t.TempDir(), "token")
	old := servertest.Token(t, tokens, "old", access.Worker, "")
	require.NoError(t, os.WriteFile(file, []byte(old+"\n"), 0o600))
	address := servertest.Embed(t, server.Config{Tokens: tokens})
	withOld := servertest.Connect(t, address, client.WithToken(old))
	twin := servertest.NewTwin(t, optimizer.Adam, 10)
	s := servertest.Create(t, servertest.Connect(t, address, client.WithTokenFile(file)), "run", twin.Start)
	servertest.Train(t, s, 1)

	require.NoError(t, os.WriteFile(file, nil, 0o600))
	_, err := s.Info(t.Context())
	require.NoError(t, err, "the file is empty only while it is rewritten")
	require.NoError(t, os.WriteFile(file, []byte(servertest.Token(t, tokens, "new", access.Worker, "")), 0o600))
	require.NoError(t, access.Revoke(tokens, "old"))
	require.Eventually(t, func() bool {
		_, err := withOld.Sessions(t.Context(), "")
		return errors.Is(err, client.ErrUnauthenticated)
	}, servertest.Patience, 20*time.Millisecond)
	servertest.Train(t, s, 1)
	twin.RequireSame(s, 2)
}
