//go:build !linux

package vfs

import "os"

// On macOS, os.File.Sync is F_FULLFSYNC, which flushes the drive's cache.
func wrap(file *os.File) File { return file }
