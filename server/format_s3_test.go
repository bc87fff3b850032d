package server_test

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/store/s3"
)

// storedBucket is the file s3.json of a format: a prefix's objects, and what the release that wrote them read back.
type storedBucket struct {
	Objects map[string][]byte
	Digests map[string]string
}

func objectKey(location, key string) *string {
	return new(strings.TrimPrefix(location, "s3://"+clustertest.Bucket+"/") + "/" + key)
}

func startAt(t *testing.T, location string, config server.Config) *harness {
	var err error
	config.Store, err = s3.Open(t.Context(), location)
	require.NoError(t, err)
	config.Insecure = true // Under QEMU the server cannot tell whose a connection is.
	return start(t, config)
}

func (h *harness) writeBucket(endpoint *clustertest.Endpoint, location, dir string) {
	stored := storedBucket{Objects: map[string][]byte{}, Digests: h.digests()}
	for _, key := range endpoint.Keys(h.t, location) {
		object, err := endpoint.Client.GetObject(h.ctx, &sdk.GetObjectInput{Bucket: new(clustertest.Bucket), Key: objectKey(location, key)})
		require.NoError(h.t, err)
		stored.Objects[key], err = io.ReadAll(object.Body)
		require.NoError(h.t, err)
	}
	text, err := json.MarshalIndent(stored, "", "  ")
	require.NoError(h.t, err)
	require.NoError(h.t, os.WriteFile(filepath.Join(dir, "s3.json"), append(text, '\n'), 0o600))
}

func TestEveryStoredFormatOpensOnS3(t *testing.T) {
	endpoint := clustertest.StartFakeS3(t)
	endpoint.SetEnv(t)
	dirs, err := filepath.Glob("testdata/formats/*")
	require.NoError(t, err)
	for _, dir := range dirs {
		text, err := os.ReadFile(filepath.Join(dir, "s3.json"))
		require.NoError(t, err)
		var stored storedBucket
		require.NoError(t, json.Unmarshal(text, &stored))
		location := clustertest.NewLocation()
		for key, data := range stored.Objects {
			_, err := endpoint.Client.PutObject(t.Context(), &sdk.PutObjectInput{
				Bucket: new(clustertest.Bucket), Key: objectKey(location, key), Body: bytes.NewReader(data),
			})
			require.NoError(t, err)
		}

		h := startAt(t, location, server.Config{SnapshotRecords: 2})
		require.Equal(t, stored.Digests, h.digests())
		_, isMarked := stored.Objects["v2/format"]
		require.Equal(t, isMarked, strings.Contains(strings.Join(endpoint.Keys(t, location), " "), "v2/"), "reading marks nothing")
		h.stepEverything("Story", 5, 9)
		require.Contains(t, endpoint.Keys(t, location), "v2/format")
		require.Equal(t, h.digests(), startAt(t, location, server.Config{}).digests())

		require.NoError(t, second(h.DeleteSession(h.ctx, &pb.DeleteSessionRequest{Session: "Story"})))
		for _, key := range endpoint.Keys(t, location) {
			require.NotContains(t, key, "/Story/")
		}
	}
}
