package folder

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// Ready begins the line with which `optstate local` gives the address of a directory's server.
	Ready = "listening on "

	retryPause = 10 * time.Millisecond
	// How long to wait for a server that cannot be joined: one that `optstate serve` runs, one that is saving its
	// sessions on its way out, and any other, which may be about to start or to give way.
	servingWait  = 300 * time.Millisecond
	stoppingWait = 2 * time.Minute
	otherWait    = 3 * time.Second
)

// Open returns the address of a directory's local server. If there is none, it calls take, which locks the directory
// or fails with ErrInUse, and returns the Host that this process then is. With insist, a server on another host is
// asked to give way if nobody holds it.
func Open(dir string, insist bool, take func() error) (address string, host *Host, err error) {
	path, err := socketPath(dir)
	if err != nil {
		return "", nil, err
	}
	for began := time.Now(); ; time.Sleep(retryPause + time.Since(began)/20) {
		err := take()
		if err == nil {
			host, err := newHost(dir, path)
			return "unix:" + path, host, err
		} else if !errors.Is(err, ErrInUse) {
			return "", nil, err
		}
		r, wait := readRecord(dir), otherWait
		switch {
		case r == nil:
		case r.Stopping:
			wait = stoppingWait
		case !r.Local:
			wait = servingWait
		case r.Host != hostname():
			if insist && !r.wanted {
				markWanted(dir)
			}
		case reach(dir, path, r):
			return "unix:" + path, nil, nil
		}
		if time.Since(began) > wait {
			return "", nil, inUse(dir, r)
		}
	}
}

// reach reports whether a record's server answers at path, which it links to the server's own socket if need be.
// A job of a cluster may have a /tmp of its own, which others on the host see only through /proc.
func reach(dir, path string, r *record) bool {
	ours, _ := os.Stat(dir)
	if theirs, err := os.Stat(r.Data); err == nil && !os.SameFile(ours, theirs) {
		return false // The record was copied with the directory.
	}
	socket := strings.TrimPrefix(r.Address, "unix:")
	for _, place := range []string{socket, filepath.Join("/proc", strconv.Itoa(r.PID), "root", socket)} {
		conn, err := net.Dial("unix", place)
		if err != nil {
			continue
		}
		_ = conn.Close()
		return place == path || link(place, path) && link(place+holdSuffix, path+holdSuffix)
	}
	return false
}

func link(target, path string) bool {
	_ = os.Remove(path) // If it stays, linking says so.
	return os.Symlink(target, path) == nil
}

// Hold keeps a local server running.
type Hold struct {
	conn      *net.UnixConn
	dir, path string
}

// Dial connects to the server, and starts it again if it has gone. The connection keeps the server running too,
// even after Release, but not once another host asks for the directory.
func (h *Hold) Dial(ctx context.Context) (net.Conn, error) {
	if conn, err := net.Dial("unix", h.path); err == nil {
		return conn, nil
	}
	again, err := Take(ctx, h.dir)
	if err != nil {
		return nil, err
	}
	conn, err := net.Dial("unix", again.path)
	if err != nil {
		return nil, errors.Join(err, again.conn.Close())
	}
	return &heldConn{Conn: conn, letGo: sync.OnceFunc(func() { _ = again.conn.Close() })}, nil
}

// heldConn keeps a hold until the server has answered, since a connection counts only once it has been accepted.
type heldConn struct {
	net.Conn
	letGo func()
}

func (c *heldConn) Read(p []byte) (int, error) {
	defer c.letGo()
	return c.Conn.Read(p)
}

func (c *heldConn) Close() error {
	c.letGo()
	return c.Conn.Close()
}

// Take returns a hold on a directory's local server, which it starts if need be by running this program as
// `optstate local`.
func Take(ctx context.Context, dir string) (*Hold, error) {
	const tries = 20 // The server may stop between giving its address and the hold.
	for try := 1; ; try++ {
		path, err := start(ctx, dir)
		if err != nil {
			return nil, err
		}
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path + holdSuffix})
		if err == nil {
			stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
			_, err = bufio.NewReader(conn).ReadString('\n')
			if stop() && err == nil {
				return &Hold{conn, dir, path}, nil
			}
			_ = conn.Close()
		}
		if try == tries || ctx.Err() != nil {
			return nil, fmt.Errorf("the server of %s does not answer: %w", dir, cmp.Or(ctx.Err(), err))
		}
	}
}

// Release returns once the server has stopped, if this was its last client. It fails if the server could not save
// its sessions.
func (h *Hold) Release() error {
	defer h.conn.Close()
	_ = h.conn.CloseWrite() // A server that has died needs no release.
	if complaint, _ := io.ReadAll(h.conn); len(complaint) > 0 {
		return errors.New(string(complaint))
	}
	return nil
}

func start(ctx context.Context, dir string) (socket string, err error) {
	program, err := os.Executable()
	if err != nil {
		return "", err
	}
	cmd := exec.Command(program, "local", "--", dir) //nolint:noctx // It may outlive this process.
	cmd.SysProcAttr = detached()
	pipe, writer, err := os.Pipe()
	if err != nil {
		return "", err
	}
	defer pipe.Close()
	cmd.Stdout, cmd.Stderr = writer, writer
	if err := errors.Join(cmd.Start(), writer.Close()); err != nil {
		return "", err
	}
	go cmd.Wait() //nolint:errcheck // Its output says what went wrong.
	defer context.AfterFunc(ctx, func() { _ = pipe.Close() })()
	var complaint []string
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		if socket, ready := strings.CutPrefix(lines.Text(), Ready+"unix:"); ready {
			return socket, nil
		}
		complaint = append(complaint, strings.TrimPrefix(lines.Text(), "optstate: "))
	}
	return "", cmp.Or(ctx.Err(),
		errors.New(cmp.Or(strings.Join(complaint, "; "), "the local server ended at its start")))
}
