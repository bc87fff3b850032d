package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func recoverCommand() *cobra.Command {
	var c consent
	var step count
	cmd := &cobra.Command{
		Use:   "recover SESSION",
		Short: "Put a damaged session back in service at its last good step",
		Long: "Put a damaged session back in service at its last good step. " +
			"The damaged files are kept.\nWith --data it needs no server.",
		Args: cobra.ExactArgs(1),
	}
	c.register(cmd)
	cmd.Flags().Var(&step, "step", "go on without asking, but only if this is the last good step")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		session := in.session()
		v, err := session.Verify(ctx)
		switch {
		case err != nil:
			return err
		case len(v.GetProblems()) > 0 && v.LastGoodStep == nil:
			return failf(client.ErrDamaged, "no step of %s can be rebuilt: %s", session.Name(), v.GetProblems()[0])
		case !cmd.Flags().Changed("step"):
			step = count(v.GetLastGoodStep())
			if len(v.GetProblems()) > 0 {
				err := c.ask(ctx, "return %s to step %d, which %s", session.Name(), step, recoveryCost(v))
				if err != nil {
					return err
				}
			}
		}
		recovery, err := session.Recover(ctx, uint64(step))
		if err != nil {
			return err
		}
		if recovery.GetKeptIn() == "" {
			return in.printLine(recovery, "%s is whole at step %d; there is nothing to recover", session.Name(), step)
		}
		return in.printLine(recovery, "recovered %s at step %d; the damaged files are in %s",
			session.Name(), step, recovery.GetKeptIn())
	})
}

func recoveryCost(v *client.Verification) string {
	if v.GetCurrent() {
		return "loses no step"
	}
	return "loses what came after it"
}
