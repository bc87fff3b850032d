package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/optstate/optstate/client"
)

func importCommand() *cobra.Command {
	options := client.ImportOptions{Changes: &client.Changes{}}
	var settings settingFlags
	cmd := withClient(&cobra.Command{
		Use:   "import SESSION FILE",
		Short: "Start a session from an export, or from a safetensors file of weights",
		Long: "Start a session from an export, or with - from standard input. A plain file of weights has no\n" +
			"optimizer state, so it needs --rule and --zero-velocity.",
		Example: "  optstate import run run.safetensors\n" +
			"  optstate import tuned model.safetensors --zero-velocity --rule adamw --lr 1e-4 --buffer '*.running_*'",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, nil),
		Annotations:       map[string]string{fillsAnnotation: "yes"},
	}, func(ctx context.Context, in *invocation) error {
		file, err := openImport(in.args[0], in.args[1])
		if err != nil {
			return err
		}
		defer file.Close()
		if settings.given() {
			options.Settings = settings.over(nil)
		}
		progress, finish := progressBar("importing")
		options.Progress = progress
		info, err := in.client.Import(ctx, in.args[0], file, options)
		finish()
		if err != nil {
			return err
		}
		return in.printLine(info, "imported %s at step %d (%s, %d parameters)",
			info.GetName(), info.GetPosition().GetStep(), info.GetRule(), info.GetParameterCount())
	})
	changeFlags(cmd, options.Changes)
	settings.register(cmd)
	cmd.Flags().StringArrayVar(&options.Buffers, "buffer", nil, "`pattern` of plain weights that are buffers, where * is any text; may be repeated")
	return cmd
}

func openImport(session, path string) (*os.File, error) {
	if path == "-" {
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, failf(errUsage, "standard input is a terminal; redirect it, or name a file")
		}
		return os.Stdin, nil
	}
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		if _, statErr := os.Stat(session); statErr == nil {
			return nil, fmt.Errorf("%w; the session's name comes first, then the file", err)
		}
	}
	return file, err
}
