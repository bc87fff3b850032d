package server

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/edge"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

const (
	defaultStallTimeout    = time.Minute
	defaultMinTransferRate = 8 << 10
	defaultMaxTensors      = 1 << 16
	// One token's half of these lets 4096 workers each have a stream and a call open.
	defaultMaxStreams     = 1 << 14
	defaultMaxRequestRate = 10_000
)

// Config says where a server keeps its sessions and how much they may take. A zero field means its default.
type Config struct {
	// Data is the data directory. It is created if need be, and locked while the server runs.
	Data string
	// Store, if set, holds the sessions in place of Data, and Stop closes it.
	Store store.Store
	// Placement, if set, makes the server one of a fleet that shares Store. Stop closes it.
	Placement placement.Placement
	// PeerTLS is for calls to the fleet's other nodes. If TLS is set, it is by default the system's roots.
	PeerTLS *tls.Config
	// Logger is slog.Default() by default.
	Logger *slog.Logger

	// Tokens names a token file, as package access describes it. If set, calls need one of its tokens.
	Tokens string
	// TLS, if set, applies to every listener but Unix sockets.
	TLS access.TLSFiles
	// AllowUsers has the names or ids of other users of this machine to serve. On Linux, a server with neither tokens
	// nor client certificates serves only those, its own user and root.
	AllowUsers []string
	// Insecure serves every user of this machine, and allows serving beyond loopback without TLS or authentication.
	Insecure bool

	// MemoryBudget bounds the memory of loaded sessions, each counted as twice its state. Idle sessions are
	// unloaded to stay within it. By default it is half of the machine's or the container's memory.
	MemoryBudget int64
	// MaxSessionBytes bounds one session's state. By default it is what MemoryBudget can hold, and a saved state,
	// which is not held in memory, has no bound.
	MaxSessionBytes int64
	// RoundMemory bounds the memory of workers' contributions, beyond which they wait on disk. By default it is
	// a quarter of MemoryBudget, and comes on top of it.
	RoundMemory int64
	// StallTimeout ends a stream that has stopped in the middle of a request or an answer. A stream may rest
	// between steps for any time. By default it is one minute.
	StallTimeout time.Duration
	// MinTransferRate ends a request or an answer that has fallen StallTimeout behind this many bytes a second.
	// By default it is 8 KiB.
	MinTransferRate int64
	// TransferMemory bounds the bytes that have been received and wait for a handler. Past it, the connections
	// that hold them are closed. By default it is a quarter of MemoryBudget and at least 256 MiB, on top of it.
	TransferMemory int64
	// MaxTensors bounds the tensors in one session. By default it is 65536.
	MaxTensors int
	// MaxConnections bounds connections from the network, of which one address gets half. By default it is one
	// for each MiB of MemoryBudget, from 256 to 16384.
	MaxConnections int
	// MaxStreams bounds streams and other calls in progress, of which one token gets half, or one address if
	// there are no tokens. By default it is 16384.
	MaxStreams int
	// MaxRequestRate bounds the calls that one such client begins in a second. Steps on an open stream are not
	// calls. By default it is 10000.
	MaxRequestRate int

	// SnapshotBytes and SnapshotRecords bound the log that a restart replays. By default a snapshot is taken
	// after 4096 records, or after the larger of 256 MiB and four times the state.
	SnapshotBytes   int64
	SnapshotRecords int
}

// Options is another name for [Config].
type Options = Config

func (c Config) withDefaults() (Config, error) {
	if min(c.MemoryBudget, c.MaxSessionBytes, c.RoundMemory, int64(c.StallTimeout), c.SnapshotBytes,
		int64(c.SnapshotRecords),
		c.MinTransferRate, c.TransferMemory, int64(min(c.MaxTensors, c.MaxConnections, c.MaxStreams,
			c.MaxRequestRate))) < 0 {
		return c, errors.New("a size, count or time in the server's configuration is negative")
	}
	if c.Data == "" && c.Store == nil {
		return c, errors.New("the server needs a data directory")
	}
	if c.Placement != nil && c.Store == nil {
		return c, errors.New("the nodes of a fleet need a store that they share, and a data directory is not one")
	}
	if c.MemoryBudget == 0 {
		memory, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
		if err != nil {
			return c, fmt.Errorf("cannot tell how much memory there is, so set a memory budget: %w", err)
		}
		c.MemoryBudget = int64(memory / 2)
	}
	c.RoundMemory = cmp.Or(c.RoundMemory, c.MemoryBudget/4)
	c.StallTimeout = cmp.Or(c.StallTimeout, defaultStallTimeout)
	c.MinTransferRate = cmp.Or(c.MinTransferRate, defaultMinTransferRate)
	c.TransferMemory = cmp.Or(c.TransferMemory, max(c.MemoryBudget/4, 256<<20))
	c.MaxTensors = cmp.Or(c.MaxTensors, defaultMaxTensors)
	c.MaxConnections = cmp.Or(c.MaxConnections, int(min(max(c.MemoryBudget>>20, 256), 1<<14)))
	c.MaxStreams = cmp.Or(c.MaxStreams, defaultMaxStreams)
	c.MaxRequestRate = cmp.Or(c.MaxRequestRate, defaultMaxRequestRate)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

// ErrExposed is the error for an address that a configuration may not serve.
var ErrExposed = edge.ErrExposed

// CheckAddress fails with [ErrExposed] for an address that other machines may reach, unless the configuration
// has both TLS and authentication, or says Insecure.
func (c Config) CheckAddress(address net.Addr) error { return c.forEdge(nil).CheckAddress(address) }

func (c Config) forEdge(stopping <-chan struct{}) edge.Config {
	return edge.Config{
		Data: c.Data, Placement: c.Placement, Logger: c.Logger, Stopping: stopping,
		Tokens: c.Tokens, TLS: c.TLS, Insecure: c.Insecure, AllowUsers: c.AllowUsers,
		StallTimeout: c.StallTimeout, MinTransferRate: c.MinTransferRate, TransferMemory: c.TransferMemory,
		MaxConnections: c.MaxConnections, MaxStreams: c.MaxStreams, MaxRequestRate: c.MaxRequestRate,
	}
}

func (c Config) peerTLS() *tls.Config {
	if c.PeerTLS == nil && c.TLS.Cert != "" {
		return &tls.Config{}
	}
	return c.PeerTLS
}
