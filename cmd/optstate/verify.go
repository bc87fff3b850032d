package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func verifyCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:   "verify [SESSION...]",
		Short: "Check every checksum, and replay the log against the snapshots",
		Long: "Check every checksum of the named sessions, or of all, and replay the log against the snapshots.\n" +
			"It changes nothing. With --data it needs no server.",
		ValidArgsFunction: anySessions,
	}, verify)
}

func verify(ctx context.Context, in *invocation) (err error) {
	names := in.args
	if len(names) == 0 {
		if names, err = sessionNames(ctx, in.client, nil); err != nil {
			return err
		} else if len(names) == 0 { // Success would read as "my runs are whole".
			return failf(client.ErrNotFound, "there are no sessions to verify")
		}
	}
	results, reports := make([]*client.Verification, len(names)), make([]object, len(names))
	var damaged []string
	for i, name := range names {
		if results[i], err = in.client.Handle(name).Verify(ctx); err != nil {
			return fmt.Errorf("verifying %s: %w", name, err)
		}
		reports[i] = plain(results[i])
		reports[i]["session"] = name
		if len(results[i].GetProblems()) > 0 {
			damaged = append(damaged, name)
		}
	}
	err = in.print(object{"sessions": reports}, func(p *page) {
		for i, name := range names {
			p.verification(name, results[i])
		}
	})
	if err == nil && len(damaged) > 0 {
		return failf(client.ErrDamaged, "damaged: %s", strings.Join(damaged, ", "))
	}
	return err
}

func (p *page) verification(name string, v *client.Verification) {
	if len(v.GetProblems()) == 0 {
		p.linef("%s: ok at step %d (snapshots: %d, records: %d, %s)",
			name, v.GetLastGoodStep(), v.GetSnapshots(), v.GetRecords(), formatBytes(v.GetStoredBytes()))
		return
	}
	p.linef("%s: damaged", name)
	for _, problem := range v.GetProblems() {
		p.linef("  %s", problem)
	}
	if v.LastGoodStep == nil {
		p.linef("  No step can be rebuilt.")
		return
	}
	p.linef("  The last good step is %d. 'optstate recover %s' returns to it, and %s.", v.GetLastGoodStep(), name, recoveryCost(v))
}
