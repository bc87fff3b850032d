package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func deleteCommand() *cobra.Command {
	var c consent
	cmd := withClient(&cobra.Command{
		Use:               "delete SESSION...",
		Short:             "Delete sessions with their history and checkpoints",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: anySessions,
	}, func(ctx context.Context, in *invocation) error {
		// One mistyped name stops the command before it has deleted anything.
		names := slices.Compact(slices.Sorted(slices.Values(in.args)))
		described := slices.Clone(names)
		for i, name := range names {
			if info, err := in.client.Handle(name).Info(ctx); err == nil {
				described[i] = fmt.Sprintf("%s (at step %d)", name, info.GetPosition().GetStep())
			} else if !errors.Is(err, client.ErrDamaged) && !errors.Is(err, client.ErrLimit) {
				return err
			}
		}
		if err := c.ask(ctx, "delete %s with all history and checkpoints", strings.Join(described, ", ")); err != nil {
			return err
		}
		for _, name := range names {
			if err := in.client.Handle(name).Delete(ctx); err != nil {
				return fmt.Errorf("deleting %s: %w", name, err)
			}
		}
		return in.printLine(object{"deleted": names}, "deleted %s", strings.Join(names, ", "))
	})
	c.register(cmd)
	return cmd
}
