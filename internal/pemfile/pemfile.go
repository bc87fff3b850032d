// Package pemfile reads certificates and keys, with errors that name the file.
package pemfile

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"

	"github.com/optstate/optstate/internal/text"
)

func read(what, path string) ([]byte, error) {
	contents, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading the %s: %w", what, err)
	}
	return []byte(text.Decode(contents)), nil
}

// Pair reads a certificate chain and its private key.
func Pair(certFile, keyFile string) (tls.Certificate, error) {
	cert, err := read("certificate", certFile)
	if err != nil {
		return tls.Certificate{}, err
	}
	key, err := read("private key", keyFile)
	if err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return pair, fmt.Errorf("%s and %s are not a certificate and its unencrypted key in PEM form: %w",
			certFile, keyFile, err)
	}
	return pair, nil
}

// Pool reads the certificates to trust.
func Pool(path string) (*x509.CertPool, error) {
	contents, err := read("certificate authority", path)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(contents) {
		return nil, fmt.Errorf("%s holds no certificate in PEM form, from a line -----BEGIN CERTIFICATE----- on", path)
	}
	return pool, nil
}
