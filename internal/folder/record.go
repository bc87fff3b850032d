// Package folder lets the processes that want one data directory share one server.
//
// The server that holds the directory's lock keeps a record in it, which says where the server is. A local server
// listens on two private Unix sockets: one for gRPC, and one on which each client keeps a connection open, its hold.
// The server writes its process id to a hold that it accepts. When the client shuts its side, the server closes the
// hold at once if it goes on serving, and otherwise once it has given up the directory.
package folder

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

const (
	recordFile = "server.json"
	// A server touches its record this often, which shows that it is alive where locks do not reach other hosts.
	touchInterval = 500 * time.Millisecond
)

// record describes the server of a directory.
type record struct {
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	Data    string `json:"data"`
	Address string `json:"address"`
	// Local says that any process of the user may join the server.
	Local    bool `json:"local,omitempty"`
	Stopping bool `json:"stopping,omitempty"`

	touched time.Time
	// wanted says that a process on another host has appended to the file, to ask for the directory.
	wanted bool
}

func hostname() string {
	name, _ := os.Hostname() // Without one, all hosts are taken to be the same.
	return name
}

// readRecord returns nil if there is none. It opens the file, which makes NFS check its cached attributes.
func readRecord(dir string) *record {
	path := filepath.Join(dir, recordFile)
	contents, err := os.ReadFile(path)
	info, statErr := os.Stat(path)
	line, rest, _ := bytes.Cut(contents, []byte("\n"))
	r := &record{wanted: len(rest) > 0}
	if err != nil || statErr != nil || json.Unmarshal(line, r) != nil {
		return nil
	}
	r.touched = info.ModTime()
	return r
}

// write ignores failure, since a directory that is full or read-only must still be served.
func (r *record) write() {
	line, _ := json.Marshal(r)
	file, err := os.OpenFile(filepath.Join(r.Data, recordFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer file.Close()
	// The file is cut only afterwards, because another host that found it empty would take the directory to be free.
	if written, err := file.Write(append(line, '\n')); err == nil {
		_ = file.Truncate(int64(written))
	}
}

func markWanted(dir string) {
	if file, err := os.OpenFile(filepath.Join(dir, recordFile), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		_, _ = fmt.Fprintln(file, "wanted") // If this fails, the directory is refused as in use.
		_ = file.Close()
	}
}

// ErrInUse is the error for a directory whose server cannot be joined.
var ErrInUse = errors.New("in use")

func inUse(dir string, r *record) error {
	detail := "by another optstate process"
	switch {
	case r == nil:
	case !r.Local:
		detail = fmt.Sprintf("by 'optstate serve' (process %d on the host %q); connect to it at %s", r.PID, r.Host,
			r.Address)
	case r.Host != hostname():
		detail = fmt.Sprintf("on the host %q (process %d), and one host uses it at a time; work on that host, "+
			"or run 'optstate serve' there and connect to it", r.Host, r.PID)
	default:
		detail = fmt.Sprintf("by the local server with process id %d, which ends with its last client", r.PID)
	}
	return fmt.Errorf("the data directory %s is %w %s", dir, ErrInUse, detail)
}

// InUse returns the error for a directory whose lock is taken, which names the server that has it.
func InUse(dir string) error { return inUse(dir, readRecord(dir)) }

// CheckOtherHosts fails if a server on another host is alive in a directory whose lock is free. Some network file
// systems are mounted so that each host has locks of its own.
func CheckOtherHosts(dir string) error {
	const clockSkew, looks = 5 * time.Minute, 40
	first := readRecord(dir)
	if first == nil || first.Host == hostname() || time.Since(first.touched) > clockSkew {
		return nil
	}
	for range looks { // Counted and not timed, so that a pause of this process cannot end the watch.
		time.Sleep(touchInterval / 10)
		if now := readRecord(dir); now == nil {
			return nil
		} else if !now.touched.Equal(first.touched) {
			return inUse(dir, now)
		}
	}
	return nil
}

// Claim is the record of the server in this process.
type Claim struct {
	record
	stop, stopped chan struct{}
}

// Announce records that this process, which holds a directory's lock, serves it at an address.
func Announce(dir, address string) *Claim { return announce(dir, address, false) }

func announce(dir, address string, local bool) *Claim {
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	c := &Claim{
		record: record{Host: hostname(), PID: os.Getpid(), Data: dir, Address: address, Local: local},
		stop:   make(chan struct{}), stopped: make(chan struct{}),
	}
	c.write()
	go func() {
		defer close(c.stopped)
		for ticks := time.Tick(touchInterval); ; {
			select {
			case now := <-ticks:
				_ = os.Chtimes(filepath.Join(dir, recordFile), now, now) // There may be no record.
			case <-c.stop:
				return
			}
		}
	}()
	return c
}

// Release calls stop, which gives up the directory's lock, and then removes the record.
func (c *Claim) Release(stop func() error) error {
	c.Stopping = true
	c.write()
	err := stop()
	close(c.stop)
	<-c.stopped
	lock := flock.New(filepath.Join(c.Data, "lock"), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	if free, _ := lock.TryLock(); free { // Otherwise the record is the next server's.
		_ = os.Remove(filepath.Join(c.Data, recordFile))
	}
	return err
}
