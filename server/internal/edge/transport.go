package edge

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/limit"
)

const (
	handshakeTimeout = 20 * time.Second
	// idleTimeout closes a connection that has no call open. Clients make a new one unasked.
	idleTimeout    = 15 * time.Minute
	maxHeaderBytes = 16 << 10
	// callBytes stands for the goroutines and records of an open call, which may never reach an interceptor.
	callBytes = 16 << 10
)

// ErrExposed is the error for an address that a configuration may not serve.
var ErrExposed = errors.New("refusing to serve beyond loopback without TLS and authentication")

// isPrivate reports whether an address is that of a Unix socket, or is within the process.
func isPrivate(address net.Addr) bool {
	return address.Network() == "unix" || address.Network() == "bufconn"
}

// CheckAddress fails with [ErrExposed] for an address that other machines may reach, unless the configuration
// has both TLS and authentication, or says Insecure.
func (c Config) CheckAddress(address net.Addr) error {
	tcp, isTCP := address.(*net.TCPAddr)
	encrypted, authenticated := c.TLS.Cert != "", c.Tokens != "" || c.TLS.ClientCA != ""
	if c.Insecure || isPrivate(address) || isTCP && tcp.IP.IsLoopback() || encrypted && authenticated {
		return nil
	}
	missing := "--tls-cert and --tls-key, and also --tokens or --tls-client-ca"
	if encrypted {
		missing = "--tokens or --tls-client-ca"
	} else if authenticated {
		missing = "--tls-cert and --tls-key"
	}
	return fmt.Errorf("%w: other machines can reach %s; give %s, or --insecure if something else guards the network",
		ErrExposed, address, missing)
}

func (e *Edge) loadCredentials() (err error) {
	if c := e.config; c.Tokens == "" && c.TLS.ClientCA == "" && !c.Insecure {
		e.users, err = access.LookUpUsers(c.AllowUsers)
	}
	if e.config.TLS != (access.TLSFiles{}) && err == nil {
		e.certificates, err = access.LoadCertificates(e.config.TLS, e.config.Logger)
	}
	if e.config.Tokens != "" && err == nil {
		e.keyring, err = access.Watch(e.config.Tokens, e.config.Logger)
	}
	return err
}

// TLSConfig returns the server's TLS settings for another listener, or nil if it has none.
func (e *Edge) TLSConfig() *tls.Config {
	if e.certificates == nil {
		return nil
	}
	return e.certificates.Config()
}

func (e *Edge) transportOptions() []grpc.ServerOption {
	g := &admission{TransportCredentials: insecure.NewCredentials(), edge: e}
	if config := e.TLSConfig(); config != nil {
		g.TransportCredentials = credentials.NewTLS(config)
	}
	return []grpc.ServerOption{
		grpc.Creds(g), grpc.StatsHandler(meter{e.metrics}),
		grpc.ConnectionTimeout(handshakeTimeout), grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: idleTimeout}),
		// Clients wait in silence at this limit, so it lies above their share, at which they are told why.
		grpc.MaxConcurrentStreams(uint32(min(e.config.MaxStreams+8, math.MaxInt32))),
	}
}

// admission counts and encrypts connections from the network. It hands the user's own on as they are.
type admission struct {
	credentials.TransportCredentials
	edge *Edge
}

type linkInfo struct {
	credentials.AuthInfo
	link *limit.Link
	// stranger is why the connection's user may make no calls but health checks.
	stranger error
}

func (g *admission) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	stranger := g.edge.users.Check(raw)
	if isPrivate(raw.LocalAddr()) && stranger == nil {
		return insecure.NewCredentials().ServerHandshake(raw)
	}
	host, transport := limit.Host(raw.RemoteAddr()), g.TransportCredentials
	if stranger != nil {
		host = strangers
	}
	if isPrivate(raw.LocalAddr()) {
		transport = insecure.NewCredentials()
	}
	link, err := g.edge.links.Admit(raw, host)
	if err != nil {
		return nil, nil, err
	}
	conn, info, err := transport.ServerHandshake(link)
	if err != nil {
		_ = link.Close()             // It may be closed already.
		if !errors.Is(err, io.EOF) { // That is a probe of the port.
			g.edge.connectionClosed(raw.RemoteAddr(), "handshake", err)
		}
		return nil, nil, err
	}
	return conn, linkInfo{info, link, stranger}, nil
}

// strangers stands for the address of refused users, so that they do not use up the share of the server's own.
const strangers = "another user of this machine"

// refusalOf returns why the user who makes a call is not served, if that is so.
func refusalOf(ctx context.Context) error {
	client, _ := peer.FromContext(ctx)
	info, _ := client.AuthInfo.(linkInfo)
	return info.stranger
}

func (g *admission) Clone() credentials.TransportCredentials { return new(*g) }

func (e *Edge) connectionClosed(remote net.Addr, kind string, cause error) {
	e.metrics.closedConnections.WithLabelValues(kind).Inc()
	if e.logBudget.Allow() {
		e.config.Logger.Warn("closed a connection", "peer", remote.String(), "cause", cause)
	}
}

// meter counts bytes, and takes those that reach a handler off their connection's backlog.
type meter struct{ metrics *metrics }

func (meter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	if client, ok := peer.FromContext(ctx); ok {
		if info, ok := client.AuthInfo.(linkInfo); ok {
			return limit.WithLink(ctx, info.link)
		}
	}
	return ctx
}

func (m meter) HandleRPC(ctx context.Context, event stats.RPCStats) {
	// A generous guess at HTTP/2's and TLS's own bytes keeps an honest backlog at zero.
	framing := func(bytes int) int { return 128 + bytes/128 }
	var held int
	switch e := event.(type) {
	case *stats.Begin:
		held = callBytes
	case *stats.End:
		held = -callBytes - 1<<10 // And its headers.
	case *stats.InPayload:
		m.metrics.receivedBytes.Add(float64(e.WireLength))
		held = -e.WireLength - framing(e.WireLength)
	case *stats.OutPayload:
		m.metrics.sentBytes.Add(float64(e.WireLength))
		held = -framing(e.WireLength / 2) // The client's window updates.
	default:
		return
	}
	if link := limit.LinkOf(ctx); link != nil {
		link.Hold(int64(held))
	}
}

func (meter) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (meter) HandleConn(context.Context, stats.ConnStats)                     {}
