package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server/backup"
)

func verifyCommand() *cobra.Command {
	cmd := withClient(&cobra.Command{
		Use:   "verify [SESSION...]",
		Short: "Check every checksum, and replay the log against the snapshots",
		Long: "Check every checksum of the named sessions, or of all, and replay the log against the snapshots.\n" +
			"It changes nothing. With --data, which may be s3://BUCKET/PREFIX, it needs no server.",
		ValidArgsFunction: anySessions,
	}, verifyThroughServer)
	throughServer := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		data, asJSON := cmd.Flag("data").Value.String(), cmd.Flag("json").Value.String() == "true"
		if !isURL(data) {
			return throughServer(cmd, args)
		}
		return verifyBucket(cmd.Context(), output{json: asJSON}, data, args)
	}
	return cmd
}

func verifyThroughServer(ctx context.Context, in *invocation) (err error) {
	names := in.args
	if len(names) == 0 {
		names, err = sessionNames(ctx, in.client, nil)
	}
	if err != nil {
		return err
	} else if len(names) == 0 { // Success would read as "my runs are whole".
		return failf(client.ErrNotFound, "there are no sessions to verify")
	}
	return in.verify(names, func(name string) (*client.Verification, error) {
		return in.client.Handle(name).Verify(ctx)
	})
}

// verifyBucket starts no server, which would take the sessions from any that has them.
func verifyBucket(ctx context.Context, out output, location string, names []string) error {
	bucket, err := openStore(ctx, location, false)
	if err != nil {
		return err
	}
	defer bucket.Close()
	names, err = namesIn(bucket, location, names)
	if err != nil {
		return err
	}
	return out.verify(names, func(name string) (*client.Verification, error) {
		return backup.Verify(ctx, bucket, name)
	})
}

func (o output) verify(names []string, check func(name string) (*client.Verification, error)) (err error) {
	results, reports := make([]*client.Verification, len(names)), make([]object, len(names))
	var damaged []string
	for i, name := range names {
		results[i], err = check(name)
		if err != nil {
			return fmt.Errorf("verifying %s: %w", name, err)
		}
		reports[i] = plain(results[i])
		reports[i]["session"] = name
		if len(results[i].GetProblems()) > 0 {
			damaged = append(damaged, name)
		}
	}
	err = o.print(object{"sessions": reports}, func(p *page) {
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
	p.linef("  The last good step is %d. 'optstate recover %s' returns to it, and %s.", v.GetLastGoodStep(), name,
		recoveryCost(v))
}
