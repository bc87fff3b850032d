package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/optstate/optstate/client"
)

// consent asks before something is lost, unless --yes was given.
type consent struct{ yes bool }

func (c *consent) register(cmd *cobra.Command) {
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask for confirmation")
}

// ask takes an action such as "delete session run".
func (c *consent) ask(ctx context.Context, format string, args ...any) error {
	if c.yes {
		return nil
	}
	action := fmt.Sprintf(format, args...)
	if !term.IsTerminal(int(os.Stdin.Fd())) {
		return failf(errUsage, "this would %s; confirm with --yes", action)
	}
	fmt.Fprintf(os.Stderr, "This will %s. Go on? [y/N] ", printable(action))
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(os.Stdin).ReadString('\n') // The end of input is a no.
		answered <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case answer := <-answered:
		if answer != "y" && answer != "yes" {
			return errors.New("not confirmed; nothing was changed")
		}
		return nil
	}
}

// progressDelay keeps the bar from flashing up for a short transfer.
const progressDelay = 200 * time.Millisecond

// progressBar draws a long transfer on standard error if that is a terminal. finish clears it.
func progressBar(title string) (progress client.Progress, finish func()) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return nil, func() {}
	}
	var bar *progressbar.ProgressBar
	start := time.Now()
	progress = func(done, total int64) {
		if bar == nil {
			if time.Since(start) < progressDelay {
				return
			}
			bar = progressbar.NewOptions64(total,
				progressbar.OptionSetDescription(title), progressbar.OptionSetWriter(os.Stderr),
				progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
				progressbar.OptionThrottle(progressDelay/2), progressbar.OptionClearOnFinish())
		}
		_ = bar.Set64(done) // A bar that cannot be drawn is no reason to stop.
	}
	return progress, func() {
		if bar != nil {
			_ = bar.Finish()
		}
	}
}
