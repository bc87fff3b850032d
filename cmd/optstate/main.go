// Command optstate serves optimizer state over gRPC, and manages the sessions of a server.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server"
)

const (
	exitFailure        = 1
	exitUsage          = 2
	exitNotFound       = 3
	exitExists         = 4
	exitUnavailable    = 5
	exitDamaged        = 6
	exitOutcomeUnknown = 7
	exitDenied         = 8
	exitInterrupted    = 130
)

var errUsage = errors.New("invalid command line")

// exitCodes is in order of precedence.
var exitCodes = []struct {
	cause error
	code  int
}{
	{client.ErrOutcomeUnknown, exitOutcomeUnknown},
	{context.Canceled, exitInterrupted},
	{errUsage, exitUsage},
	{client.ErrInvalid, exitUsage},
	{client.ErrNotFound, exitNotFound},
	{client.ErrCheckpointNotFound, exitNotFound},
	{client.ErrStepNotKept, exitNotFound},
	{os.ErrNotExist, exitNotFound},
	{client.ErrExists, exitExists},
	{client.ErrCheckpointExists, exitExists},
	{os.ErrExist, exitExists},
	{client.ErrUnavailable, exitUnavailable},
	{client.ErrDamaged, exitDamaged},
	{client.ErrUnauthenticated, exitDenied},
	{client.ErrForbidden, exitDenied},
	{server.ErrExposed, exitUsage},
}

func main() {
	// A crash then ends with SIGABRT. Go's own status for one is 2, which here means a wrong command line.
	debug.SetTraceback("crash")
	os.Exit(run())
}

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.

	root, parsed := rootCommand(), false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(applyEnv(cmd), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
		parsed = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if !parsed {
		lines := strings.Split(strings.TrimSpace(strings.ReplaceAll(err.Error(), "\t", "  ")), "\n")
		fmt.Fprintf(os.Stderr, "optstate: %s\nUsage: %s\nRun '%s --help' for more.\n",
			join(lines, "\n", printable), cmd.UseLine(), cmd.CommandPath())
		return exitUsage
	}
	fmt.Fprintln(os.Stderr, "optstate:", printable(err.Error()))
	for _, exit := range exitCodes {
		if errors.Is(err, exit.cause) {
			return exit.code
		}
	}
	return exitFailure
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "optstate",
		Short:         "A server that owns a training run's parameters and optimizer state",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("optstate {{.Version}}\n")
	root.AddCommand(
		serveCommand(), localCommand(), layoutCommand(), pageCommand(),
		tokenCommand(), traceCommand(), versionCommand(),
		sessionsCommand(), showCommand(), stateCommand(), digestCommand(), deleteCommand(),
		checkpointCommand(), rewindCommand(), forkCommand(), exportCommand(), importCommand(),
		backupCommand(), restoreCommand(),
		stepsCommand(), inspectCommand(), verifyCommand(), recoverCommand(), retentionCommand(),
		workersCommand(), roundsCommand(), evictCommand(),
	)
	bindEnv(root)
	return root
}

// failure has a message of its own, and the exit code of its cause.
type failure struct {
	message string
	cause   error
}

func (f failure) Error() string { return f.message }
func (f failure) Unwrap() error { return f.cause }

func failf(cause error, format string, args ...any) error {
	return failure{fmt.Sprintf(format, args...), cause}
}
