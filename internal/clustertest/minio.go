//go:build cluster && linux

package clustertest

import (
	"testing"

	"github.com/optstate/optstate/internal/servertest"
)

// S3 is a MinIO server.
type S3 struct {
	*Daemon
	*Endpoint
}

// StartS3 starts MinIO on an address of this machine, with its objects in dir.
func StartS3(t testing.TB, host, dir string) *S3 {
	address := servertest.FreeAddress(t, host)
	daemon := &Daemon{
		Address: address, t: t, program: "minio", health: "http://" + address + "/minio/health/cluster",
		args: []string{"server", "--quiet", "--address", address, dir},
		env: []string{
			"MINIO_ROOT_USER=" + accessKey, "MINIO_ROOT_PASSWORD=" + secretKey, "MINIO_BROWSER=off", "MINIO_UPDATE=off",
		},
	}
	return &S3{Daemon: daemon.launch(), Endpoint: newEndpoint(t, address)}
}
