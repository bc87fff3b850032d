package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server/backup"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/local"
	"github.com/optstate/optstate/server/store/s3"
)

func backupCommand() *cobra.Command {
	var options backup.Options
	cmd := withClient(&cobra.Command{
		Use:   "backup DEST [SESSION...]",
		Short: "Copy sessions, with their history, to a folder or s3://BUCKET/PREFIX",
		Long: "Copy the named sessions, or all, to a folder or s3://BUCKET/PREFIX, while the server goes on.\n" +
			"A later backup to the same place copies only what is new, and replaces each session's all or nothing.",
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: complete(nil, sessionNames),
	}, func(ctx context.Context, in *invocation) (err error) {
		names, all := in.args[1:], len(in.args) == 1
		if all {
			names, err = sessionNames(ctx, in.client, nil)
		}
		if err != nil {
			return err
		} else if len(names) == 0 { // Success would read as "my runs are safe".
			return failf(client.ErrNotFound, "there are no sessions to back up")
		}
		to, err := openStore(ctx, in.args[0], true)
		if err != nil {
			return err
		}
		defer to.Close()
		return in.forEach(ctx, names, func(name string) (object, string, error) {
			result, err := backup.Save(ctx, in.client, name, to, options)
			if all && errors.Is(err, client.ErrNotFound) {
				return object{"deleted": true}, "was deleted meanwhile", nil
			} else if err != nil {
				return nil, "", err
			}
			step := result.Session.GetPosition().GetStep()
			return object{"step": step, "copied_bytes": result.Copied},
				fmt.Sprintf("backed up at step %d (%s copied)", step, formatBytes(uint64(result.Copied))), nil
		})
	})
	cmd.Flags().BoolVar(&options.Full, "full", false, "copy everything again, which repairs a damaged backup")
	cmd.Flags().BoolVar(&options.Replace, "replace", false, "replace the backup of an earlier session of the same name")
	return cmd
}

func restoreCommand() *cobra.Command {
	var as string
	cmd := withClient(&cobra.Command{
		Use:   "restore SOURCE [SESSION...]",
		Short: "Start sessions from a backup, with their history",
		Long: "Start the named sessions, or all, from a backup in a folder or s3://BUCKET/PREFIX.\n" +
			"Each is verified first, and appears whole or not at all. A session that exists is never replaced.",
		Args:              cobra.MinimumNArgs(1),
		Annotations:       map[string]string{fillsAnnotation: "yes"},
		ValidArgsFunction: complete(nil),
	}, func(ctx context.Context, in *invocation) error {
		from, err := openStore(ctx, in.args[0], false)
		if err != nil {
			return err
		}
		defer from.Close()
		names, err := namesIn(from, in.args[0], in.args[1:])
		if err != nil {
			return err
		} else if as != "" && len(names) > 1 {
			return failf(errUsage, "--as is for one session; name it after %s", in.args[0])
		}
		return in.forEach(ctx, names, func(name string) (object, string, error) {
			info, err := backup.Restore(ctx, from, name, in.client, cmp.Or(as, name))
			step := info.GetPosition().GetStep()
			return object{"as": info.GetName(), "step": step},
				fmt.Sprintf("restored as %s at step %d", info.GetName(), step), err
		})
	})
	cmd.Flags().StringVar(&as, "as", "", "restore one session under this `name`")
	return cmd
}

// openStore opens a folder or a prefix that no server of this command's works on.
func openStore(ctx context.Context, location string, toWrite bool) (store.CopyStore, error) {
	if location == "" {
		return nil, failf(errUsage, "the place of the backup is empty; give a folder or s3://BUCKET/PREFIX")
	}
	if isURL(location) && toWrite {
		return s3.Open(ctx, location)
	} else if isURL(location) {
		return s3.OpenToRead(ctx, location)
	}
	if err := checkDataDirectory(location, toWrite); err != nil {
		if entries, _ := os.ReadDir(location); toWrite && len(entries) > 0 {
			return nil, failf(errUsage, "%s holds other files; give a new or empty folder, or an earlier backup",
				location)
		}
		return nil, err
	}
	return local.Open(location)
}

// namesIn returns the names that were given, or else all that a store has.
func namesIn(from store.Store, location string, given []string) ([]string, error) {
	if len(given) > 0 {
		return given, nil
	}
	names, err := from.Names()
	if err == nil && len(names) == 0 {
		err = failf(client.ErrNotFound, "there are no sessions in %s", location)
	}
	return names, err
}

// forEach reports on each session as it is done. One that fails does not stop the others, unless the server is gone.
func (o output) forEach(ctx context.Context, names []string, do func(name string) (object, string, error)) error {
	reports := []object{}
	var failed []string
	var first error
	for _, name := range names {
		report, line, err := do(name)
		if err != nil {
			report = object{"error": err.Error()}
			failed, first = append(failed, name), cmp.Or(first, err)
		}
		if err != nil && len(names) > 1 {
			fmt.Fprintln(os.Stderr, printable(fmt.Sprintf("optstate: %s: %v", name, err)))
		} else if err == nil && !o.json {
			fmt.Println(printable(name + ": " + line))
		}
		report["session"] = name
		reports = append(reports, report)
		if ctx.Err() != nil || errors.Is(err, client.ErrUnavailable) {
			failed = append(failed, names[len(reports):]...)
			first = cmp.Or(first, ctx.Err())
			break
		}
	}
	if o.json {
		first = cmp.Or(first, printJSON(object{"sessions": reports}))
	}
	if len(failed) > 0 && len(names) > 1 {
		return failf(first, "not done: %s", strings.Join(failed, ", "))
	}
	return first
}
