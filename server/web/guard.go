package web

import (
	"crypto/x509"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

var securityHeaders = map[string]string{
	"Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
		"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " +
		"require-trusted-types-for 'script'; trusted-types 'none'",
	"Cross-Origin-Resource-Policy": "same-origin",
	"Referrer-Policy":              "no-referrer",
	"X-Content-Type-Options":       "nosniff",
	"Cache-Control":                "no-store",
}

// guard checks the Host header, without which any website could read a server that has no tokens by pointing
// a name of its own at the server's address.
func (p *page) guard(next http.Handler) http.Handler {
	// A certificate's names match as wanted here: in any case, with a final dot, and with wildcards.
	known := &x509.Certificate{DNSNames: []string{"localhost", "*.localhost"}}
	for _, host := range p.Hosts {
		known.DNSNames = append(known.DNSNames, withoutPort(host))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range securityHeaders {
			w.Header().Set(name, value)
		}
		host := withoutPort(r.Host)
		if _, err := netip.ParseAddr(host); err != nil && known.VerifyHostname(host) != nil {
			http.Error(w, fmt.Sprintf("This server does not know itself as %.255q. Use its IP address, "+
				"or add the name to its HTTP hosts.", host),
				http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func withoutPort(host string) string { return (&url.URL{Host: host}).Hostname() }

// admit checks a request's token, and returns the request with a context that passes the token on.
func (p *page) admit(r *http.Request) (*http.Request, error) {
	// Another site could not read the answer, but it could make the server load sessions.
	if site := r.Header.Get("Sec-Fetch-Site"); site == "cross-site" || site == "same-site" {
		return nil, status.Error(codes.PermissionDenied, "requests from another site are refused")
	}
	var token string
	if scheme, rest, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		token = strings.TrimSpace(rest)
	}
	if err := p.Authenticate(token); err != nil {
		if _, hasStatus := status.FromError(err); !hasStatus {
			err = status.Error(codes.Unauthenticated, err.Error())
		}
		return nil, err
	}
	if token == "" {
		return r, nil
	}
	return r.WithContext(metadata.AppendToOutgoingContext(r.Context(), "authorization", "Bearer "+token)), nil
}
