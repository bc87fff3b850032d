package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/client"
)

func rewindCommand() *cobra.Command {
	var to client.Point
	cmd := withClient(&cobra.Command{
		Use:   "rewind SESSION (--step N | --checkpoint NAME | --whole)",
		Short: "Return to a kept step, and keep the state that this leaves",
		Long: "Return to a kept step, on a new timeline. " +
			"The state that this leaves stays as an automatic checkpoint.\n" +
			"A client that is stepping the session gets an error, and must open it again.",
		Args: cobra.ExactArgs(1),
	}, func(ctx context.Context, in *invocation) error { return rewind(ctx, in, to) })
	pointFlags(cmd, &to)
	cmd.MarkFlagsOneRequired("step", "checkpoint", "whole")
	return cmd
}

func rewind(ctx context.Context, in *invocation, to client.Point) error {
	info, err := in.session().Rewind(ctx, to)
	if err != nil {
		return err
	}
	return in.print(info, func(p *page) {
		p.linef("%s is now at step %d", info.GetName(), info.GetPosition().GetStep())
		for _, checkpoint := range slices.Backward(info.GetCheckpoints()) {
			if checkpoint.GetAutomatic() &&
				proto.Equal(checkpoint.GetCreateTime(), info.GetLastReplacement().GetTime()) {
				p.linef("step %d is kept as checkpoint %s", checkpoint.GetStep(), checkpoint.GetName())
				break
			}
		}
	})
}
