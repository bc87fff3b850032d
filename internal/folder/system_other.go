//go:build !unix

package folder

import (
	"io/fs"
	"syscall"
)

func isMine(fs.FileInfo) bool { return false }

func detached() *syscall.SysProcAttr { return nil }
