package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/internal/folder"
	"github.com/optstate/optstate/server"
)

const (
	localLogFile  = "server.log"
	maxOldLogSize = 1 << 20
)

// localCommand is what optstate.local and --data run.
func localCommand() *cobra.Command {
	var o serveOptions
	var insist bool
	cmd := &cobra.Command{
		Use:    "local DIRECTORY",
		Short:  "Print the address of a directory's local server, and be that server if it has none",
		Args:   cobra.ExactArgs(1),
		Hidden: true,
		RunE:   func(_ *cobra.Command, args []string) error { return o.serveLocally(args[0], insist) },
	}
	o.registerLimits(cmd.Flags())
	o.registerLog(cmd.Flags(), slog.LevelWarn)
	shareEnv(cmd)
	cmd.Flags().BoolVar(&insist, "insist", false, "ask a server on another host that only serves a page to give way")
	return cmd
}

func (o *serveOptions) serveLocally(dir string, insist bool) error {
	// Schedulers signal every process of a job, and the script's last save comes after that.
	warnings := make(chan os.Signal, 1)
	signal.Notify(warnings, syscall.SIGTERM, os.Interrupt, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE)
	tuneRuntime()

	dir, err := realDirectory(dir)
	if err != nil {
		return err
	}
	log := &struct{ io.Writer }{io.Discard}
	o.Data, o.Logger = dir, o.newLogger(log)
	var srv *server.Server
	address, host, err := folder.Open(dir, insist, func() (err error) {
		srv, err = openDirectory(o.Config)
		return err
	})
	if err != nil {
		return err
	}
	if host == nil {
		fmt.Println(folder.Ready + address)
		return nil
	}
	defer host.Close()
	file := openLocalLog(dir)
	if file != nil {
		log.Writer = file
	}
	fmt.Println(folder.Ready + address)
	go func() {
		for range warnings {
			srv.Save() // SIGKILL may come next.
		}
	}()
	return host.Run(srv, func() error {
		if info, err := file.Stat(); err == nil && info.Size() == 0 {
			_ = os.Remove(file.Name())
		}
		return srv.Stop(context.Background())
	})
}

func realDirectory(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// openLocalLog returns nil if the directory cannot hold a log.
func openLocalLog(dir string) *os.File {
	path, flags := filepath.Join(dir, localLogFile), os.O_WRONLY|os.O_CREATE|os.O_APPEND
	if info, err := os.Stat(path); err == nil && info.Size() > maxOldLogSize {
		flags |= os.O_TRUNC
	}
	file, err := os.OpenFile(path, flags, 0o600)
	if err == nil {
		_ = debug.SetCrashOutput(file, debug.CrashOptions{})
	}
	return file
}

// openDirectory makes a server of a data directory, or fails with folder.ErrInUse.
func openDirectory(config server.Config) (*server.Server, error) {
	if err := folder.CheckOtherHosts(config.Data); err != nil {
		return nil, err
	}
	srv, err := server.New(config)
	if errors.Is(err, server.ErrInUse) {
		return nil, folder.InUse(config.Data)
	}
	return srv, err
}
