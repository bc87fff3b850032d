package servertest

import (
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// Direction is the way that bytes pass through a Proxy.
type Direction int

const (
	Requests Direction = iota
	Replies
)

// Proxy forwards TCP connections to a server, and breaks them on request. It is safe for concurrent use.
type Proxy struct {
	// Address is where clients connect.
	Address string

	target  string
	running sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]bool
	refusing bool
	// fuses counts down the bytes until a cut. 0 is off.
	fuses [2]int
	cuts  int
}

type link struct {
	client, server net.Conn
	dropping       [2]bool
}

// NewProxy starts a proxy that ends with the test.
func NewProxy(t testing.TB, target string) *Proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &Proxy{Address: listener.Addr().String(), target: target, links: map[*link]bool{}}
	p.running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			p.connect(conn)
		}
	})
	t.Cleanup(func() {
		listener.Close()
		p.Refuse(true)
		p.Cut()
		p.running.Wait()
	})
	return p
}

// Cut closes every open connection.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cut()
}

// CutAfter closes every open connection once this many more bytes have passed in one direction.
func (p *Proxy) CutAfter(direction Direction, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fuses[direction] = bytes
}

// Cuts returns how often connections were cut.
func (p *Proxy) Cuts() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.cuts
}

// Drop makes the open connections lose all that goes in one direction. New connections work.
func (p *Proxy) Drop(direction Direction) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.dropping[direction] = true
	}
}

// Refuse sets whether new connections are closed at once.
func (p *Proxy) Refuse(refusing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = refusing
}

func (p *Proxy) cut() {
	p.cuts++
	for l := range p.links {
		p.close(l)
	}
}

func (p *Proxy) close(l *link) {
	l.client.Close()
	l.server.Close()
	delete(p.links, l)
}

func (p *Proxy) connect(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.refusing {
		client.Close()
		return
	}
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		client.Close()
		return
	}
	l := &link{client: client, server: server}
	p.links[l] = true
	p.running.Go(func() { p.forward(l, Requests, server, client) })
	p.running.Go(func() { p.forward(l, Replies, client, server) })
}

func (p *Proxy) forward(l *link, direction Direction, dst, src net.Conn) {
	for buffer := make([]byte, 64<<10); ; {
		n, err := src.Read(buffer)
		if err != nil {
			break
		}
		n, blown := p.admit(l, direction, n)
		_, err = dst.Write(buffer[:n])
		if blown {
			p.Cut()
		}
		if err != nil {
			break
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.close(l)
}

// admit returns how many of n bytes may pass, and whether the connections are then to be cut.
func (p *Proxy) admit(l *link, direction Direction, n int) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	fuse := &p.fuses[direction]
	switch {
	case l.dropping[direction]:
		return 0, false
	case *fuse == 0:
		return n, false
	}
	n = min(n, *fuse)
	*fuse -= n
	return n, *fuse == 0
}
