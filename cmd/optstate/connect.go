package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/folder"
	"github.com/optstate/optstate/server"
)

const (
	defaultRetry      = 30 * time.Second
	embeddedPipeBytes = 1 << 20
	// folderTarget stands for a local server, which is reached through a hold.
	folderTarget = "unix:local"
	// fillsAnnotation marks a command that makes sessions, so that --data may be new or empty.
	fillsAnnotation = "optstate_fills"
)

// invocation is one run of a command that works on sessions.
type invocation struct {
	output
	client *client.Client
	args   []string
}

// session returns the session that the first argument names.
func (in *invocation) session() *client.Handle { return in.client.Handle(in.args[0]) }

// target is the server that a command works through.
type target struct {
	address, data string
	retry         time.Duration
	// fills says that the command can begin a data directory.
	fills bool
	credentials
}

// withClient gives a command the flags that choose a server and a format, and runs it with a connection.
// Unless it says otherwise, its first argument completes to a session's name.
func withClient(cmd *cobra.Command, run func(context.Context, *invocation) error) *cobra.Command {
	var t target
	var in invocation
	flags := cmd.Flags()
	flags.StringVar(&t.address, "server", client.DefaultAddress,
		"`address` of the server: HOST:PORT or unix:PATH, or a fleet's nodes with commas between")
	flags.DurationVar(&t.retry, "retry", defaultRetry,
		"how long to wait for a server that goes away during the command")
	t.register(cmd)
	shareEnv(cmd)
	flags.StringVar(&t.data, "data", "",
		"work on this data `directory`, which optstate.local may be using, instead of a server")
	flags.BoolVar(&in.json, "json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("server", "data")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// An unset variable in a script must not come to mean the default server.
		if flags.Changed("data") && t.data == "" {
			return failf(errUsage, "--data is empty")
		}
		t.fills = cmd.Annotations[fillsAnnotation] != ""
		return t.use(cmd.Context(), func(c *client.Client) error {
			in.client, in.args = c, args
			return run(cmd.Context(), &in)
		})
	}
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = complete(sessionNames)
	}
	return cmd
}

func (t target) use(ctx context.Context, run func(*client.Client) error) error {
	if t.data != "" {
		return t.useDirectory(ctx, run)
	}
	options, err := t.options()
	if err != nil {
		return err
	}
	c, err := client.Connect(ctx, t.address,
		append(options, client.WithRetryTimeout(t.retry), client.OnRetry(func(err error) {
			fmt.Fprintf(os.Stderr, "optstate: %s; retrying for up to %v\n", printable(err.Error()), t.retry)
		}))...)
	if errors.Is(err, client.ErrUnavailable) && strings.Contains(err.Error(), "while dialing") {
		return fmt.Errorf("%w; start one with 'optstate serve', or name another with --server", err)
	} else if err != nil {
		return err
	}
	defer c.Close()
	return run(c)
}

// useDirectory works through the directory's local server, which it starts if there is none.
func (t target) useDirectory(ctx context.Context, run func(*client.Client) error) (err error) {
	if err := checkDataDirectory(t.data, t.fills); err != nil {
		return err
	}
	hold, err := folder.Take(ctx, t.data)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, hold.Release()) }()
	c, err := client.Connect(ctx, folderTarget, client.WithRetryTimeout(t.retry),
		client.WithDialOptions(dialThrough(hold)))
	if err != nil {
		return err
	}
	defer c.Close()
	return run(c)
}

func dialThrough(hold *folder.Hold) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return hold.Dial(ctx) })
}

// checkDataDirectory keeps a command from making a data directory out of a mistyped path.
func checkDataDirectory(path string, mayBeNew bool) error {
	if isURL(path) { // Opening a session there would take it from the server that has it.
		return failf(errUsage, "only serve and verify work on %s; name such a server with --server", path)
	}
	entries, err := os.ReadDir(path)
	entries = slices.DeleteFunc(entries, func(entry os.DirEntry) bool {
		return entry.Name() == "lost+found" || entry.Name() == ".DS_Store" || entry.Name() == ".gitkeep"
	})
	if mayBeNew && len(entries) == 0 && (err == nil || errors.Is(err, os.ErrNotExist)) {
		return nil
	}
	if errors.Is(err, os.ErrNotExist) {
		return failf(err, "the data directory %s does not exist", path)
	} else if err != nil {
		return err
	}
	if !slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		return entry.Name() == "lock" || entry.Name() == "v1"
	}) {
		return failf(os.ErrNotExist,
			"%s is not a data directory: give the one that optstate.local or 'optstate serve --data' was given", path)
	}
	return nil
}

// embed serves a data directory inside this process, where nothing else can reach it, while run uses it.
func embed(ctx context.Context, data string, run func(*client.Client) error) (err error) {
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	srv, err := server.New(server.Config{Data: data, Logger: logger})
	if err != nil {
		return err
	}
	listener, served := bufconn.Listen(embeddedPipeBytes), make(chan error, 1)
	go func() { served <- srv.Serve(listener) }()
	defer func() {
		if stopErr := errors.Join(srv.Stop(context.Background()), <-served); err == nil {
			err = stopErr
		}
	}()
	dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return listener.DialContext(ctx)
	})
	c, err := client.Connect(ctx, "passthrough:embedded", client.WithRetryTimeout(0), client.WithDialOptions(dial))
	if err != nil {
		return err
	}
	defer c.Close()
	return run(c)
}
