package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/tensor"
)

func showCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:   "show SESSION",
		Short: "Describe a session",
		Args:  cobra.ExactArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		info, err := in.session().Info(ctx)
		if err != nil {
			return err
		}
		return in.print(info, func(p *page) { p.session(info) })
	})
}

func (p *page) session(info *client.Info) {
	p.row("session:", info.GetName())
	if info.GetDamage() != "" {
		p.row("damage:", info.GetDamage())
	}
	if info.GetNode() != "" {
		p.row("node:", info.GetNode())
	}
	p.row("rule:", info.GetRule())
	p.row("step:", info.GetPosition().GetStep())
	if info.WholeStep != nil {
		p.row("unfinished:", fmt.Sprintf("the last iteration to end did so at step %d", info.GetWholeStep()))
	}
	p.row("timeline:", fmt.Sprintf("%s (%s)", info.GetPosition().GetTimeline(), info.GetTimelineCause()))
	if parent := info.GetParent(); parent != nil {
		p.row("forked from:", fmt.Sprintf("%s at step %d", parent.GetSession(), parent.GetStep()))
	}
	p.row("parameters:", info.GetParameterCount())
	p.row("state:", formatBytes(info.GetStateBytes()))
	p.row("created:", formatTime(info.GetCreateTime()))
	p.row("updated:", formatTime(info.GetUpdateTime()))
	p.row("durability:", durabilityName(info.GetSettings().GetDurability()))
	p.history(info)
	p.rounds(info)
	p.groups(info.GetRule(), info.GetGroups())
	p.tensors(info)
	if len(info.GetCheckpoints()) > 0 {
		p.row()
		p.checkpoints(info.GetCheckpoints())
	}
}

func (p *page) tensors(info *client.Info) {
	isSaved := info.GetRule() == string(client.NoRule)
	if isSaved {
		p.section("TENSOR", "TYPE", "SHAPE")
	} else {
		p.section("TENSOR", "TYPE", "SHAPE", "GROUP", "UPDATES")
	}
	for _, t := range info.GetTensors() {
		name, dtype, shape := t.GetName(), tensor.TypeName(t.GetDtype()), "["+join(t.GetShape(), ", ", sprint)+"]"
		switch {
		case isSaved:
			p.row(name, dtype, shape)
		case t.GetBuffer():
			p.row(name, dtype, shape, "buffer", "-")
		default:
			p.row(name, dtype, shape, t.GetGroup(), t.GetUpdates())
		}
	}
}
