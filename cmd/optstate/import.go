package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/shards"
)

func importCommand() *cobra.Command {
	options := client.ImportOptions{Changes: &client.Changes{}}
	var settings settingFlags
	cmd := withClient(&cobra.Command{
		Use:   "import SESSION FILE",
		Short: "Start a session from an export, or from a safetensors file of weights",
		Long: "Start a session from an export, or with - from standard input. A plain file of weights has no\n" +
			"optimizer state, so it needs --rule and --zero-velocity. For a model that was saved in shards,\n" +
			"FILE is its folder or its index file.",
		Example: "  optstate import run run.safetensors\n" +
			"  optstate import tuned model.safetensors --zero-velocity --rule adamw --lr 1e-4 --buffer '*.running_*'",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, nil),
		Annotations:       map[string]string{fillsAnnotation: "yes"},
	}, func(ctx context.Context, in *invocation) error {
		if settings.given() {
			options.Settings = settings.over(nil)
		}
		progress, finish := progressBar("importing")
		options.Progress = progress
		info, err := importPath(ctx, in.client, in.args[0], in.args[1], options)
		finish()
		if err != nil {
			return err
		}
		return in.printLine(info, "imported %s at step %d (%s, %d parameters)",
			info.GetName(), info.GetPosition().GetStep(), info.GetRule(), info.GetParameterCount())
	})
	changeFlags(cmd, options.Changes)
	settings.register(cmd)
	cmd.Flags().StringArrayVar(&options.Buffers, "buffer", nil,
		"`pattern` of plain weights that are buffers, where * is any text; may be repeated")
	return cmd
}

func importPath(
	ctx context.Context, c *client.Client, session, path string, options client.ImportOptions,
) (*client.Info, error) {
	if path == "-" {
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, failf(errUsage, "standard input is a terminal; redirect it, or name a file")
		}
		return c.Import(ctx, session, os.Stdin, options)
	}
	info, err := c.ImportFile(ctx, session, path, options)
	if _, statErr := os.Stat(session); errors.Is(err, os.ErrNotExist) && statErr == nil {
		return nil, fmt.Errorf("%w; the session's name comes first, then the file", err)
	}
	return info, err
}

// layoutCommand is how the Python client imports a model in shards.
func layoutCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "layout PATH",
		Short:  "Print, as JSON, how a model's shards make one file, or null if PATH is that file",
		Args:   cobra.ExactArgs(1),
		Hidden: true,
		RunE: func(_ *cobra.Command, args []string) error {
			layout, err := shards.Find(args[0])
			if err != nil {
				return err
			}
			return json.NewEncoder(os.Stdout).Encode(layout)
		},
	}
}
