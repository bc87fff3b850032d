package shm

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// Borrow returns the name of a socket through which a client can lend its own memory, once.
func Borrow(writable bool) (*Loan, string, error) {
	listener, name, err := listen()
	if err != nil {
		return nil, "", err
	}
	loans.Add(1)
	loan, done := &Loan{}, make(chan struct{})
	go func() {
		defer close(done)
		defer listener.Close()
		serveOnce(listener, func(conn *net.UnixConn) error { return loan.receive(conn, writable) })
	}()
	loan.stop = func() {
		_ = listener.Close() // It has usually been closed already.
		<-done
	}
	return loan, name, nil
}

func (l *Loan) receive(conn *net.UnixConn, writable bool) error {
	if err := conn.SetDeadline(time.Now().Add(handoverTimeout)); err != nil {
		return err
	}
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	region, err := receiveRegion(conn, func(fd int, size int64) (*Region, error) {
		const page = 4096 // The rest of the last page can be touched, and direct I/O needs it.
		region, err := mapRegion(fd, int((size+page-1)&^(page-1)), protection)
		if err == nil {
			region.Size = size
		}
		return region, err
	})
	if err != nil {
		return err
	}
	l.region.Swap(region).Close()
	_, err = conn.Write([]byte{0})
	return err
}

// Lend creates memory, and hands it to the server that has named a socket.
func Lend(socket string, size int) (*Region, error) {
	region, file, err := create(size)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	conn, err := dial(socket)
	if err == nil {
		defer conn.Close()
		_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(file.Fd())), nil)
	}
	if err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if err != nil {
		region.Close()
		return nil, errors.Join(errors.New("the server did not take the memory"), err)
	}
	return region, nil
}

// forget takes the region's pages out of this process. They keep their contents, and come back when touched.
func (r *Region) forget() { _ = unix.Madvise(r.Bytes, unix.MADV_DONTNEED) } // Only a hint.
