package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func checkpointCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "checkpoint",
		Short: "Create, list, restore and delete named checkpoints",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(createCheckpointCommand(), listCheckpointsCommand(), restoreCheckpointCommand(),
		deleteCheckpointCommand())
	return cmd
}

func createCheckpointCommand() *cobra.Command {
	var replace bool
	cmd := withClient(&cobra.Command{
		Use:   "create SESSION NAME",
		Short: "Name the current state, and keep it until the name is deleted",
		Args:  cobra.ExactArgs(2),
	}, func(ctx context.Context, in *invocation) error {
		create := in.session().Checkpoint
		if replace {
			create = in.session().ReplaceCheckpoint
		}
		checkpoint, err := create(ctx, in.args[1])
		if err != nil {
			return err
		}
		return in.printLine(checkpoint, "created checkpoint %s of %s at step %d",
			checkpoint.GetName(), in.args[0], checkpoint.GetStep())
	})
	cmd.Flags().BoolVar(&replace, "replace", false, "move the name if it exists")
	return cmd
}

func listCheckpointsCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:   "list SESSION",
		Short: "List a session's checkpoints, oldest first",
		Args:  cobra.ExactArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		checkpoints, err := in.session().Checkpoints(ctx)
		if err != nil {
			return err
		}
		return in.print(object{"checkpoints": each(checkpoints, plain)}, func(p *page) { p.checkpoints(checkpoints) })
	})
}

func (p *page) checkpoints(checkpoints []*client.Checkpoint) {
	p.row("CHECKPOINT", "STEP", "CREATED", "KIND")
	for _, checkpoint := range checkpoints {
		kind := "named"
		if checkpoint.GetAutomatic() {
			kind = "automatic"
		} else if checkpoint.Value != nil {
			kind = fmt.Sprint("best, at ", checkpoint.GetValue())
		}
		p.row(checkpoint.GetName(), checkpoint.GetStep(), formatTime(checkpoint.GetCreateTime()), kind)
	}
}

func restoreCheckpointCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:               "restore SESSION NAME",
		Short:             "Return to a checkpoint, and keep the state that this leaves",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, checkpointNames),
	}, func(ctx context.Context, in *invocation) error {
		return rewind(ctx, in, client.AtCheckpoint(in.args[1]))
	})
}

func deleteCheckpointCommand() *cobra.Command {
	var c consent
	cmd := withClient(&cobra.Command{
		Use:               "delete SESSION NAME",
		Short:             "Delete a checkpoint, so that its state can be pruned",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, checkpointNames),
	}, func(ctx context.Context, in *invocation) error {
		session, name := in.session(), in.args[1]
		checkpoints, err := session.Checkpoints(ctx)
		if err != nil {
			return err
		}
		i := slices.IndexFunc(checkpoints, func(checkpoint *client.Checkpoint) bool {
			return checkpoint.GetName() == name
		})
		if i < 0 {
			return failf(client.ErrCheckpointNotFound, "session %s has no checkpoint %q", session.Name(), name)
		}
		err = c.ask(ctx, "delete checkpoint %s of %s (at step %d)", name, session.Name(), checkpoints[i].GetStep())
		if err != nil {
			return err
		}
		if err := session.DeleteCheckpoint(ctx, name); err != nil {
			return err
		}
		return in.printLine(object{"deleted": []string{name}}, "deleted checkpoint %s of %s", name, session.Name())
	})
	c.register(cmd)
	return cmd
}
