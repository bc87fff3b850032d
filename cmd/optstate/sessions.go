package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func sessionsCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:   "sessions [PREFIX]",
		Short: "List sessions",
		Args:  cobra.MaximumNArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		var prefix string
		if len(in.args) > 0 {
			prefix = in.args[0]
		}
		sessions, err := in.client.Sessions(ctx, prefix)
		if err != nil {
			return err
		}
		return in.print(object{"sessions": each(sessions, briefly)}, func(p *page) {
			inFleet := slices.ContainsFunc(sessions, func(s *client.Info) bool { return s.GetNode() != "" })
			row := func(cells ...any) {
				if !inFleet {
					cells = cells[:len(cells)-1]
				}
				p.row(cells...)
			}
			row("NAME", "RULE", "STEP", "PARAMETERS", "STATE", "UPDATED", "STATUS", "NODE")
			for _, s := range sessions {
				status := "ok"
				if s.GetDamage() != "" {
					status = "damaged"
				} else if s.GetId() == "" { // Only its node could describe it.
					row(s.GetName(), "-", "-", "-", "-", "-", "unreachable", s.GetNode())
					continue
				}
				row(s.GetName(), s.GetRule(), s.GetPosition().GetStep(), s.GetParameterCount(),
					formatBytes(s.GetStateBytes()), formatTime(s.GetUpdateTime()), status, cmp.Or(s.GetNode(), "-"))
			}
		})
	})
}

// briefly leaves out the fields that a listing does not fill, which would read as empty.
func briefly(info *client.Info) object {
	fields := plain(info)
	for _, name := range []string{"groups", "tensors", "timeline_cause", "kept", "checkpoints", "stored_bytes"} {
		delete(fields, name)
	}
	return fields
}
