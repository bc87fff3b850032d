//go:build !cluster || !linux

package s3_test

import (
	"testing"

	"github.com/optstate/optstate/internal/clustertest"
)

// startEndpoint is MinIO under the build tag "cluster".
func startEndpoint(t *testing.T) *clustertest.Endpoint { return clustertest.StartFakeS3(t) }
