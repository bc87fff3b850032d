// Package servertest runs real servers for tests: inside the test, or as processes to kill, behind a proxy
// that loses connections.
package servertest

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server"
)

// Patience bounds a wait for something that should happen at once, on a machine that may be busy.
const Patience = 60 * time.Second

// Main is the TestMain of a package that uses this one. It removes what was built, and fails on leaked goroutines.
func Main(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		os.RemoveAll(buildDirectory)
		os.Exit(code)
	}))
}

// Long reports whether OPTSTATE_LONG=1 asks for the long run.
func Long() bool { return os.Getenv("OPTSTATE_LONG") == "1" }

// Scale returns quick, or long in the long run.
func Scale(quick, long int) int {
	if Long() {
		return long
	}
	return quick
}

// Seed returns OPTSTATE_SEED, or else 1, or a random seed in the long run. It logs which.
func Seed(t testing.TB) uint64 {
	seed := uint64(1)
	if text := os.Getenv("OPTSTATE_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		require.NoError(t, err)
	} else if Long() {
		seed = rand.Uint64()
	}
	t.Logf("OPTSTATE_SEED=%d", seed)
	return seed
}

// Embed runs a server inside the test until it ends, and returns its address. Data defaults to a new directory.
func Embed(t testing.TB, config server.Config) string {
	if config.Data == "" {
		config.Data = t.TempDir()
	}
	address, stop, err := Serve(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, stop()) })
	return address
}

// Serve is Embed for an Example, which has no testing.TB.
func Serve(config server.Config) (address string, stop func() error, err error) {
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	listener, err := server.Listen("127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	srv, err := server.New(config)
	if err != nil {
		listener.Close()
		return "", nil, err
	}
	served := make(chan error, 1)
	go func() { served <- srv.Serve(listener) }()
	return listener.Addr().String(), func() error {
		ctx, cancel := context.WithTimeout(context.Background(), Patience)
		defer cancel()
		if err := srv.Stop(ctx); err != nil {
			return fmt.Errorf("stopping the server: %w", err)
		}
		return <-served
	}, nil
}

// Connect returns a client that closes when the test ends.
func Connect(t testing.TB, address string, options ...client.Option) *client.Client {
	c, err := client.Connect(t.Context(), address,
		append([]client.Option{client.WithRetryTimeout(Patience)}, options...)...)
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// Create starts a session, or fails the test.
func Create(
	t testing.TB, c *client.Client, name string, state *client.State, options ...client.SessionOption,
) *client.Session {
	t.Helper()
	s, err := c.Create(t.Context(), name, state, options...)
	require.NoError(t, err)
	return s
}

// Open opens a session, or fails the test.
func Open(t testing.TB, c *client.Client, name string, options ...client.SessionOption) *client.Session {
	t.Helper()
	s, err := c.Open(t.Context(), name, options...)
	require.NoError(t, err)
	return s
}
