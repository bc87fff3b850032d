package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/optstate/optstate/internal/folder"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/access"
)

const parentPollInterval = 100 * time.Millisecond

type serveOptions struct {
	server.Config
	fleet        fleetOptions
	listen, http string
	httpHosts    []string
	logJSON      bool
	parent       int
	logLevel     slog.Level
}

func serveCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a server",
		Long: "Run a server until SIGINT or SIGTERM.\n" +
			"When it is ready it prints \"listening on ADDRESS\" to standard output.\n" +
			"Beyond loopback it needs TLS, and tokens or client certificates.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", server.DefaultAddress,
		"`address` to listen on: HOST:PORT, where port 0 picks a free one, or unix:PATH")
	flags.StringVar(&o.Data, "data", "./optstate-data", "`directory` that holds the sessions, or s3://BUCKET/PREFIX")
	flags.StringVar(&o.http, "http", "", "`address` for the page, /metrics, /healthz and /readyz (default none)")
	flags.StringSliceVar(&o.httpHosts, "http-host", nil,
		"host `names` under which the page is reached, beside localhost and those in the certificate")
	flags.StringVar(&o.Tokens, "tokens", "",
		"ask every call for one of the tokens in this `file`; see 'optstate token'")
	flags.StringVar(&o.TLS.Cert, "tls-cert", "",
		"serve TLS with the certificate chain in this PEM `file`, which is read again when it changes")
	flags.StringVar(&o.TLS.Key, "tls-key", "", "PEM `file` with the key of --tls-cert")
	flags.StringVar(&o.TLS.ClientCA, "tls-client-ca", "",
		"ask every client for a certificate signed by one in this PEM `file`")
	flags.BoolVar(&o.Insecure, "insecure", false,
		"serve every user of this machine, and beyond loopback without TLS or authentication")
	flags.StringSliceVar(&o.AllowUsers, "allow-user", nil,
		"`names` or ids of other users of this machine to serve without tokens")
	o.registerLimits(flags)
	flags.IntVar(&o.parent, "parent", 0, "stop once the process with this `pid` is no longer the server's parent")
	o.registerLog(flags, slog.LevelInfo)
	o.fleet.register(flags)
	shareEnv(cmd)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		for _, name := range []string{"listen", "tokens", "tls-cert", "tls-client-ca"} {
			// An unset variable in a script must not open the server.
			if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
				return failf(errUsage, "--%s is empty", name)
			}
		}
		// Alone, it would fight the fleet for its sessions.
		if cmd.Flag("etcd").Changed && len(o.fleet.endpoints) == 0 {
			return failf(errUsage, "--etcd is empty")
		}
		return nil
	}
	return cmd
}

func (o *serveOptions) registerLimits(flags *pflag.FlagSet) {
	flags.Var((*byteSize)(&o.MemoryBudget), "memory-budget",
		"memory past which idle sessions are unloaded, such as 8GiB (default half of the machine's)")
	flags.Var((*byteSize)(&o.MaxSessionBytes), "max-session-bytes",
		"largest state that a session may have (default half the memory budget)")
	flags.Var((*byteSize)(&o.RoundMemory), "round-memory",
		"memory past which workers' contributions wait on disk (default a quarter of the memory budget)")
	flags.Var((*byteSize)(&o.SnapshotBytes), "snapshot-bytes",
		"log after which a session takes a snapshot (default the larger of 256MiB and four times the state)")
	flags.IntVar(&o.SnapshotRecords, "snapshot-records", 0,
		"log records after which a session takes a snapshot (default 4096)")
	flags.DurationVar(&o.StallTimeout, "stall-timeout", 0,
		"how long a transfer may stand still before it is given up (default 1m)")
	flags.Var((*byteSize)(&o.MinTransferRate), "min-transfer-rate",
		"bytes a second behind which a transfer may fall for --stall-timeout at most (default 8KiB)")
	flags.Var((*byteSize)(&o.TransferMemory), "transfer-memory",
		"memory for received bytes that wait for a call (default a quarter of the memory budget, at least 256MiB)")
	for _, limit := range []struct {
		value       *int
		name, usage string
	}{
		{&o.MaxTensors, "max-tensors", "largest `number` of tensors in a session (default 65536)"},
		{&o.MaxConnections, "max-connections", "largest `number` of connections, " +
			"of which one address gets half (default one for each MiB of the memory budget, 256 to 16384)"},
		{&o.MaxStreams, "max-streams",
			"largest `number` of streams and calls in progress, of which one client gets half (default 16384)"},
		{&o.MaxRequestRate, "max-request-rate",
			"largest `number` of calls a second from one client, not counting steps on an open stream (default 10000)"},
	} {
		flags.Func(limit.name, limit.usage, func(text string) error {
			value, err := parseCount(text, 31)
			*limit.value = int(value)
			return err
		})
	}
}

func (o *serveOptions) registerLog(flags *pflag.FlagSet, level slog.Level) {
	flags.TextVar(&o.logLevel, "log-level", level, "least `level` to log: debug, info, warn or error")
	flags.Func("log-format",
		"`format` of the log on standard error: text or json (default text)", func(format string) error {
			o.logJSON = strings.EqualFold(format, "json")
			if !o.logJSON && !strings.EqualFold(format, "text") {
				return errors.New("write text or json")
			}
			return nil
		})
}

func (o *serveOptions) newLogger(w io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: o.logLevel}
	if o.logJSON {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

func (o *serveOptions) serve(ctx context.Context) error {
	// Whoever reads the log may die first, and that must not cut a graceful stop short.
	signal.Ignore(syscall.SIGPIPE)
	// Nor must a scheduler that sends SIGTERM again, or a terminal that closes. Under nohup, SIGHUP stays ignored.
	stopSignals := []os.Signal{syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) {
		stopSignals = append(stopSignals, syscall.SIGHUP)
	}
	ctx, forgetSignals := signal.NotifyContext(ctx, stopSignals...)
	defer forgetSignals()
	tuneRuntime()
	o.Logger = o.newLogger(os.Stderr)
	if _, err := access.LookUpUsers(o.AllowUsers); err != nil {
		return failf(errUsage, "--allow-user: %v", err)
	}
	listener, err := o.open(o.listen)
	if err != nil {
		return err
	}
	srv, err := o.newServer(ctx, listener.Addr())
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	stopServer := func() error { return srv.Stop(context.Background()) }
	if !isURL(o.Data) {
		claim, stop := folder.Announce(o.Data, addressOf(listener)), stopServer
		stopServer = func() error { return claim.Release(stop) }
	}
	served, ready := make(chan error, 2), "listening on "+addressOf(listener)
	if o.http != "" {
		url, stop, err := o.startHTTP(srv, served)
		if err != nil {
			return errors.Join(err, listener.Close(), stopServer())
		}
		defer stop() // Last, so that the probes answer while the sessions are saved.
		ready += "\npage at " + url
	}
	go func() { served <- srv.Serve(listener) }()
	fmt.Println(ready)
	select {
	case err = <-served:
	case <-ctx.Done():
	case <-orphaned(o.parent):
		o.Logger.Info("the parent process has gone", "pid", o.parent)
	}
	return errors.Join(err, stopServer())
}

// open listens on an address, unless that would expose the server.
func (o *serveOptions) open(address string) (net.Listener, error) {
	if strings.HasPrefix(address, "unix:") {
		return server.Listen(address)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
	}
	if err := o.CheckAddress(resolved); err != nil {
		return nil, err
	}
	return server.Listen(resolved.String())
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
