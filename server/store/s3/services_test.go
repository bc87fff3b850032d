package s3_test

import (
	"bytes"
	"crypto/md5"
	"encoding/base64"
	"encoding/xml"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server/store"
	"github.com/optstate/optstate/server/store/storetest"
)

// Each gateway here behaves as some service's documentation says that the service does.

func refuse(w http.ResponseWriter, r *http.Request, status int, code, message string) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(status)
	fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", code, message)
}

// live takes a session through every kind of write.
func (p *place) live(t *testing.T) {
	s, err := p.openGated(t)
	require.NoError(t, err)
	log := storetest.Create(t, s, "run", "base")
	require.NoError(t, storetest.Commit(log, "a"))
	require.NoError(t, store.WriteObject(log.Objects(), "object", nil))
	require.NoError(t, log.Snapshot(2, 1, storetest.Writing([]byte("a"))))
	require.NoError(t, log.Prune(2, nil))
	require.NoError(t, storetest.Commit(log, "b"))
	assert.Len(t, p.keys(t, "log/"), 2)
	assert.Empty(t, p.keys(t, "checks/"))
	assert.Equal(t, []string{"b"}, storetest.Notes(t, storetest.Open(t, p.direct, "run")))
}

func slowDown(t *testing.T, p *place) {
	log := storetest.Create(t, p.gated, "run", "base")
	var refused atomic.Int32
	scaled := time.Now().Add(1500 * time.Millisecond)
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		if r.Method == http.MethodPut && time.Now().Before(scaled) {
			refused.Add(1)
			refuse(w, r, http.StatusServiceUnavailable, "SlowDown", "Please reduce your request rate.")
		} else {
			store.ServeHTTP(w, r)
		}
	})
	require.NoError(t, storetest.Commit(log, "three parts at once", storetest.Bytes(1, 13<<20)))
	assert.LessOrEqual(t, refused.Load(), int32(3+3), "their first tries, and then one at a time")
	require.NoError(t, storetest.Commit(log, "the session is still ours"))
}

func oneWriteASecond(t *testing.T, p *place) {
	var mu sync.Mutex
	written := map[string]time.Time{}
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		mu.Lock()
		tooSoon := r.Method == http.MethodPut && time.Since(written[r.URL.Path]) < time.Second
		if r.Method == http.MethodPut && !tooSoon {
			written[r.URL.Path] = time.Now()
		}
		mu.Unlock()
		if tooSoon {
			refuse(w, r, http.StatusTooManyRequests, "ServiceUnavailable", "Reduce your concurrent request rate for the same object.")
		} else {
			store.ServeHTTP(w, r)
		}
	})
	p.live(t)
}

func checksumsDemanded(t *testing.T, p *place) {
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		digest := md5.Sum(body)
		switch hasDigest := r.Header.Get("Content-Md5") == base64.StdEncoding.EncodeToString(digest[:]); {
		case r.Method == http.MethodPut && !hasDigest:
			refuse(w, r, http.StatusBadRequest, "InvalidRequest",
				"Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock parameters")
		case r.URL.Query().Has("delete") && !hasDigest:
			refuse(w, r, http.StatusBadRequest, "InvalidRequest", "Missing required header for this request: Content-MD5.")
		case r.Header.Get("X-Amz-Checksum-Crc32") != "":
			refuse(w, r, http.StatusNotImplemented, "NotImplemented", "Header x-amz-checksum-crc32 is not implemented")
		default:
			store.ServeHTTP(w, r)
		}
	})
	p.live(t)
}

func versioned(t *testing.T, p *place) {
	assert.Empty(t, p.gated.Warning())
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		if r.URL.Query().Has("versioning") {
			fmt.Fprint(w, "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>")
		} else {
			store.ServeHTTP(w, r)
		}
	})
	s, err := p.openGated(t)
	require.NoError(t, err)
	assert.Contains(t, s.Warning(), "frees nothing")

	// Credentials for one prefix may not ask about the bucket, but a write gives it away.
	p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
		if r.URL.Query().Has("versioning") {
			refuse(w, r, http.StatusForbidden, "AccessDenied", "Access Denied")
			return
		}
		w.Header().Set("X-Amz-Version-Id", "3HL4kqtJlcpXroDTDmJ")
		store.ServeHTTP(w, r)
	})
	s, err = p.openGated(t)
	require.NoError(t, err)
	assert.Contains(t, s.Warning(), "frees nothing")
}

type listing struct {
	XMLName               xml.Name `xml:"ListBucketResult"`
	IsTruncated           bool
	NextContinuationToken string
	Contents              []listedKey
}

type listedKey struct {
	Key  string
	Size int64
}

// listingIn answers listings of objects in another order, across all of their pages.
func listingIn(reorder func([]types.Object)) func(*testing.T, *place) {
	return func(t *testing.T, p *place) {
		log := storetest.Create(t, p.direct, "run", "base")
		for i := range 40 {
			require.NoError(t, storetest.Commit(log, fmt.Sprint(i)))
		}
		storetest.Create(t, p.direct, "a", "base")
		p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
			query := r.URL.Query()
			if !query.Has("list-type") || strings.HasSuffix(query.Get("prefix"), "objects/run/") {
				store.ServeHTTP(w, r)
				return
			}
			all, err := p.Client.ListObjectsV2(r.Context(), &sdk.ListObjectsV2Input{Bucket: new(clustertest.Bucket), Prefix: new(query.Get("prefix"))})
			assert.NoError(t, err)
			reorder(all.Contents)
			from, _ := strconv.Atoi(query.Get("continuation-token"))
			count, _ := strconv.Atoi(query.Get("max-keys"))
			page := listing{IsTruncated: from+count < len(all.Contents), NextContinuationToken: fmt.Sprint(from + count)}
			for _, object := range all.Contents[from:min(from+count, len(all.Contents))] {
				page.Contents = append(page.Contents, listedKey{*object.Key, *object.Size})
			}
			assert.NoError(t, xml.NewEncoder(w).Encode(page))
		})
		summary, err := p.gated.Summary("run")
		require.NoError(t, err)
		assert.Equal(t, "39", string(summary))
		names, err := p.gated.Names()
		require.NoError(t, err)
		assert.Equal(t, []string{"a", "run"}, names)
		log = storetest.Open(t, p.gated, "run")
		assert.Len(t, storetest.Notes(t, log), 40)
		require.NoError(t, log.Rebase(1, nil, storetest.Writing([]byte("new"))))
		require.NoError(t, log.Prune(log.Last(), nil))
		assert.Len(t, p.keys(t, "log/run"), 1)
	}
}

func TestServices(t *testing.T) {
	tests := map[string]func(*testing.T, *place){
		"S3 asks to slow down while it scales":  slowDown,
		"R2 takes one write a second on a key":  oneWriteASecond,
		"writes and deletions need Content-MD5": checksumsDemanded,
		"a versioned bucket is noticed":         versioned,
		"listings are reversed":                 listingIn(slices.Reverse),
		"listings are shuffled": listingIn(func(keys []types.Object) {
			rand.New(rand.NewPCG(1, 2)).Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
		}),
		"listings are sorted but for their newest keys": listingIn(func(keys []types.Object) {
			newest := min(5, len(keys))
			copy(keys, slices.Concat(keys[newest:], keys[:newest]))
		}),
		"a throttled store that ignores conditions is still refused": func(t *testing.T, p *place) {
			var writes atomic.Int32
			p.gateway.Meddle(func(w http.ResponseWriter, r *http.Request, store http.Handler) {
				if r.Method != http.MethodPut {
					store.ServeHTTP(w, r)
				} else if n := writes.Add(1); n > 1 && n <= 4 {
					refuse(w, r, http.StatusTooManyRequests, "ServiceUnavailable", "Reduce your request rate.")
				} else {
					store.ServeHTTP(httptest.NewRecorder(), r)
				}
			})
			_, err := p.openGated(t)
			assert.ErrorContains(t, err, "does not honour")
		},
	}
	for name, test := range tests {
		tests[name] = func(t *testing.T, p *place) {
			t.Parallel()
			test(t, p)
		}
	}
	runAll(t, tests)
}
