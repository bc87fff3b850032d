package shm

import (
	"crypto/rand"
	"errors"
	"net"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const handoverTimeout = 10 * time.Second

// create returns new memory whose size is sealed, and its descriptor.
func create(size int) (*Region, *os.File, error) {
	fd, err := unix.MemfdCreate("optstate", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fd), "shared memory")
	var region *Region
	if err = file.Truncate(int64(size)); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		region, err = mapRegion(fd, size, unix.PROT_READ|unix.PROT_WRITE)
	}
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return region, file, nil
}

func listen() (*net.UnixListener, string, error) {
	name := "optstate-" + rand.Text()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: "@" + name})
	return listener, name, err
}

// Offer creates a region, and returns the name of a socket that hands it over once. Closing the region ends the
// offer.
func Offer(size int) (*Region, string, error) {
	region, file, err := create(size)
	if err != nil {
		return nil, "", err
	}
	listener, name, err := listen()
	if err != nil {
		region.Close()
		return nil, "", errors.Join(err, file.Close())
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer file.Close()
		defer listener.Close()
		serveOnce(listener, func(conn *net.UnixConn) error {
			_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(file.Fd())), nil)
			return err
		})
	}()
	unmap := region.close
	region.close = func() {
		_ = listener.Close() // It has usually been closed already.
		<-done
		unmap()
	}
	return region, name, nil
}

// serveOnce takes connections until serve has succeeded for one of this user's, or the time is up.
func serveOnce(listener *net.UnixListener, serve func(*net.UnixConn) error) {
	_ = listener.SetDeadline(time.Now().Add(handoverTimeout)) // If the listener is closed, Accept says so.
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			return
		}
		if err = checkUser(conn); err == nil {
			err = serve(conn)
		}
		_ = conn.Close() // All that it was for has been sent.
		if err == nil {
			return
		}
	}
}

func dial(socket string) (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: "@" + socket})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(checkUser(conn), conn.SetDeadline(time.Now().Add(handoverTimeout))); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// Fetch maps the first bytes of a region that was offered.
func Fetch(socket string, size int) (*Region, error) {
	conn, err := dial(socket)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return receiveRegion(conn, func(fd int, offered int64) (*Region, error) {
		if offered < int64(size) {
			return nil, errors.New("the server's memory is too small")
		}
		return mapRegion(fd, size, unix.PROT_READ|unix.PROT_WRITE)
	})
}

// receiveRegion reads a descriptor, and has it mapped if its memory cannot shrink.
func receiveRegion(conn *net.UnixConn, mapIt func(fd int, size int64) (*Region, error)) (*Region, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, length, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:length]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) == 0 {
		return nil, errors.New("the other side handed over no memory")
	}
	for _, fd := range fds {
		defer unix.Close(fd) //nolint:errcheck // The mapping outlives it.
	}
	var info unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fds[0]), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstat(fds[0], &info) != nil {
		return nil, errors.New("the size of the other side's memory is not sealed")
	}
	return mapIt(fds[0], info.Size)
}

// mapRegion puts the memory on the boundary of a huge page, without which it is mapped in small ones.
func mapRegion(fd, size, protection int) (*Region, error) {
	room, err := unix.Mmap(-1, 0, size+hugePage, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	bytes := room[-uintptr(unsafe.Pointer(&room[0]))%hugePage:][:size:size]
	_, err = unix.MmapPtr(fd, 0, unsafe.Pointer(unsafe.SliceData(bytes)), uintptr(size), protection,
		unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(room))
	}
	unmap := func(bytes []byte) { _ = unix.Munmap(bytes) } // It fails only for memory that is not mapped.
	region := &Region{Bytes: bytes, Size: int64(size)}
	forgotten := runtime.AddCleanup(region, unmap, room)
	region.close = func() {
		forgotten.Stop()
		runtime.KeepAlive(region)
		unmap(room)
	}
	return region, nil
}

func checkUser(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	if controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); controlErr != nil || err != nil {
		return errors.Join(controlErr, err)
	}
	if int(peer.Uid) != os.Geteuid() {
		return errors.New("the other side belongs to another user")
	}
	return nil
}
