package client

import (
	"context"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/optstate/optstate/internal/text"
)

// rotationGrace is how long a call waits for a token file and the server to agree again. They never change at once.
const rotationGrace = 5 * time.Second

// WithToken sends a bearer token with every call. Without [WithTLS], [Connect] refuses an address beyond loopback.
func WithToken(token string) Option {
	return func(c *Client) { c.token.set(strings.TrimSpace(token), "") }
}

// WithTokenFile is [WithToken] for a token that is read from a file for each call, so that it can be replaced
// while the program runs.
func WithTokenFile(path string) Option {
	return func(c *Client) { c.token.set("", path) }
}

type tokenSource struct {
	path string
	// last is the latest token that was well formed.
	last atomic.Pointer[string]
	// accepted says that some call has succeeded.
	accepted atomic.Bool
}

func (t *tokenSource) set(token, path string) {
	t.path = path
	t.last.Store(&token)
}

// read returns the token, which is "" if there is none. With an error, it returns the last good one.
func (t *tokenSource) read() (string, error) {
	last := *t.last.Load()
	token := last
	if t.path != "" && (last == "" || isRegularFile(t.path)) { // A pipe can be read only once.
		contents, err := os.ReadFile(t.path)
		if err != nil {
			return last, invalid("reading the token: %v", err)
		}
		token = strings.TrimSpace(text.Decode(contents))
		if token == "" {
			return last, invalid("%s is empty, and should hold a token", t.path)
		}
	}
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return last, invalid("the token has spaces or characters that no token has; " +
			"give the one line that `optstate token create` printed")
	}
	t.last.Store(&token)
	return token, nil
}

func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

func (t *tokenSource) given() bool { return *t.last.Load() != "" }

// mayBeRotating reports whether a refused token could be one that is just being replaced.
func (t *tokenSource) mayBeRotating() bool { return t.path != "" && t.accepted.Load() }

type bearer struct {
	token     *tokenSource
	encrypted bool
}

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, _ := b.token.read() // The file is missing or empty for a moment while it is rewritten.
	return map[string]string{"authorization": "Bearer " + token}, nil
}

// RequireTransportSecurity keeps a dial option from taking TLS away from under the token.
func (b bearer) RequireTransportSecurity() bool { return b.encrypted }
