package folder

import (
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

const (
	// firstHoldWait is how long a server waits for the process that started it.
	firstHoldWait = 10 * time.Second
	// lingerWait is how long the connections of a client that has let go get to close.
	lingerWait = 250 * time.Millisecond
)

// Host is the side of a local server that knows its clients. Only Run's goroutine changes it.
type Host struct {
	claim *Claim
	path  string
	// listeners and files are the sockets' for gRPC and for holds.
	listeners [2]*net.UnixListener
	files     [2]fs.FileInfo

	arrived, released chan *net.UnixConn
	done              chan struct{}
	holds             int
	// leaving are the holds whose clients wait to hear whether the server stops.
	leaving []*net.UnixConn

	mu          sync.Mutex
	connections []*net.UnixConn
}

func newHost(dir, path string) (*Host, error) {
	h := &Host{path: path, arrived: make(chan *net.UnixConn), released: make(chan *net.UnixConn),
		done: make(chan struct{})}
	if err := h.listen(); err != nil {
		return nil, err
	}
	h.claim = announce(dir, "unix:"+path, true)
	go sweep(filepath.Dir(path))
	return h, nil
}

func (h *Host) paths() [2]string { return [2]string{h.path, h.path + holdSuffix} }

func (h *Host) listen() error {
	for i, path := range h.paths() {
		listener, file, err := listen(path)
		if err != nil {
			return err
		}
		if h.listeners[i] != nil {
			_ = h.listeners[i].Close() // Its connections stay open.
		}
		h.listeners[i], h.files[i] = listener, file
	}
	return nil
}

// Server is what a Host runs.
type Server interface {
	Serve(net.Listener) error
	// Save stores the steps that exist only in memory.
	Save()
}

// Run serves until the last client has left, and then calls stop.
func (h *Host) Run(server Server, stop func() error) error {
	h.accept(server)
	h.awaitLastClient(server)
	close(h.done)
	err := h.claim.Release(func() error {
		for i, path := range h.paths() {
			if file, err := os.Lstat(path); err == nil && os.SameFile(file, h.files[i]) {
				_ = os.Remove(path) // The next server would replace it.
			}
			_ = h.listeners[i].Close()
		}
		return stop()
	})
	if err != nil {
		for _, hold := range h.leaving {
			_, _ = fmt.Fprint(hold, err) // Its client may have gone.
		}
	}
	return err
}

// Close tells the last clients that the server has stopped.
func (h *Host) Close() {
	for _, hold := range h.leaving {
		_ = hold.Close()
	}
	h.leaving = nil
}

func (h *Host) accept(server Server) {
	go server.Serve(counting{h.listeners[0], h}) //nolint:errcheck // It ends when its listener is closed.
	go func(listener *net.UnixListener) {
		for {
			hold, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			select {
			case h.arrived <- hold:
			case <-h.done:
				_ = hold.Close()
			}
		}
	}(h.listeners[1])
}

func (h *Host) awaitLastClient(server Server) {
	notBefore, ticks := time.Now().Add(firstHoldWait), time.Tick(touchInterval/2)
	var lastLeft time.Time
	for {
		var soon <-chan time.Time
		if len(h.leaving) > 0 {
			soon = time.After(time.Millisecond)
		}
		select {
		case hold := <-h.arrived:
			h.holds, notBefore = h.holds+1, time.Time{}
			go func() {
				_, _ = fmt.Fprintln(hold, os.Getpid())
				_, _ = io.Copy(io.Discard, hold)
				h.released <- hold
			}()
		case hold := <-h.released:
			h.holds, h.leaving, lastLeft = h.holds-1, append(h.leaving, hold), time.Now()
		case <-soon:
		case <-ticks:
			if h.isRemoved() && h.listen() == nil {
				h.accept(server)
			}
			r := readRecord(h.claim.Data)
			if r != nil && r.PID == h.claim.PID && (r.wanted || r.Host != hostname()) {
				if r.wanted && h.holds == 0 && notBefore.IsZero() {
					return
				}
				h.claim.Host = hostname() // A laptop's changes with its network.
				h.claim.write()
			}
		}
		if h.holds == 0 && time.Now().After(notBefore) && h.track(nil) == 0 {
			return
		}
		if h.holds > 0 {
			h.Close()
		} else if len(h.leaving) > 0 && time.Since(lastLeft) > lingerWait {
			server.Save() // The end of a job may take the server with it, although a page is open.
			h.Close()
		}
	}
}

// isRemoved reports whether a cleaner of old files has taken a socket.
func (h *Host) isRemoved() bool {
	for _, path := range h.paths() {
		if _, err := os.Lstat(path); err != nil {
			return true
		}
	}
	return false
}

// track adds a connection, unless it is nil, and returns how many are open. They are not wrapped, because gRPC
// reads faster from a plain one.
func (h *Host) track(conn *net.UnixConn) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.connections = slices.DeleteFunc(h.connections, func(conn *net.UnixConn) bool {
		raw, err := conn.SyscallConn()
		return err != nil || raw.Control(func(uintptr) {}) != nil
	})
	if conn != nil {
		h.connections = append(h.connections, conn)
	}
	return len(h.connections)
}

type counting struct {
	*net.UnixListener
	host *Host
}

func (c counting) Accept() (net.Conn, error) {
	conn, err := c.AcceptUnix()
	if err != nil {
		return nil, err
	}
	c.host.track(conn)
	return conn, nil
}
