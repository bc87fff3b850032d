package main

import (
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/server/access"
)

func tokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Create, list and revoke the tokens in a server's token file",
		Long: "Create, list and revoke the tokens in the file that 'optstate serve --tokens' reads. A running " +
			"server follows it.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(createTokenCommand(), listTokensCommand(), revokeTokenCommand())
	return cmd
}

func withTokenFile(cmd *cobra.Command, run func(path string, args []string, out output) error) *cobra.Command {
	var out output
	path := cmd.Flags().String("tokens", "", "the token `file`")
	_ = cmd.MarkFlagRequired("tokens") // The flag exists.
	shareEnv(cmd)
	cmd.Flags().BoolVar(&out.json, "json", false, "print JSON")
	cmd.RunE = func(_ *cobra.Command, args []string) error { return run(*path, args, out) }
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	return cmd
}

func createTokenCommand() *cobra.Command {
	var grant access.Grant
	cmd := withTokenFile(&cobra.Command{
		Use:   "create NAME",
		Short: "Make a token and print it, this once; the file gets only its hash",
		Args:  cobra.ExactArgs(1),
	}, func(path string, args []string, out output) error {
		grant.Name = args[0]
		if err := grant.Validate(); err != nil {
			return failf(errUsage, "%v", err)
		}
		if info, err := os.Stdout.Stat(); err == nil && info.Mode().IsRegular() {
			_ = os.Stdout.Chmod(0o600) // A shell makes the file readable by all. One that is not ours keeps its mode.
		}
		token, err := access.Create(path, grant)
		if err != nil {
			return err
		}
		return out.printLine(object{"name": grant.Name, "role": grant.Role, "prefix": grant.Prefix, "token": token},
			"%s", token)
	})
	cmd.Flags().Func("role", "the token's `role`: read, contributor, worker or admin", func(name string) (err error) {
		grant.Role, err = access.ParseRole(strings.TrimSpace(name))
		return err
	})
	cmd.Flags().Func("prefix",
		"cover only sessions whose names begin with this `text` (default all)", func(prefix string) error {
			prefix = strings.TrimSpace(prefix)
			// An unset variable in a script must not come to mean all.
			if prefix == "" {
				return failf(errUsage, "it is empty; leave it out to cover all sessions")
			}
			grant.Prefix = strings.TrimSuffix(prefix, "*")
			return nil
		})
	for name, usage := range map[string]string{
		"max-bytes":    "quota on the stored `size` of all sessions with the prefix, such as 500GiB (default none)",
		"worker":       "`name` of the worker that a contributor is (default the token's name)",
		"max-sessions": "quota on the `number` of sessions with the prefix (default none)",
	} {
		cmd.Flags().Func(name, usage, func(text string) error { return grant.SetOption(name, text) })
	}
	_ = cmd.MarkFlagRequired("role") // The flag exists.
	return cmd
}

func listTokensCommand() *cobra.Command {
	return withTokenFile(&cobra.Command{
		Use:   "list",
		Short: "List the tokens' names, roles, sessions and quotas",
		Args:  cobra.NoArgs,
	}, func(path string, _ []string, out output) error {
		grants, err := access.List(path)
		if err != nil {
			return err
		}
		return out.print(object{"tokens": grants}, func(p *page) {
			columns := 3
			if slices.ContainsFunc(grants, func(g access.Grant) bool { return g.MaxBytes > 0 || g.MaxSessions > 0 }) {
				columns = 5
			}
			row := func(cells ...any) { p.row(cells[:columns]...) }
			row("NAME", "ROLE", "SESSIONS", "MAX BYTES", "MAX SESSIONS")
			for _, g := range grants {
				role := sprint(g.Role)
				if g.Worker != "" && g.Worker != g.Name {
					role += " as " + g.Worker
				}
				row(g.Name, role, g.Prefix+"*", bound(uint64(g.MaxBytes), formatBytes),
					bound(uint64(g.MaxSessions), sprint))
			}
		})
	})
}

func revokeTokenCommand() *cobra.Command {
	return withTokenFile(&cobra.Command{
		Use:   "revoke NAME",
		Short: "Remove a token, which also ends its open streams within a second",
		Args:  cobra.ExactArgs(1),
	}, func(path string, args []string, out output) error {
		if err := access.Revoke(path, args[0]); err != nil {
			return err
		}
		return out.printLine(object{"revoked": args[0]}, "revoked token %s", args[0])
	})
}

// bound formats a bound of a quota, where 0 is none.
func bound(value uint64, format func(uint64) string) string {
	if value == 0 {
		return "-"
	}
	return format(value)
}
