package folder

import (
	"io/fs"
	"os"
	"syscall"
)

func isMine(info fs.FileInfo) bool { return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() }

// detached keeps a server from getting the Ctrl-C that is meant for the process that started it.
func detached() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }
