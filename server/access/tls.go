package access

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/optstate/optstate/internal/pemfile"
)

// TLSFiles names PEM files. With ClientCA, every client must show a certificate that it signed.
type TLSFiles struct {
	Cert, Key, ClientCA string
}

// Certificates follows TLSFiles: each new connection gets what they hold then. While they do not make a valid
// set, as in the middle of a renewal, the last one that did stays in use.
type Certificates struct {
	files  TLSFiles
	logger *slog.Logger

	mu     sync.Mutex
	config *tls.Config
	// loaded is the version that config was made from, and reported the last that failed.
	loaded, reported version
}

// LoadCertificates reads the files for the first time.
func LoadCertificates(files TLSFiles, logger *slog.Logger) (c *Certificates, err error) {
	if files.Cert == "" || files.Key == "" {
		return nil, errors.New("TLS needs both a certificate (--tls-cert) and its key (--tls-key)")
	}
	c = &Certificates{files: files, logger: logger, loaded: files.version()}
	c.config, err = files.load()
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (f TLSFiles) version() version { return versionOf(f.Cert, f.Key, f.ClientCA) }

func (f TLSFiles) load() (*tls.Config, error) {
	pair, err := pemfile.Pair(f.Cert, f.Key)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2", "http/1.1"},
		SessionTicketsDisabled: true, // Connections are long, and each is checked against the files as they are.
	}
	if f.ClientCA != "" {
		config.ClientAuth = tls.RequireAndVerifyClientCert
		config.ClientCAs, err = pemfile.Pool(f.ClientCA)
	}
	return config, err
}

func (c *Certificates) current() *tls.Config {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.files.version()
	if now.equal(c.loaded) {
		return c.config
	}
	if config, err := c.files.load(); err == nil {
		c.config, c.loaded = config, now
		c.logger.Info("loaded new TLS files", "expires", config.Certificates[0].Leaf.NotAfter)
	} else if !now.equal(c.reported) {
		c.reported = now
		c.logger.Error("the TLS files have changed but are not valid, so the old ones stay in use", "error", err)
	}
	return c.config
}

// Config returns the configuration for a gRPC or HTTP server.
func (c *Certificates) Config() *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return c.current(), nil }}
}

// Expiry returns when the server's certificate ends.
func (c *Certificates) Expiry() time.Time { return c.current().Certificates[0].Leaf.NotAfter }
