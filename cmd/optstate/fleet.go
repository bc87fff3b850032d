package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/pemfile"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/cluster"
	"github.com/optstate/optstate/server/store/s3"
)

// s3SnapshotRecords bounds a takeover's replay, in which each record costs a request.
const s3SnapshotRecords = 512

// fleetOptions say which fleet a server joins, if any.
type fleetOptions struct {
	endpoints                       []string
	advertise, peerCA               string
	etcdCA, etcdCert, etcdKey, user string
	lease                           time.Duration
}

func (f *fleetOptions) register(flags *pflag.FlagSet) {
	flags.StringSliceVar(&f.endpoints, "etcd", nil,
		"join the fleet that shares --data, through etcd at these `endpoints`")
	flags.StringVar(&f.advertise, "advertise", "",
		"`HOST:PORT` at which clients and other nodes reach this one (default that of --listen)")
	flags.DurationVar(&f.lease, "lease", 0, "how long a silent node keeps its sessions (default 5s)")
	flags.StringVar(&f.peerCA, "tls-peer-ca", "",
		"PEM `file` of the authority that signed the nodes' --tls-cert (default the system's)")
	flags.StringVar(&f.etcdCA, "etcd-ca", "", "reach etcd with TLS, and trust the authority in this PEM `file`")
	flags.StringVar(&f.etcdCert, "etcd-cert", "", "PEM `file` with a client certificate for etcd")
	flags.StringVar(&f.etcdKey, "etcd-key", "", "PEM `file` with the key of --etcd-cert")
	flags.StringVar(&f.user, "etcd-user", "", "`name` of an etcd user, whose password is in $OPTSTATE_ETCD_PASSWORD")
}

// isURL reports whether --data names something else than a directory.
func isURL(data string) bool {
	scheme, _, found := strings.Cut(data, ":/")
	return found && len(scheme) > 1 && !strings.Contains(scheme, "/")
}

// newServer opens the store that --data names, and joins the fleet if there is one.
func (o *serveOptions) newServer(ctx context.Context, listening net.Addr) (*server.Server, error) {
	config, f := o.Config, &o.fleet
	inFleet := len(f.endpoints) > 0
	switch {
	case inFleet && !isURL(o.Data):
		return nil, failf(errUsage,
			"the nodes of a fleet share an object store; with --etcd, give --data s3://BUCKET/PREFIX")
	case !inFleet && (f.advertise != "" || f.lease != 0):
		return nil, failf(errUsage, "--advertise and --lease go with --etcd")
	case !isURL(o.Data):
		return openDirectory(config)
	}
	node, err := o.nodeConfig(listening, &config)
	if err != nil {
		return nil, err
	}
	objects, err := s3.Open(ctx, o.Data)
	if err != nil {
		return nil, err
	}
	if warning := objects.Warning(); warning != "" {
		config.Logger.Warn(warning)
	}
	config.Data, config.Store, config.SnapshotRecords = "", objects, cmp.Or(config.SnapshotRecords, s3SnapshotRecords)
	if !inFleet {
		return server.New(config)
	}
	node.Fleet = objects.Location()
	config.Placement, err = cluster.Join(ctx, node)
	if err != nil {
		return nil, err
	}
	srv, err := server.New(config)
	if err != nil {
		return nil, errors.Join(err, config.Placement.Close())
	}
	return srv, nil
}

// nodeConfig also tells the server how to call the other nodes.
func (o *serveOptions) nodeConfig(listening net.Addr, config *server.Config) (node cluster.Config, err error) {
	f := &o.fleet
	if len(f.endpoints) == 0 {
		return node, nil
	}
	node = cluster.Config{
		Address: cmp.Or(f.advertise, listening.String()), Lease: f.lease, Logger: o.Logger,
		Username: f.user, Password: os.Getenv("OPTSTATE_ETCD_PASSWORD"),
	}
	node.Bound = node.Address == listening.String()
	host, port, err := net.SplitHostPort(node.Address)
	if err != nil || host == "" || port == "" || port == "0" || strings.Contains(port, "/") ||
		net.ParseIP(host).IsUnspecified() {
		return node, failf(errUsage, "other machines cannot reach this node at %s; give its HOST:PORT with --advertise",
			node.Address)
	}
	encrypted := f.etcdCA != "" || f.etcdCert != "" || f.etcdKey != ""
	for _, endpoint := range f.endpoints {
		endpoint = strings.TrimSpace(endpoint)
		if endpoint != "" {
			node.Endpoints = append(node.Endpoints, endpoint)
			encrypted = encrypted || strings.HasPrefix(endpoint, "https://")
		}
	}
	if encrypted {
		node.TLS, err = client.LoadTLS(f.etcdCA, f.etcdCert, f.etcdKey)
		if err != nil {
			return node, err
		}
	}
	if o.TLS.Cert == "" {
		return node, nil
	}
	config.PeerTLS, err = client.LoadTLS(f.peerCA, o.TLS.Cert, o.TLS.Key)
	if err != nil {
		return node, err
	}
	return node, o.checkCertificate(host, config.PeerTLS.RootCAs)
}

// checkCertificate refuses now a certificate that those who are sent to this node would refuse later.
func (o *serveOptions) checkCertificate(host string, roots *x509.CertPool) error {
	pair, err := pemfile.Pair(o.TLS.Cert, o.TLS.Key)
	if err != nil {
		return err
	}
	chain, err := pemfile.Pool(o.TLS.Cert)
	if err != nil {
		return err
	}
	if _, err := pair.Leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots, Intermediates: chain}); err != nil {
		return fmt.Errorf("other nodes would not accept --tls-cert for %s: %w; check --advertise and --tls-peer-ca",
			host, err)
	}
	return nil
}
