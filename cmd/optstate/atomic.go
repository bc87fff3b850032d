package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// writeAtomically makes the whole file appear at path, durably, or leaves path as it was. Where the file system
// allows, the file has no name until it is whole, so a killed process leaves nothing. Elsewhere it is locked, and the
// next export to the folder removes one that no longer is.
func writeAtomically(path string, overwrite bool, write func(io.Writer) error) error {
	if err := checkVacant(path, overwrite); err != nil {
		return err
	}
	dir := filepath.Dir(path)
	removeAbandoned(dir)
	partial := filepath.Join(dir, ".optstate-"+rand.Text()+".partial")
	file, err := createNameless(dir)
	nameless := err == nil
	if !nameless { // Not os.CreateTemp, whose files ignore the umask.
		file, err = os.OpenFile(partial, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	}
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(partial)
	defer file.Close()
	_ = syscall.Flock(int(file.Fd()), syscall.LOCK_EX) // Without locks, nobody removes it either.
	if err := write(file); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	if err := checkVacant(path, overwrite); err != nil { // It may have been taken during a long export.
		return err
	}
	if nameless {
		if err := giveName(file, partial); err != nil {
			return fmt.Errorf("cannot write %s: %w", path, err)
		}
	}
	if err := os.Rename(partial, path); err != nil {
		return err
	}
	directory, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}

func removeAbandoned(dir string) {
	names, _ := fs.Glob(os.DirFS(dir), ".optstate-*.partial")
	for _, name := range names {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR, 0)
		if err != nil {
			continue
		}
		info, err := file.Stat()
		// One that is new and empty may be about to be locked.
		begun := err == nil && (info.Size() > 0 || time.Since(info.ModTime()) > time.Minute)
		if begun && syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil {
			_ = os.Remove(file.Name())
		}
		_ = file.Close()
	}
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
