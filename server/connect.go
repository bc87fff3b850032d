package server

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	"github.com/optstate/optstate/internal/wire"
)

const inProcessBuffer = 256 << 10

// Connect returns a connection within the process, which the caller closes. It needs no TLS, but its calls
// are checked for tokens like any others. In a fleet, unary calls go on to the session's owner.
func (s *Server) Connect() (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///in-process", append(wire.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(s.peers.Forward),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return s.inProcess().DialContext(ctx)
		}),
	)...)
}

func (s *Server) serveInProcess() *bufconn.Listener {
	listener := bufconn.Listen(inProcessBuffer)
	go s.grpc.Serve(listener) //nolint:errcheck // It fails only once the server has stopped.
	return listener
}
