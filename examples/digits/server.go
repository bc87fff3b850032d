package main

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"strings"

	"github.com/optstate/optstate/server"
)

// serverProcess is this program run again as a server, so that the example needs nothing installed.
// In real use it would be "optstate serve".
type serverProcess struct {
	data, address string
	cmd           *exec.Cmd
}

func (p *serverProcess) start() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	p.cmd = exec.Command(self, "serve", p.data, p.address)
	p.cmd.Stderr = os.Stderr
	if _, err := p.cmd.StdinPipe(); err != nil {
		return err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := p.cmd.Start(); err != nil {
		return err
	}
	line, err := bufio.NewReader(stdout).ReadString('\n')
	if err != nil {
		return fmt.Errorf("the server did not start: %w", err)
	}
	p.address = strings.TrimSpace(line)
	return nil
}

// kill is kill -9: the server gets no chance to save anything.
func (p *serverProcess) kill() {
	if p.cmd.Process != nil && p.cmd.Process.Kill() == nil {
		_ = p.cmd.Wait() // The error says that it was killed.
	}
}

// serve is the other side of start.
func serve(data, address string) error {
	srv, err := server.New(server.Config{Data: data, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	listener, err := server.Listen(address)
	if err != nil {
		return err
	}
	go func() { // Standard input ends when the example does, however that happens.
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	fmt.Println(listener.Addr())
	return srv.Serve(listener)
}
