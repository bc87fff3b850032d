package servertest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/access"
)

// Certificate is a pair of PEM files.
type Certificate struct {
	Cert, Key string

	parsed *x509.Certificate
	signer *ecdsa.PrivateKey
}

// NewAuthority returns a certificate that signs itself, and can sign others.
func NewAuthority(t testing.TB) Certificate {
	return Certificate{}.sign(t, &x509.Certificate{
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	})
}

// Issue returns a certificate for a client, or for a server at 127.0.0.1, localhost and the given names.
func (c Certificate) Issue(t testing.TB, names ...string) Certificate {
	return c.sign(t, &x509.Certificate{DNSNames: append(names, "localhost"), IPAddresses: []net.IP{{127, 0, 0, 1}}})
}

func (c Certificate) sign(t testing.TB, template *x509.Certificate) Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template.Subject, template.NotAfter = pkix.Name{CommonName: rand.Text()}, time.Now().Add(24*time.Hour)
	if c.parsed == nil {
		c.parsed, c.signer = template, key
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, c.parsed, key.Public(), c.signer)
	require.NoError(t, err)
	encodedKey, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	dir := t.TempDir()
	made := Certificate{Cert: filepath.Join(dir, "cert.pem"), Key: filepath.Join(dir, "key.pem"), signer: key}
	require.NoError(t, os.WriteFile(made.Cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	require.NoError(t,
		os.WriteFile(made.Key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: encodedKey}), 0o600))
	made.parsed, err = x509.ParseCertificate(cert)
	require.NoError(t, err)
	return made
}

// Token adds a token to a file, and returns it.
func Token(t testing.TB, file, name string, role access.Role, prefix string) string {
	token, err := access.Create(file, access.Grant{Name: name, Role: role, Prefix: prefix})
	require.NoError(t, err)
	return token
}
