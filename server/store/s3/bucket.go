package s3

import (
	"bytes"
	"context"
	"crypto/md5" //nolint:gosec // See its use.
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/optstate/optstate/internal/bufpool"
	"github.com/optstate/optstate/server/store"
)

const (
	// requestTimeout covers a request's retries too.
	requestTimeout = time.Minute
	// maxKeys is the most that S3 lists or deletes at once.
	maxKeys = 1000
	// maxObjectBytes is far above what is ever written.
	maxObjectBytes = 256 << 20
	// anyVersion makes a write unconditional. No ETag looks like it.
	anyVersion = "any"
)

var (
	errMissing   = errors.New("no such object")
	errCondition = errors.New("the condition of a write does not hold")
	errThrottled = errors.New("it asks for fewer requests")
	// errUnsent marks the failure of a write that cannot have happened.
	errUnsent = errors.New("nothing was written")
)

// bucket is the few requests that the store makes, with keys relative to its prefix.
type bucket struct {
	client       *sdk.Client
	name, prefix string
	uploads      chan struct{}
	// marked says that the prefix has the mark of format 2.
	marked atomic.Bool
	// needsDigests and gaveVersion are what the answers to writes have shown.
	needsDigests, gaveVersion atomic.Bool
}

func (b *bucket) url(key string) string { return Scheme + b.name + "/" + b.prefix + key }

func statusOf(err error) int {
	if answer, ok := errors.AsType[interface {
		error
		HTTPStatusCode() int
	}](err); ok {
		return answer.HTTPStatusCode()
	}
	return 0
}

// classify keeps only the text of the SDK's errors, lest its timeouts pass for those of a client's call.
func classify(err error) error {
	switch status, code := statusOf(err), codeOf(err); {
	case err == nil:
		return nil
	case code == "NoSuchBucket":
		return fmt.Errorf("%w: the bucket does not exist", store.ErrUnavailable)
	case status == http.StatusMovedPermanently:
		return fmt.Errorf("%w: the bucket is in another region; set AWS_REGION", store.ErrUnavailable)
	case status == http.StatusNotFound:
		return errMissing
	case status == http.StatusPreconditionFailed || code == "ConditionalRequestConflict":
		return errCondition
	case status == http.StatusInsufficientStorage || strings.Contains(code, "QuotaExceeded"):
		return fmt.Errorf("%w: %s", store.ErrFull, err.Error())
	case wasTurnedAway(err):
		return fmt.Errorf("%w: %w: %s", store.ErrUnavailable, errThrottled, err.Error())
	default:
		return fmt.Errorf("%w: %s", store.ErrUnavailable, err.Error())
	}
}

// put writes an object and returns its ETag. It replaces only the version with the given ETag, or with none,
// only creates. Unless an error is errUnsent, the write may have happened, or may yet.
func (b *bucket) put(key string, data []byte, replaces string, options ...func(*sdk.Options)) (etag string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	var tries, turnedAway atomic.Int32
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { tries.Add(1) }})
	ctx = context.WithValue(ctx, turnedAwayKey{}, &turnedAway)
	request := &sdk.PutObjectInput{Bucket: &b.name, Key: new(b.prefix + key), Body: bytes.NewReader(data)}
	if replaces == "" {
		request.IfNoneMatch = new("*")
	} else if replaces != anyVersion {
		request.IfMatch = &replaces
	}
	withDigest := b.needsDigests.Load()
	if withDigest {
		digest := md5.Sum(data) //nolint:gosec // The protocol asks for it, against accidents.
		request.ContentMD5 = new(base64.StdEncoding.EncodeToString(digest[:]))
	}
	answer, err := b.client.PutObject(ctx, request, options...)
	if err == nil {
		if version := aws.ToString(answer.VersionId); version != "" && version != "null" {
			b.gaveVersion.Store(true)
		}
		return aws.ToString(answer.ETag), nil
	}
	if !withDigest && asksForDigest(err) {
		b.needsDigests.Store(true)
		return b.put(key, data, replaces, options...)
	}
	status, heard := statusOf(err), tries.Load()-turnedAway.Load()
	refused := status/100 == 4 && !isTooSoon(err) || status == http.StatusInsufficientStorage
	if heard <= 0 || heard == 1 && refused {
		return "", fmt.Errorf("%w (%w)", classify(err), errUnsent)
	}
	return "", classify(err)
}

// asksForDigest reports whether a write was refused for lack of a checksum, as in a bucket with Object Lock. Others
// are spared the cost of MD5.
func asksForDigest(err error) bool {
	text := strings.ToLower(err.Error())
	return statusOf(err) == http.StatusBadRequest &&
		(strings.Contains(text, "md5") || strings.Contains(text, "checksum"))
}

// get returns an object, or its last bytes if suffix is not 0, in a buffer of bufpool.
func (b *bucket) get(key string, suffix int) (data *[]byte, etag string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	request := &sdk.GetObjectInput{Bucket: &b.name, Key: new(b.prefix + key)}
	if suffix > 0 {
		request.Range = new(fmt.Sprintf("bytes=-%d", suffix))
	}
	answer, err := b.client.GetObject(ctx, request)
	if statusOf(err) == http.StatusRequestedRangeNotSatisfiable { // The object is empty.
		return bufpool.Get(0), "", nil
	} else if err != nil {
		return nil, "", classify(err)
	}
	defer answer.Body.Close()
	size := aws.ToInt64(answer.ContentLength)
	if size > maxObjectBytes {
		return nil, "", b.damage(key, "the object is too large to be one that was written")
	} else if answer.ContentLength == nil || size < 0 {
		return nil, "", classify(errors.New("the store sent an object without its length"))
	}
	data = bufpool.Get(int(size))
	if _, err := io.ReadFull(answer.Body, *data); err != nil {
		return nil, "", classify(err)
	}
	return data, aws.ToString(answer.ETag), nil
}

// readAt fills p with a range of an object.
func (b *bucket) readAt(key string, p []byte, offset int64) error {
	if len(p) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	wanted := fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(p))-1)
	answer, err := b.client.GetObject(ctx, &sdk.GetObjectInput{
		Bucket: &b.name, Key: new(b.prefix + key), Range: &wanted,
	})
	if statusOf(err) == http.StatusRequestedRangeNotSatisfiable {
		return b.damage(key, "the object ends too soon")
	} else if err != nil {
		return classify(err)
	}
	defer answer.Body.Close()
	if answer.ContentLength != nil && *answer.ContentLength < int64(len(p)) {
		return b.damage(key, "the object ends too soon")
	}
	_, err = io.ReadFull(answer.Body, p)
	return classify(err)
}

func (b *bucket) etag(key string) (string, error) {
	etag, _, err := b.stat(key)
	return etag, err
}

func (b *bucket) stat(key string) (etag string, size int64, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	answer, err := b.client.HeadObject(ctx, &sdk.HeadObjectInput{Bucket: &b.name, Key: new(b.prefix + key)})
	if err != nil {
		return "", 0, classify(err)
	}
	return aws.ToString(answer.ETag), aws.ToInt64(answer.ContentLength), nil
}

func (b *bucket) copy(from, to string) error {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	source := (&url.URL{Path: b.name + "/" + b.prefix + from}).EscapedPath()
	_, err := b.client.CopyObject(ctx, &sdk.CopyObjectInput{
		Bucket: &b.name, Key: new(b.prefix + to), CopySource: &source,
	})
	return classify(err)
}

// listed is an object or a directory, by its name within the directory that was listed.
type listed struct {
	name string
	size int64
}

// list yields what a directory holds, in any order, and asks for so many at first. It may leave out the names up
// to after. An error ends it.
func (b *bucket) list(dir, after string, atFirst int32) iter.Seq2[listed, error] {
	return func(yield func(listed, error) bool) {
		prefix := b.prefix + dir
		request := &sdk.ListObjectsV2Input{Bucket: &b.name, Prefix: &prefix, Delimiter: new("/"), MaxKeys: &atFirst}
		if after != "" && !strings.HasSuffix(b.name, "--x-s3") { // Directory buckets do not take it.
			request.StartAfter = new(prefix + after)
		}
		for {
			ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
			page, err := b.client.ListObjectsV2(ctx, request)
			cancel()
			if err != nil {
				yield(listed{}, classify(err))
				return
			}
			for _, directory := range page.CommonPrefixes {
				page.Contents = append(page.Contents, types.Object{Key: directory.Prefix})
			}
			for _, object := range page.Contents {
				if !yield(listed{strings.TrimPrefix(aws.ToString(object.Key), prefix), aws.ToInt64(object.Size)}, nil) {
					return
				}
			}
			if !aws.ToBool(page.IsTruncated) || aws.ToString(page.NextContinuationToken) == "" {
				return
			}
			request.ContinuationToken, request.MaxKeys = page.NextContinuationToken, new(int32(maxKeys))
		}
	}
}

func (b *bucket) remove(keys []string) error {
	for batch := range slices.Chunk(keys, maxKeys) {
		request := &sdk.DeleteObjectsInput{Bucket: &b.name, Delete: &types.Delete{Quiet: new(true)}}
		for _, key := range batch {
			request.Delete.Objects = append(request.Delete.Objects, types.ObjectIdentifier{Key: new(b.prefix + key)})
		}
		ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
		answer, err := b.client.DeleteObjects(ctx, request, sdk.WithAPIOptions(useContentMD5))
		cancel()
		if err == nil && len(answer.Errors) > 0 {
			err = fmt.Errorf("deleting %s: %s",
				aws.ToString(answer.Errors[0].Key), aws.ToString(answer.Errors[0].Message))
		}
		if err != nil {
			return classify(err)
		}
	}
	return nil
}

// useContentMD5 gives a deletion the checksum that every store knows, in place of the SDK's newer ones.
func useContentMD5(stack *middleware.Stack) error {
	_, setupErr := stack.Initialize.Remove("AWSChecksum:SetupInputContext")
	_, computeErr := stack.Finalize.Remove("AWSChecksum:ComputeInputPayloadChecksum")
	return errors.Join(setupErr, computeErr, smithyhttp.AddContentChecksumMiddleware(stack))
}

func (b *bucket) damage(key, cause string) error {
	return &store.DamageError{File: b.url(key), Offset: -1, Cause: cause}
}
