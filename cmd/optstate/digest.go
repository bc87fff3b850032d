package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func digestCommand() *cobra.Command {
	var at client.Point
	cmd := withClient(&cobra.Command{
		Use:   "digest SESSION",
		Short: "Print the SHA-256 of the current state or a kept one",
		Args:  cobra.ExactArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		digest, err := in.session().Digest(ctx, at)
		if err != nil {
			return err
		}
		return in.printLine(object{"digest": digest}, "%s", digest)
	})
	pointFlags(cmd, &at)
	return cmd
}
