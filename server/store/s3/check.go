package s3

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
)

var anyFormatDir = regexp.MustCompile(`^v[0-9]+/$`)

// checkFormat refuses a store that holds another format.
func (b *bucket) checkFormat() error {
	for found, err := range b.list("", "", maxKeys) {
		switch {
		case err != nil:
			return err
		case found.name == markDir:
			b.marked.Store(true)
		case found.name != formatDir && anyFormatDir.MatchString(found.name):
			return fmt.Errorf("%s is in a storage format that this optstate does not know; upgrade it",
				b.url(found.name))
		}
	}
	return nil
}

// checkWriting refuses a store on which two servers could both commit an entry.
func (b *bucket) checkWriting() error {
	key := formatDir + "checks/" + rand.Text()
	err := b.checkConditions(key)
	if removeErr := b.remove([]string{key}); err == nil {
		err = removeErr
	}
	return err
}

// markFormat precedes every write of data, so that a prefix of format 1 stays one for as long as it is only read.
func (b *bucket) markFormat() error {
	if b.marked.Load() {
		return nil
	}
	const key = markDir + "format"
	if _, err := b.put(key, []byte("The sessions in v1/ may be of format 2.\n"), ""); err != nil {
		if _, readErr := b.etag(key); readErr != nil {
			return storeError(err)
		}
	}
	b.marked.Store(true)
	return nil
}

func (b *bucket) checkConditions(key string) error {
	first, err := b.race(key, "", "If-None-Match")
	if err == nil {
		_, err = b.race(key, first, "If-Match")
	}
	return err
}

// givingWay does not repeat a write that came too soon after another.
func givingWay(o *sdk.Options) { o.Retryer = impatient{o.Retryer.(aws.RetryerV2)} }

type impatient struct{ aws.RetryerV2 }

func (r impatient) IsErrorRetryable(err error) bool {
	return !isTooSoon(err) && r.RetryerV2.IsErrorRetryable(err)
}

// keepsVersions follows check. Some stores without versioning number their writes too, so it asks first.
func (b *bucket) keepsVersions() bool {
	ctx, cancel := context.WithTimeout(context.Background(), answerTimeout)
	defer cancel()
	answer, err := b.client.GetBucketVersioning(ctx, &sdk.GetBucketVersioningInput{Bucket: &b.name})
	if err != nil {
		return b.gaveVersion.Load()
	}
	return answer.Status == types.BucketVersioningStatusEnabled
}

// race makes several writes at once under a condition that can hold for one, and returns the winner's ETag.
func (b *bucket) race(key, replaces, condition string) (string, error) {
	errs := make([]error, 4)
	var racers sync.WaitGroup
	for i := range errs {
		racers.Go(func() { _, errs[i] = b.put(key, []byte(rand.Text()), replaces, givingWay) })
	}
	racers.Wait()
	// A store that lets only one write through at a time has no races, and shows its hand to two in turn.
	errs = slices.DeleteFunc(errs, func(err error) bool { return errors.Is(err, errThrottled) })
	for len(errs) < 2 {
		_, err := b.put(key, []byte(rand.Text()), replaces)
		errs = append(errs, err)
	}
	winners := 0
	for _, err := range errs {
		if err == nil {
			winners++
		} else if !errors.Is(err, errCondition) {
			return "", fmt.Errorf("trying a write with %s: %w", condition, err)
		}
	}
	if winners > 1 {
		return "", fmt.Errorf("the store does not honour %s on writes, "+
			"so two servers could overwrite each other's steps; use one that does", condition)
	}
	etag, err := b.etag(key)
	if errors.Is(err, errMissing) || err == nil && etag == replaces {
		return "", fmt.Errorf("the store refuses every write with %s; use one that honours it", condition)
	}
	return etag, err
}
