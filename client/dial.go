package client

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/optstate/optstate/internal/pemfile"
	"github.com/optstate/optstate/internal/wire"
)

// WithTLS encrypts connections, except through a Unix socket. An empty configuration trusts the system's
// authorities, and nil turns TLS off.
func WithTLS(config *tls.Config) Option {
	return func(c *Client) { c.tls = config }
}

// LoadTLS makes a configuration for [WithTLS] from PEM files. Without caFile it trusts the system's
// authorities. The certificate and its key are for mutual TLS, and are read again for each new connection.
func LoadTLS(caFile, certFile, keyFile string) (config *tls.Config, err error) {
	config = &tls.Config{}
	if caFile != "" {
		config.RootCAs, err = pemfile.Pool(caFile)
		if err != nil {
			return nil, invalid("%v", err)
		}
	}
	if (certFile == "") != (keyFile == "") {
		return nil, invalid("a client certificate and its key go together")
	} else if certFile == "" {
		return config, nil
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := pemfile.Pair(certFile, keyFile)
		return &pair, err
	}
	if _, err := config.GetClientCertificate(nil); err != nil {
		return nil, invalid("%v", err)
	}
	return config, nil
}

// dial makes every connection of the client, so that each has its credentials under the same rules.
func (c *Client) dial(address string) (*grpc.ClientConn, error) {
	if !strings.Contains(address, ":") || strings.HasPrefix(address, "http://") ||
		strings.HasPrefix(address, "https://") {
		return nil, invalid("%q is not a server's address: write HOST:PORT, such as %s, or unix:PATH",
			address, DefaultAddress)
	}
	isUnix := strings.HasPrefix(address, "unix:")
	encrypted, transport := c.tls != nil && !isUnix, insecure.NewCredentials()
	if encrypted {
		transport = credentials.NewTLS(c.tls)
	}
	options := append(wire.DialOptions(),
		grpc.WithTransportCredentials(transport),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
		// gRPC's own backoff grows to two minutes, long after a restarted server is back.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay: firstPause, Multiplier: 1.3, Jitter: 0.2, MaxDelay: longestPause,
			},
			MinConnectTimeout: dialTimeout,
		}),
	)
	switch {
	case !c.token.given():
	case !encrypted && !isUnix && !isLoopback(address):
		return nil, invalid("refusing to send a token to %s in clear text; connect with TLS", address)
	default:
		options = append(options, grpc.WithPerRPCCredentials(bearer{&c.token, encrypted}))
	}
	target := address
	if path := strings.TrimPrefix(strings.TrimPrefix(address, "unix:"), "//"); isUnix {
		// gRPC reads an address as a URL, but a path may hold any character.
		target = "passthrough:///localhost"
		options = append(options, grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return (&net.Dialer{}).DialContext(ctx, "unix", path)
		}))
	}
	conn, err := grpc.NewClient(target, slices.Concat(options, c.dialOptions)...)
	if err != nil {
		return nil, invalid("cannot use the address %q: %v", address, err)
	}
	return conn, nil
}

// isLoopback accepts no name but localhost, for which gRPC uses no proxy either.
func isLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address) // Any other form has no host.
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}

var hungUp = regexp.MustCompile(`server preface|write: (broken pipe|connection reset)`)

// hint explains a server that hangs up at once, which is how it refuses a connection.
func (c *Client) hint(message string) string {
	switch {
	case !hungUp.MatchString(message):
		return ""
	case c.tls == nil:
		return "; if it is running, it may need TLS or have too many connections"
	default:
		return "; if it is running, it may need a client certificate that it trusts"
	}
}
