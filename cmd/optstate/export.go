package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/optstate/optstate/client"
)

func exportCommand() *cobra.Command {
	var options client.ExportOptions
	var force bool
	cmd := withClient(&cobra.Command{
		Use:   "export SESSION FILE",
		Short: "Write the current state or a kept one as a safetensors file",
		Long: "Write the current state or a kept one as a safetensors file, or with - to standard output. " +
			"With --weights, write only one module's weights, for load_model or from_pretrained.",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, nil),
	}, func(ctx context.Context, in *invocation) error {
		var exported *client.Exported
		write := func(w io.Writer) (err error) {
			progress, finish := progressBar("exporting")
			defer finish()
			options.Progress = progress
			exported, err = in.session().Export(ctx, w, options)
			if err == nil && exported.Excluded > 0 {
				fmt.Fprintf(os.Stderr, "left out tensors that the script excluded from the session: %d\n",
					exported.Excluded)
			}
			return err
		}
		path := in.args[1]
		if path == "-" {
			if term.IsTerminal(int(os.Stdout.Fd())) {
				return failf(errUsage, "an export is binary; redirect standard output, or name a file")
			}
			return write(os.Stdout)
		}
		if err := writeAtomically(path, force, write); err != nil {
			return err
		}
		step := exported.Position.GetStep()
		if options.Weights != "" {
			result := object{"file": path, "step": step, "bytes": exported.Bytes, "excluded": exported.Excluded}
			return in.printLine(result,
				"exported the weights of %s at step %d of %s to %s (%s)",
				options.Weights, step, in.args[0], path, formatBytes(uint64(exported.Bytes)))
		}
		return in.printLine(object{"file": path, "step": step, "bytes": exported.Bytes, "digest": exported.Digest},
			"exported step %d of %s to %s (%s, digest %s)", step, in.args[0], path,
			formatBytes(uint64(exported.Bytes)), exported.Digest)
	})
	pointFlags(cmd, &options.At)
	usage := "write only the attached `module` of this name, such as model"
	cmd.Flags().Func("weights", usage, func(name string) error {
		if name == "" {
			return errors.New("name a module, such as model")
		}
		options.Weights = name
		return nil
	})
	cmd.Flags().BoolVarP(&force, "force", "f", false, "overwrite the file if it exists")
	return cmd
}
