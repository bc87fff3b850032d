package s3_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/s3"
	"github.com/optstate/optstate/server/store/storetest"
)

// place is an empty prefix, which one server reaches directly and another through a gateway.
type place struct {
	*clustertest.Endpoint
	location      string
	gateway       *clustertest.Gateway
	direct, gated *s3.Store
}

func startS3(t *testing.T) *clustertest.Endpoint {
	server := startEndpoint(t)
	server.SetEnv(t)
	return server
}

func newPlace(t *testing.T, server *clustertest.Endpoint) *place {
	p := &place{Endpoint: server, location: clustertest.NewLocation(), gateway: server.NewGateway(t)}
	var err error
	p.direct, err = s3.Open(t.Context(), p.location)
	require.NoError(t, err)
	p.gated, err = p.openGated(t)
	require.NoError(t, err)
	return p
}

func (p *place) openGated(t *testing.T) (*s3.Store, error) {
	return s3.Open(t.Context(), p.location, config.WithBaseEndpoint("http://"+p.gateway.Address))
}

// keys lists the objects whose keys contain some text.
func (p *place) keys(t *testing.T, text string) []string {
	return slices.DeleteFunc(p.Keys(t, p.location), func(key string) bool { return !strings.Contains(key, text) })
}

func (p *place) fullKey(key string) *string {
	return new(strings.TrimPrefix(p.location, "s3://"+clustertest.Bucket+"/") + "/" + key)
}

func (p *place) write(t *testing.T, key string, data []byte) {
	_, err := p.Client.PutObject(t.Context(), &sdk.PutObjectInput{Bucket: new(clustertest.Bucket), Key: p.fullKey(key), Body: bytes.NewReader(data)})
	require.NoError(t, err)
}

// flip changes one bit of an object, at a share of its length.
func (p *place) flip(t *testing.T, key string, at float64) {
	object, err := p.Client.GetObject(t.Context(), &sdk.GetObjectInput{Bucket: new(clustertest.Bucket), Key: p.fullKey(key)})
	require.NoError(t, err)
	data, err := io.ReadAll(object.Body)
	require.NoError(t, err)
	data[int(at*float64(len(data)-1))] ^= 1
	p.write(t, key, data)
}

func runAll(t *testing.T, tests map[string]func(*testing.T, *place)) {
	server := startS3(t)
	for name, test := range tests {
		t.Run(name, func(t *testing.T) { test(t, newPlace(t, server)) })
	}
}

func TestConformance(t *testing.T) {
	startS3(t)
	storetest.Run(t, func(t *testing.T) func() store.Store {
		location := clustertest.NewLocation()
		return func() store.Store {
			s, err := s3.Open(t.Context(), location)
			require.NoError(t, err)
			return s
		}
	})
}

func TestStart(t *testing.T) {
	// The conditions are signed, so the gateway cannot drop them. It forgives their failure instead.
	ignoring := func(condition string) func(*testing.T, *place) {
		return func(t *testing.T, p *place) {
			p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if r.Header.Get(condition) != "" {
					w = httptest.NewRecorder()
				}
				store.ServeHTTP(w, r)
			})
			_, err := p.openGated(t)
			assert.ErrorContains(t, err, "does not honour "+condition)
			assert.Empty(t, p.keys(t, ""))
		}
	}
	runAll(t, map[string]func(*testing.T, *place){
		"a store that ignores If-None-Match is refused": ignoring("If-None-Match"),
		"a store that ignores If-Match is refused":      ignoring("If-Match"),
		"mistakes are named": func(t *testing.T, p *place) {
			p.write(t, "v3/heads/run", []byte("new"))
			for location, want := range map[string]string{
				"s3://": "s3://BUCKET/PREFIX", "s3:///runs": "s3://BUCKET/PREFIX", "s3://runs/a/../b": `".."`,
				"s3://absent/prefix": "the bucket does not exist", p.location: "upgrade",
			} {
				_, err := s3.Open(t.Context(), location)
				assert.ErrorContains(t, err, want)
			}
		},
		"slashes do not matter": func(t *testing.T, p *place) {
			s, err := s3.Open(t.Context(), strings.Replace(p.location, "runs/", "runs//", 1)+"/")
			require.NoError(t, err)
			assert.Equal(t, p.direct.Location(), s.Location())
		},
		"the metadata service is asked only on request": func(t *testing.T, p *place) {
			var asked atomic.Int32
			mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				asked.Add(1)
				w.WriteHeader(http.StatusForbidden)
			}))
			defer mock.Close()
			t.Setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock.URL)
			t.Setenv("AWS_EC2_METADATA_DISABLED", "")
			t.Setenv("AWS_DEFAULTS_MODE", "auto")
			_, err := s3.Open(t.Context(), p.location)
			require.NoError(t, err)
			t.Setenv("AWS_ACCESS_KEY_ID", "")
			t.Setenv("AWS_SECRET_ACCESS_KEY", "")
			_, err = s3.Open(t.Context(), p.location)
			require.ErrorContains(t, err, "set AWS_ACCESS_KEY_ID")
			require.Zero(t, asked.Load())

			t.Setenv("AWS_EC2_METADATA_DISABLED", "false")
			_, err = s3.Open(t.Context(), p.location)
			require.Error(t, err)
			assert.NotZero(t, asked.Load())
		},
	})
}

func TestDamage(t *testing.T) {
	flipping := func(text string, index int, at float64) func(*testing.T, *place) {
		return func(t *testing.T, p *place) {
			log := storetest.Create(t, p.direct, "run", "base")
			require.NoError(t, storetest.Commit(log, "large", storetest.Bytes(1, 5<<20)))
			key := p.keys(t, text)[index]
			p.flip(t, key, at)

			log, err := p.direct.Open("run")
			if err == nil {
				err = log.ReadSnapshot(1, func(io.Reader) error { return nil })
			}
			if err == nil {
				_, err = storetest.Replay(log, 1, log.Last())
			}
			var damage *store.DamageError
			require.ErrorAs(t, err, &damage)
			assert.Equal(t, p.location+"/"+key, damage.File)
			if log != nil {
				require.NoError(t, log.Rebase(0, nil, storetest.Writing([]byte("recovered"))))
				aside, err := log.SetAside([]*store.DamageError{damage}, 1)
				require.NoError(t, err)
				require.NoError(t, log.Prune(log.Last(), nil))
				assert.Contains(t, p.keys(t, "damaged/"), strings.TrimPrefix(aside, p.location+"/")+path.Base(key), "a copy outlives pruning")
			}
			require.NoError(t, p.direct.Delete("run"))
			assert.Equal(t, []string{"v1/heads/run"}, p.keys(t, "v1/"))
		}
	}
	runAll(t, map[string]func(*testing.T, *place){
		"in a record's part":       flipping("parts/", 0, 0.5),
		"in a snapshot":            flipping("parts/", 1, 0),
		"in a record's last bytes": flipping("log/", 0, 0.5),
		"in a record's note":       flipping("log/", 0, 1),
		"in the head":              flipping("heads/", 0, 0.5),
		"a missing record": func(t *testing.T, p *place) {
			log := storetest.Create(t, p.direct, "run", "base")
			require.NoError(t, storetest.Commit(log, "a"))
			require.NoError(t, storetest.Commit(log, "b"))
			_, err := p.Client.DeleteObject(t.Context(), &sdk.DeleteObjectInput{Bucket: new(clustertest.Bucket), Key: p.fullKey(p.keys(t, "log/")[1])})
			require.NoError(t, err)
			_, err = storetest.Replay(storetest.Open(t, p.direct, "run"), 1, 3)
			assert.ErrorContains(t, err, "-2: the object is missing")
		},
	})
}
