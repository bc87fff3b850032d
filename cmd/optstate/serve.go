package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/server"
)

const parentPollInterval = 100 * time.Millisecond

type serveOptions struct {
	server.Config
	listen   string
	parent   int
	logLevel slog.Level
}

func serveCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a server",
		Long:  "Run a server until SIGINT or SIGTERM. When it is ready it prints \"listening on ADDRESS\" to standard output.",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return o.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", server.DefaultAddress, "`address` to listen on: HOST:PORT, where port 0 picks a free one, or unix:PATH")
	flags.StringVar(&o.Data, "data", "./optstate-data", "`directory` that holds the sessions")
	flags.Var((*byteSize)(&o.MemoryBudget), "memory-budget", "memory past which idle sessions are unloaded, such as 8GiB (default half of the machine's)")
	flags.Var((*byteSize)(&o.MaxSessionBytes), "max-session-bytes", "largest state that a session may have (default half the memory budget)")
	flags.Var((*byteSize)(&o.RoundMemory), "round-memory", "memory past which workers' contributions wait on disk (default a quarter of the memory budget)")
	flags.Var((*byteSize)(&o.SnapshotBytes), "snapshot-bytes", "log after which a session takes a snapshot (default the larger of 256MiB and four times the state)")
	flags.IntVar(&o.SnapshotRecords, "snapshot-records", 0, "log records after which a session takes a snapshot (default 4096)")
	flags.DurationVar(&o.StallTimeout, "stall-timeout", 0, "how long a transfer may stand still before it is given up (default 1m)")
	flags.IntVar(&o.parent, "parent", 0, "stop once the process with this `pid` is no longer the server's parent")
	flags.TextVar(&o.logLevel, "log-level", slog.LevelInfo, "least `level` to log: debug, info, warn or error")
	return cmd
}

func (o *serveOptions) serve(ctx context.Context) error {
	// Whoever reads the log may die first, and that must not cut a graceful stop short.
	signal.Ignore(syscall.SIGPIPE)
	o.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: o.logLevel}))
	srv, err := server.New(o.Config)
	if err != nil {
		return err
	}
	listener, err := server.Listen(o.listen)
	if err != nil {
		return errors.Join(err, srv.Stop(context.Background()))
	}
	served := make(chan error, 1)
	go func() { served <- srv.Serve(listener) }()
	fmt.Println("listening on", addressOf(listener))
	select {
	case err = <-served:
	case <-ctx.Done():
	case <-orphaned(o.parent):
		o.Logger.Info("the parent process has gone", "pid", o.parent)
	}
	return errors.Join(err, srv.Stop(context.Background()))
}

func addressOf(listener net.Listener) string {
	if listener.Addr().Network() == "unix" {
		return "unix:" + listener.Addr().String()
	}
	return listener.Addr().String()
}

// orphaned returns a channel that closes once parent is not this process's parent, or never if it is 0.
func orphaned(parent int) <-chan struct{} {
	if parent == 0 {
		return nil
	}
	gone := make(chan struct{})
	go func() {
		for os.Getppid() == parent {
			time.Sleep(parentPollInterval)
		}
		close(gone)
	}()
	return gone
}
