package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

const completionTimeout = 2 * time.Second

// completer lists what an argument could be, given those before it. A nil one stands for a file name.
type completer func(ctx context.Context, c *client.Client, args []string) ([]string, error)

// complete takes a completer for each positional argument.
func complete(positions ...completer) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(positions) {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		return positions[len(args)].complete(cmd, args, "")
	}
}

func (list completer) complete(
	cmd *cobra.Command, args []string, _ string,
) (names []string, _ cobra.ShellCompDirective) {
	if list == nil {
		return nil, cobra.ShellCompDirectiveDefault
	}
	// Pressing Tab must not take a data directory's lock, or hang.
	if applyEnv(cmd) != nil || cmd.Flags().Changed("data") {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
	defer cancel()
	server := target{address: cmd.Flag("server").Value.String(), credentials: credentialsOf(cmd)}
	err := server.use(ctx, func(c *client.Client) (err error) {
		names, err = list(ctx, c, args)
		return err
	})
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func sessionNames(ctx context.Context, c *client.Client, _ []string) ([]string, error) {
	sessions, err := c.Sessions(ctx, "")
	return each(sessions, (*client.Info).GetName), err
}

func checkpointNames(ctx context.Context, c *client.Client, args []string) ([]string, error) {
	if len(args) == 0 {
		return nil, nil
	}
	checkpoints, err := c.Handle(args[0]).Checkpoints(ctx)
	return each(checkpoints, (*client.Checkpoint).GetName), err
}

// anySessions completes every argument to a session's name.
var anySessions = completer(sessionNames).complete
