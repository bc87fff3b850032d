package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/optstate/optstate/client"
)

func exportCommand() *cobra.Command {
	var options client.ExportOptions
	var force bool
	cmd := withClient(&cobra.Command{
		Use:               "export SESSION FILE",
		Short:             "Write the current state or a kept one as a safetensors file",
		Long:              "Write the current state or a kept one as a safetensors file, or with - to standard output.",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, nil),
	}, func(ctx context.Context, in *invocation) error {
		var exported *client.Exported
		write := func(w io.Writer) (err error) {
			progress, finish := progressBar("exporting")
			defer finish()
			options.Progress = progress
			exported, err = in.session().Export(ctx, w, options)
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
		return in.printLine(object{"file": path, "step": step, "bytes": exported.Bytes, "digest": exported.Digest},
			"exported step %d of %s to %s (%s, digest %s)", step, in.args[0], path, formatBytes(uint64(exported.Bytes)), exported.Digest)
	})
	pointFlags(cmd, &options.At)
	cmd.Flags().BoolVarP(&force, "force", "f", false, "overwrite the file if it exists")
	return cmd
}

// writeAtomically makes the whole file appear at path, durably, or leaves path as it was.
func writeAtomically(path string, overwrite bool, write func(io.Writer) error) error {
	if err := checkVacant(path, overwrite); err != nil {
		return err
	}
	// Not os.CreateTemp, whose files ignore the umask.
	temporary := filepath.Join(filepath.Dir(path), ".optstate-"+rand.Text()+".partial")
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(temporary)
	defer file.Close()
	if err := write(file); err != nil {
		return err
	}
	if err := errors.Join(file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := checkVacant(path, overwrite); err != nil { // It may have been taken during a long export.
		return err
	}
	if err := os.Rename(temporary, path); err != nil {
		return err
	}
	directory, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}

func checkVacant(path string, overwrite bool) error {
	switch info, err := os.Lstat(path); {
	case errors.Is(err, os.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return failf(errUsage, "%s is a directory, link or device; name a file, or - for standard output", path)
	case !overwrite:
		return failf(os.ErrExist, "%s exists; overwrite it with --force", path)
	default:
		return nil
	}
}
