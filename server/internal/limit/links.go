package limit

import (
	"fmt"
	"net"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// Links bounds the number of connections, and the bytes that have arrived on them but wait for a handler.
//
// gRPC queues a whole window for each stream, whatever the connection's window is, and keeps the queue of a
// finished stream for as long as its client does not read the status. Only closing the connection frees that.
// So each connection counts what it reads, less what handlers take. From a quarter of the budget on, one whose
// handlers are busy stops reading, which slows its client. Past the budget the one that has held the most for
// the longest is closed.
// A client that is merely fast drains its backlog with every step.
type Links struct {
	most   int
	budget int64
	// closed is told of each connection that is refused or closed, and why.
	closed func(remote net.Addr, kind string, cause error)

	backlog  atomic.Int64
	shedding rate.Sometimes

	mu     sync.Mutex
	open   map[*Link]bool
	byHost map[string]int
}

func NewLinks(most int, budget int64, closed func(remote net.Addr, kind string, cause error)) *Links {
	return &Links{
		most: most, budget: budget, closed: closed,
		shedding: rate.Sometimes{Interval: 5 * time.Millisecond}, open: map[*Link]bool{}, byHost: map[string]int{},
	}
}

// Host names the machine at an address. With IPv6, one machine commonly has a whole /64.
func Host(address net.Addr) string {
	tcp, ok := address.(*net.TCPAddr)
	switch {
	case !ok:
		return address.Network()
	case tcp.IP.To4() != nil || tcp.IP.IsLoopback():
		return tcp.IP.String()
	default:
		return tcp.IP.Mask(net.CIDRMask(64, 128)).String() + "/64"
	}
}

const (
	drained = 128 << 10
	// After longestPause a link's handlers are taken to be stuck, not busy. It reads on, so that pings and other
	// calls get through, until one of them asks for a message again.
	longestPause = 2 * time.Second
)

// Link is a connection that counts until it is closed.
type Link struct {
	net.Conn
	links *Links
	host  string
	// wanting counts the handlers that wait for a message, and wanted wakes a Read that has paused.
	wanting atomic.Int32
	wanted  chan struct{}
	stuck   atomic.Bool

	mu      sync.Mutex
	backlog int64
	// since is when the backlog was last next to nothing.
	since time.Time
	ended bool
}

// Admit refuses a connection if there are too many, in all or from its host. The caller then closes it.
func (l *Links) Admit(conn net.Conn, host string) (link *Link, err error) {
	l.mu.Lock()
	switch {
	case l.byHost[host] >= share(l.most):
		err = fmt.Errorf("%s has %d connections, which is one address's half of --max-connections", host,
			l.byHost[host])
	case len(l.open) >= l.most:
		err = fmt.Errorf("the server has %d connections, which is --max-connections", len(l.open))
	default:
		link = &Link{Conn: conn, links: l, host: host, wanted: make(chan struct{}, 1)}
		l.open[link] = true
		l.byHost[host]++
	}
	l.mu.Unlock()
	if err != nil {
		l.closed(conn.RemoteAddr(), "connections", err)
	}
	return link, err
}

// Want says that a handler begins, with 1, or ends, with -1, to wait for a message. The link may be nil.
func (k *Link) Want(change int32) {
	if k != nil && k.wanting.Add(change) > 0 {
		k.stuck.Store(false)
		select {
		case k.wanted <- struct{}{}:
		default:
		}
	}
}

func (k *Link) isAhead() bool {
	if k.links.backlog.Load() < k.links.budget/4 || k.stuck.Load() {
		return false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.backlog >= drained
}

func (k *Link) Read(p []byte) (int, error) {
	for began := time.Now(); k.isAhead(); {
		runtime.Gosched() // A handler whose message has come still counts as waiting until it has run.
		if k.wanting.Load() > 0 {
			break
		}
		select {
		case <-k.wanted:
		case <-time.After(longestPause / 40):
			k.stuck.Store(time.Since(began) >= longestPause)
		}
	}
	n, err := k.Conn.Read(p)
	k.Hold(int64(n))
	return n, err
}

// Hold adds to the link's backlog, or takes from it.
func (k *Link) Hold(bytes int64) {
	k.mu.Lock()
	bytes = max(bytes, -k.backlog)
	if k.ended {
		bytes = 0
	}
	if k.backlog < drained && k.backlog+bytes >= drained {
		k.since = time.Now()
	}
	k.backlog += bytes
	k.mu.Unlock()
	if l := k.links; l.backlog.Add(bytes) > l.budget && bytes > 0 {
		l.shedding.Do(l.shed)
	}
}

func (k *Link) Close() error {
	l := k.links
	k.mu.Lock()
	l.backlog.Add(-k.backlog)
	k.backlog, k.ended = 0, true
	k.mu.Unlock()
	l.mu.Lock()
	if l.open[k] {
		delete(l.open, k)
		l.byHost[k.host]--
		if l.byHost[k.host] == 0 {
			delete(l.byHost, k.host)
		}
	}
	l.mu.Unlock()
	return k.Conn.Close()
}

func (l *Links) shed() {
	// A backlog also counts what gRPC has dropped, such as the rest of a refused step. That is in no memory.
	for l.backlog.Load() > l.budget && runtimeBytes() > l.budget {
		link, backlog := l.worst()
		if link == nil {
			return
		}
		_ = link.Close() // Its calls end with the transport's error.
		l.closed(link.RemoteAddr(), "transfer_memory",
			fmt.Errorf("it had sent %d bytes that no call was ready for, and --transfer-memory was used up", backlog))
	}
}

func (l *Links) worst() (worst *Link, backlog int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	highest := 0.0
	for link := range l.open {
		link.mu.Lock()
		if score := float64(link.backlog) * time.Since(link.since).Seconds(); link.backlog >= drained &&
			score > highest {
			worst, backlog, highest = link, link.backlog, score
		}
		link.mu.Unlock()
	}
	return worst, backlog
}

func runtimeBytes() int64 {
	samples := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"},
		{Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() + samples[1].Value.Uint64())
}

// Open returns the number of connections.
func (l *Links) Open() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.open)
}

// Backlog returns an upper estimate of the bytes that wait for handlers.
func (l *Links) Backlog() int64 { return l.backlog.Load() }
