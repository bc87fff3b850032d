package s3

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
)

const (
	// Scheme begins the location of a store.
	Scheme = "s3://"

	dialTimeout   = 3 * time.Second
	answerTimeout = 10 * time.Second
	// transfers is the most parts that a store uploads at once, which bounds their memory.
	transfers = 32
)

var bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]+$`)

// Open connects to s3://BUCKET or s3://BUCKET/PREFIX, and checks that the store honours conditional writes.
//
// The endpoint, region and credentials are those of the AWS tools: AWS_ENDPOINT_URL, AWS_REGION,
// AWS_ACCESS_KEY_ID, ~/.aws and so on. The EC2 metadata service is asked only if AWS_EC2_METADATA_DISABLED
// is false. The options apply last.
func Open(ctx context.Context, location string, options ...func(*config.LoadOptions) error) (*Store, error) {
	s, err := OpenToRead(ctx, location, options...)
	if err != nil {
		return nil, err
	}
	if err := s.bucket.checkWriting(); err != nil {
		return nil, fmt.Errorf("cannot use %s: %w", location, err)
	}
	s.versioned = s.bucket.keepsVersions()
	return s, nil
}

// OpenToRead is Open for a store whose sessions will only be inspected. It needs no right to write.
func OpenToRead(ctx context.Context, location string, options ...func(*config.LoadOptions) error) (*Store, error) {
	path, ok := strings.CutPrefix(location, Scheme)
	name, prefix, _ := strings.Cut(path, "/")
	if !ok || !bucketName.MatchString(name) {
		return nil, fmt.Errorf("%q is not of the form s3://BUCKET/PREFIX", location)
	}
	b := &bucket{name: name, uploads: make(chan struct{}, transfers)}
	for element := range strings.SplitSeq(prefix, "/") {
		if element == "." || element == ".." {
			return nil, fmt.Errorf("the prefix of %q has the element %q, which object stores do not agree on",
				location, element)
		} else if element != "" {
			b.prefix += element + "/"
		}
	}
	var err error
	b.client, err = newClient(ctx, options)
	if err != nil {
		return nil, err
	}
	if err := b.checkFormat(); err != nil {
		return nil, fmt.Errorf("cannot use %s: %w", location, err)
	}
	return &Store{bucket: b}, nil
}

func newClient(ctx context.Context, options []func(*config.LoadOptions) error) (*sdk.Client, error) {
	environment, err := config.NewEnvConfig()
	if err != nil {
		return nil, err
	}
	settings, err := config.LoadDefaultConfig(ctx, append([]func(*config.LoadOptions) error{
		config.WithEC2IMDSClientEnableState(cmp.Or(environment.EC2IMDSClientEnableState, imds.ClientDisabled)),
		config.WithDefaultsMode(aws.DefaultsModeLegacy), // The mode "auto" asks the metadata service too.
		config.WithDefaultRegion("us-east-1"),
		config.WithLogger(logging.Nop{}),
		// Objects carry checksums of their own, and the SDK's are not understood everywhere.
		config.WithRequestChecksumCalculation(aws.RequestChecksumCalculationWhenRequired),
		config.WithResponseChecksumValidation(aws.ResponseChecksumValidationWhenRequired),
		config.WithRetryer(newRetryer),
		config.WithHTTPClient(awshttp.NewBuildableClient().
			WithDialerOptions(func(d *net.Dialer) { d.Timeout = dialTimeout }).
			WithTransportOptions(func(t *http.Transport) {
				t.ResponseHeaderTimeout, t.MaxIdleConns, t.MaxIdleConnsPerHost = answerTimeout, 256, 256
			})),
	}, options...)...)
	if err != nil {
		return nil, fmt.Errorf("reading the AWS settings: %w", err)
	}
	if _, err := settings.Credentials.Retrieve(ctx); err != nil {
		return nil, fmt.Errorf("there are no credentials for S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "+
			"or AWS_PROFILE, or AWS_EC2_METADATA_DISABLED=false to use an EC2 instance's role (%w)", err)
	}
	return sdk.NewFromConfig(settings, func(o *sdk.Options) {
		o.UsePathStyle = o.BaseEndpoint != nil // Other stores seldom have a host name for each bucket.
		o.ContinueHeaderThresholdBytes = -1    // It would cost each part a round trip.
	}), nil
}
