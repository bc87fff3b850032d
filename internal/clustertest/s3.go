// Package clustertest runs etcd and S3 servers on this machine, for tests and benchmarks. The real ones need the
// build tag "cluster".
package clustertest

import (
	"crypto/rand"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/credentials"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/stretchr/testify/require"
)

const (
	// Bucket is the one bucket of an Endpoint.
	Bucket = "runs"

	accessKey, secretKey, region = "optstate-test", "optstate-test-secret", "us-east-1"
)

// Endpoint is a server that speaks S3, and has the bucket.
type Endpoint struct {
	// Client reaches it directly.
	Client  *sdk.Client
	address string
}

func newEndpoint(t testing.TB, address string) *Endpoint {
	client := sdk.New(sdk.Options{
		BaseEndpoint: new("http://" + address), UsePathStyle: true, Region: region,
		Credentials: credentials.NewStaticCredentialsProvider(accessKey, secretKey, ""),
		HTTPClient:  &http.Client{Transport: &http.Transport{DisableKeepAlives: true}},
	})
	_, err := client.CreateBucket(t.Context(), &sdk.CreateBucketInput{Bucket: new(Bucket)})
	require.NoError(t, err)
	return &Endpoint{Client: client, address: address}
}

// StartFakeS3 serves a bucket from this process's memory until the test ends. It checks no signatures.
func StartFakeS3(t testing.TB) *Endpoint {
	backend := s3Ranges{s3mem.New()}
	server := httptest.NewServer(gofakes3.New(backend, gofakes3.WithLogger(gofakes3.DiscardLog())).Server())
	t.Cleanup(server.Close)
	return newEndpoint(t, server.Listener.Addr().String())
}

// s3Ranges answers a request for more of an object's end than it has with all of it, as S3 does.
type s3Ranges struct{ *s3mem.Backend }

func (b s3Ranges) GetObject(bucket, key string, wanted *gofakes3.ObjectRangeRequest) (*gofakes3.Object, error) {
	object, err := b.Backend.GetObject(bucket, key, wanted)
	if gofakes3.HasErrorCode(err, gofakes3.ErrInvalidRange) && wanted.FromEnd {
		return b.Backend.GetObject(bucket, key, nil)
	}
	return object, err
}

// SetEnv points this process's AWS SDK at the endpoint until the test ends.
func (s *Endpoint) SetEnv(t testing.TB) {
	for _, variable := range Env(s.address) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// NewLocation returns an s3:// URL that nothing uses yet.
func NewLocation() string { return "s3://" + Bucket + "/" + strings.ToLower(rand.Text()[:8]) }

// Env points the AWS SDK at an address, and away from whatever the user has configured.
func Env(address string) []string {
	return []string{
		"AWS_ENDPOINT_URL=http://" + address, "AWS_ENDPOINT_URL_S3=http://" + address,
		"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=false",
		"AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey,
		"AWS_SESSION_TOKEN=", "AWS_REGION=" + region,
		"AWS_PROFILE=", "AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
		"AWS_EC2_METADATA_DISABLED=true",
		"AWS_WEB_IDENTITY_TOKEN_FILE=", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=",
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=", "NO_PROXY=*",
	}
}

// Keys lists the objects under a location, relative to it.
func (s *Endpoint) Keys(t testing.TB, location string) (keys []string) {
	prefix := strings.TrimPrefix(location, "s3://"+Bucket+"/") + "/"
	pages := sdk.NewListObjectsV2Paginator(s.Client, &sdk.ListObjectsV2Input{Bucket: new(Bucket), Prefix: &prefix})
	for pages.HasMorePages() {
		page, err := pages.NextPage(t.Context())
		require.NoError(t, err)
		for _, object := range page.Contents {
			keys = append(keys, strings.TrimPrefix(*object.Key, prefix))
		}
	}
	return keys
}

// Meddler handles a request in a Gateway's place. It may hand the request on to the store.
type Meddler func(w http.ResponseWriter, r *http.Request, store http.Handler)

// Gateway stands between a server and the store, to delay, change or lose requests and replies.
type Gateway struct {
	Address string
	meddler atomic.Pointer[Meddler]
}

// NewGateway starts a gateway that passes everything on, and ends with the test.
func (s *Endpoint) NewGateway(t testing.TB) *Gateway {
	g, transport := &Gateway{}, &http.Transport{MaxIdleConnsPerHost: 64}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: s.address})
	proxy.Transport, proxy.ErrorLog = transport, log.New(io.Discard, "", 0)
	g.Meddle(nil)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if meddler := *g.meddler.Load(); meddler != nil {
			meddler(w, r, proxy)
		} else {
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(transport.CloseIdleConnections)
	t.Cleanup(server.Close)
	g.Address = server.Listener.Addr().String()
	return g
}

// Meddle sets what happens to requests from now on. With nil they pass.
func (g *Gateway) Meddle(meddler Meddler) { g.meddler.Store(&meddler) }

// IsCommit reports whether a request creates an entry of a log.
func IsCommit(r *http.Request) bool {
	return r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/v1/log/")
}

// LoseReply is a Meddler that lets the store act, and hangs up in place of its answer.
func LoseReply(_ http.ResponseWriter, r *http.Request, store http.Handler) {
	store.ServeHTTP(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

// LoseRequest is a Meddler that hangs up.
func LoseRequest(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }
