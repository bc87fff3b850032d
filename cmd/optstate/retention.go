package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/client"
)

func retentionCommand() *cobra.Command {
	var change client.Retention
	cmd := withClient(&cobra.Command{
		Use:   "retention SESSION",
		Short: "Show or change how much history a session keeps",
		Long: "Show or change how much history a session keeps. " +
			"Checkpoints, metrics and the states of --keep-every are kept beside it, and do not count.",
		Args: cobra.ExactArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		info, err := in.session().Info(ctx)
		if err == nil && proto.Size(&change) > 0 {
			info, err = in.session().SetRetention(ctx, &change)
		}
		if err != nil {
			return err
		}
		return in.print(info, func(p *page) { p.history(info) })
	})
	retentionFlags(cmd, &change)
	return cmd
}

func (p *page) history(info *client.Info) {
	retention := client.SettingsOf(info).Retention
	size, snapshots := "the larger of 1 GiB and ten times the state", "2"
	if retention.Bytes != nil {
		size = formatBytes(retention.GetBytes())
	}
	if retention.Snapshots != nil {
		snapshots = sprint(retention.GetSnapshots())
	}
	p.row("keep bytes:", size)
	p.row("keep snapshots:", snapshots)
	if retention.GetKeepEvery() > 0 {
		p.row("keep every:", retention.GetKeepEvery())
	}
	if len(retention.GetKeepBest()) > 0 {
		p.row("keep best:", formatPairs(retention.GetKeepBest()))
	}
	p.row("stored:", formatBytes(info.GetStoredBytes()))
	var ranges []string
	for _, kept := range info.GetKept() {
		if kept.GetFirst() == kept.GetLast() {
			ranges = append(ranges, sprint(kept.GetFirst()))
		} else {
			ranges = append(ranges, fmt.Sprintf("%d-%d", kept.GetFirst(), kept.GetLast()))
		}
	}
	if len(ranges) > 0 {
		p.row("oldest step:", info.GetKept()[0].GetFirst())
		p.row("kept steps:", strings.Join(ranges, ", "))
	}
}
