package access

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

func unixPeer(conn *net.UnixConn) (uint32, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err := errors.Join(controlErr, err); err != nil {
		return 0, err
	}
	return mapped(peer.Uid)
}

// These are the structures of sock_diag(7) and linux/inet_diag.h. Ports and addresses are big-endian.
type (
	socketID struct {
		SourcePort, DestinationPort [2]byte
		Source, Destination         [16]byte
		Interface                   uint32
		Cookie                      [2]uint32
	}
	diagRequest struct {
		Header                       unix.NlMsghdr
		Family, Protocol, Extensions uint8
		_                            uint8
		States                       uint32
		ID                           socketID
	}
	diagReply struct {
		Header                                     unix.NlMsghdr
		Family, State, Timer, Retransmits          uint8
		ID                                         socketID
		Expires, ReadQueue, WriteQueue, UID, Inode uint32
	}
)

// tcpPeer asks the kernel who owns the other end of a connection within this machine.
func tcpPeer(ours, theirs netip.AddrPort) (uint32, error) {
	const noCookie = ^uint32(0)
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP,
		ID: socketID{Cookie: [2]uint32{noCookie, noCookie}}}
	request.Header = unix.NlMsghdr{
		Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST,
	}
	if theirs.Addr().Unmap().Is4() {
		request.Family = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], theirs.Port())
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], ours.Port())
	copy(request.ID.Source[:], theirs.Addr().Unmap().AsSlice())
	copy(request.ID.Destination[:], ours.Addr().Unmap().AsSlice())

	reply, err := askKernel(request)
	if err != nil {
		return 0, err
	}
	// A socket that its process has closed has no inode, and is reported as root's. And without the connection,
	// the kernel reports whoever listens on its port.
	if reply.Inode == 0 || reply.ID.DestinationPort != request.ID.DestinationPort {
		return 0, errGone
	}
	return mapped(reply.UID)
}

var errGone = errors.New("its other end is closed, or is not on this machine")

func askKernel(request diagRequest) (reply diagReply, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return reply, fmt.Errorf("it may not open an AF_NETLINK socket: %w", err)
	}
	defer unix.Close(fd) //nolint:errcheck // Nothing is lost.
	encoded, _ := binary.Append(nil, binary.NativeEndian, request)
	if err := unix.Sendto(fd, encoded, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return reply, err
	}
	// The kernel has answered by the time that sending returns.
	answer := make([]byte, 1024)
	n, sender, err := unix.Recvfrom(fd, answer, unix.MSG_DONTWAIT)
	if err != nil {
		return reply, err
	}
	_, err = binary.Decode(answer[:n], binary.NativeEndian, &reply)
	if from, _ := sender.(*unix.SockaddrNetlink); from == nil || from.Pid != 0 || err != nil ||
		reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		return reply, errGone
	}
	return reply, nil
}

// unmappedID is the one id that stands for all users outside the server's user namespace, or -1 if there are none.
var unmappedID = sync.OnceValue(func() int64 {
	ranges, err := os.ReadFile("/proc/self/uid_map")
	if err != nil || bytes.Contains(ranges, []byte("4294967295")) {
		return -1
	}
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	if id, err := strconv.ParseInt(string(bytes.TrimSpace(text)), 10, 64); err == nil {
		return id
	}
	return 65534
})

func mapped(id uint32) (uint32, error) {
	if int64(id) == unmappedID() {
		return 0, errors.New("its user is outside the server's user namespace")
	}
	return id, nil
}
