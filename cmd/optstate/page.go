package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"syscall"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/folder"
	"github.com/optstate/optstate/internal/wire"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/web"
)

const (
	defaultPageAddress = "127.0.0.1:7421"
	maxPageReplyBytes  = 64 << 20
)

type pageOptions struct {
	data, address string
	users         []string
}

func pageCommand() *cobra.Command {
	var o pageOptions
	cmd := &cobra.Command{
		Use:   "page --data DIRECTORY",
		Short: "Serve the page for a data directory, also while scripts train in it",
		Long: "Serve the page for a data directory until SIGINT or SIGTERM, " +
			"and print \"page at URL\" when it is ready.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.data, "data", "", "the data `directory`")
	flags.StringVar(&o.address, "http", "",
		"loopback `address` for the page (default "+defaultPageAddress+", or a free port)")
	flags.StringSliceVar(&o.users, "allow-user", nil,
		"`names` or ids of other users of this machine who may see the page")
	_ = cmd.MarkFlagRequired("data") // The flag exists.
	return cmd
}

func (o *pageOptions) serve(ctx context.Context) error {
	users, err := access.LookUpUsers(o.users)
	if err != nil {
		return failf(errUsage, "--allow-user: %v", err)
	}
	if err := checkDataDirectory(o.data, false); err != nil {
		return err
	}
	listener, err := o.listen()
	if err != nil {
		return err
	}
	defer listener.Close()
	// The page takes no lasting hold, so that it cannot keep a job on another host from its directory.
	hold, err := folder.Take(ctx, o.data)
	if err != nil {
		return err
	}
	pauses := backoff.DefaultConfig
	pauses.MaxDelay = pauses.BaseDelay
	conn, err := grpc.NewClient(folderTarget, append(wire.DialOptions(), dialThrough(hold),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: pauses, MinConnectTimeout: defaultRetry}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxPageReplyBytes)))...)
	if err != nil {
		return err
	}
	defer conn.Close()
	api := pb.NewOptimizerServiceClient(conn)
	_, err = api.LocateSession(ctx, &pb.LocateSessionRequest{})
	if err := errors.Join(err, hold.Release()); err != nil {
		return err
	}
	page := web.New(web.Config{Client: api, Authenticate: func(string) error { return nil }})
	httpServer := newHTTPServer(users.Guard(page), slog.Default())
	defer context.AfterFunc(ctx, func() { _ = httpServer.Close() })() // Its requests only read.
	fmt.Println("page at http://" + listener.Addr().String())
	if err := httpServer.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (o *pageOptions) listen() (net.Listener, error) {
	if o.address == "" {
		listener, err := net.Listen("tcp", defaultPageAddress)
		if errors.Is(err, syscall.EADDRINUSE) {
			return net.Listen("tcp", "127.0.0.1:0")
		}
		return listener, err
	}
	address, err := net.ResolveTCPAddr("tcp", o.address)
	if err != nil {
		return nil, failf(errUsage, "cannot listen on %s: %v", o.address, err)
	}
	if !address.IP.IsLoopback() {
		return nil, failf(errUsage, "other machines can reach %s; give a loopback address such as %s and forward it "+
			"with 'ssh -L', or run 'optstate serve --http' with tokens", o.address, defaultPageAddress)
	}
	return net.ListenTCP("tcp", address)
}
