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
		quotas, err := in.client.Quotas(ctx, prefix)
		if err != nil {
			return err
		}
		listing := object{"sessions": each(sessions, briefly)}
		if len(quotas) > 0 {
			listing["quotas"] = each(quotas, plain)
		}
		return in.print(listing, func(p *page) {
			defer p.quotas(quotas)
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

func (p *page) quotas(quotas []*client.Quota) {
	if len(quotas) == 0 {
		return
	}
	p.linef("")
	p.row("QUOTA", "STORED", "MAX BYTES", "SESSIONS", "MAX SESSIONS")
	for _, q := range quotas {
		p.row(q.GetPrefix()+"*", formatBytes(q.GetBytes()), bound(q.GetMaxBytes(), formatBytes),
			q.GetSessions(), bound(q.GetMaxSessions(), sprint))
	}
}

// briefly leaves out the fields that a listing does not fill, which would read as empty.
func briefly(info *client.Info) object {
	fields := plain(info)
	for _, name := range []string{"groups", "tensors", "timeline_cause", "kept", "checkpoints", "stored_bytes"} {
		delete(fields, name)
	}
	return fields
}
