package wire

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"

	"github.com/optstate/optstate/internal/bufpool"
)

const (
	socketBuffer = 256 << 10
	// The stream window fills 1 Gbit/s at a round trip of 65 ms, which is twice what Linux lets a socket have in
	// flight by default. It bounds what one stream can queue.
	// Setting either window turns off estimation for both.
	streamWindow     = 8 << 20
	connectionWindow = 64 << 20

	// Pings find a peer whose machine has vanished.
	pingInterval = 30 * time.Second
	pingTimeout  = 20 * time.Second
)

// ServerOptions tunes a server for tensor streams.
func ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{requests: true}),
		experimental.BufferPool(bufpool.Pool{}),
		grpc.ReadBufferSize(socketBuffer),
		grpc.WriteBufferSize(socketBuffer),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		// The server leaves pinging to TCP: a paused or busy client that cannot answer is still a client.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	}
}

// DialOptions tunes a connection for tensor streams.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(codec{})),
		experimental.WithBufferPool(bufpool.Pool{}),
		grpc.WithReadBufferSize(socketBuffer),
		grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingTimeout}),
		// Otherwise grpc-go keeps a stream's messages for a replay that our own retries make needless.
		grpc.WithDisableRetry(),
	}
}
