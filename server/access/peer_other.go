//go:build !linux

package access

import (
	"net"
	"net/netip"
)

func unixPeer(*net.UnixConn) (uint32, error) { return 0, errUnknowable }

func tcpPeer(_, _ netip.AddrPort) (uint32, error) { return 0, errUnknowable }
