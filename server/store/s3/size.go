package s3

import (
	"context"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
)

// Size implements store.Store. It takes three requests, and one more for each thousand objects.
func (s *Store) Size(prefix string) (total int64, err error) {
	b := s.bucket
	for _, kind := range []string{"log/", "parts/", "objects/"} {
		dir := b.prefix + formatDir + kind
		request := &sdk.ListObjectsV2Input{Bucket: &b.name, Prefix: new(dir + prefix)}
		if strings.HasSuffix(b.name, "--x-s3") { // Directory buckets list only whole directories.
			request.Prefix = &dir
		}
		for pages := sdk.NewListObjectsV2Paginator(b.client, request); pages.HasMorePages(); {
			ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
			page, err := pages.NextPage(ctx)
			cancel()
			if err != nil {
				return 0, classify(err)
			}
			for _, object := range page.Contents {
				if strings.HasPrefix(aws.ToString(object.Key), dir+prefix) {
					total += aws.ToInt64(object.Size)
				}
			}
		}
	}
	return total, nil
}
