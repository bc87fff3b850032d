package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func forkCommand() *cobra.Command {
	options := client.ForkOptions{Changes: &client.Changes{}}
	var settings settingFlags
	cmd := withClient(&cobra.Command{
		Use:     "fork SESSION NEW-SESSION",
		Short:   "Copy the current state or a kept one into a new session",
		Example: "  optstate fork run slower --step 2000 --lr 0.01",
		Args:    cobra.ExactArgs(2),
	}, func(ctx context.Context, in *invocation) error {
		if settings.given() {
			parent, err := in.session().Info(ctx)
			if err != nil {
				return err
			}
			options.Settings = settings.over(parent)
		}
		info, err := in.session().Fork(ctx, in.args[1], options)
		if err != nil {
			return err
		}
		return in.printLine(info, "forked %s from %s at step %d",
			info.GetName(), in.args[0], info.GetPosition().GetStep())
	})
	pointFlags(cmd, &options.At)
	changeFlags(cmd, options.Changes)
	settings.register(cmd)
	return cmd
}
