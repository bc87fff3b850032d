package s3

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
)

const (
	// A request that fails is made a few times. One that is only told to wait is made until about 20 s have passed.
	failingTries   = 3
	throttledTries = 10

	firstBackoff   = 250 * time.Millisecond
	longestBackoff = 4 * time.Second
	// keyInterval is how often R2 lets one key be written.
	keyInterval = time.Second
)

// jittered returns from half of a duration to all of it, so that servers that were refused together part ways.
func jittered(d time.Duration) time.Duration { return d/2 + rand.N(d/2+1) }

func pause(try int) time.Duration { return jittered(time.Duration(try*try) * 70 * time.Millisecond) }

func backoff(refusals int) time.Duration {
	return jittered(min(firstBackoff<<min(refusals, 8), longestBackoff))
}

func codeOf(err error) string {
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		return refusal.ErrorCode()
	}
	return ""
}

// isOverloaded reports whether the store as a whole asks for fewer requests. The answer to a HEAD has no code.
func isOverloaded(err error) bool { return statusOf(err) == http.StatusServiceUnavailable }

// isTooSoon reports whether one key is being written too often.
func isTooSoon(err error) bool { return statusOf(err) == http.StatusTooManyRequests }

// wasTurnedAway reports whether the store refused a request for its rate, and so did nothing.
func wasTurnedAway(err error) bool { return isTooSoon(err) || codeOf(err) == "SlowDown" }

// turnedAwayKey leads from a request's context to an *atomic.Int32 that counts those of its tries.
type turnedAwayKey struct{}

// retryer is the SDK's, with patience for a store that asks for it. While the store is overloaded, all requests
// wait together, and one at a time finds out whether it has recovered.
type retryer struct {
	*retry.Standard
	// probing is held by the one request that may be on its way while refusals is above 0.
	probing chan struct{}

	mu       sync.Mutex
	refusals int
	until    time.Time
}

func newRetryer() aws.Retryer {
	return &retryer{probing: make(chan struct{}, 1), Standard: retry.NewStandard(func(o *retry.StandardOptions) {
		o.RateLimiter, o.MaxAttempts = ratelimit.None, throttledTries
	})}
}

func (r *retryer) IsErrorRetryable(err error) bool {
	return isTooSoon(err) || r.Standard.IsErrorRetryable(err)
}

func (r *retryer) RetryDelay(try int, err error) (time.Duration, error) {
	switch {
	case isOverloaded(err):
		return 0, nil // GetAttemptToken waits.
	case isTooSoon(err):
		return keyInterval + backoff(try-1)/2, nil
	case try >= failingTries:
		return 0, err
	default:
		return pause(try), nil
	}
}

// GetAttemptToken precedes each try, and returns what is told its outcome.
func (r *retryer) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	isProbe, err := r.awaitTurn(ctx)
	if err != nil {
		return nil, err
	}
	return func(outcome error) error {
		if count, counted := ctx.Value(turnedAwayKey{}).(*atomic.Int32); counted && wasTurnedAway(outcome) {
			count.Add(1)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		if isOverloaded(outcome) && (isProbe || r.refusals == 0) {
			r.until = time.Now().Add(backoff(r.refusals))
			r.refusals++
		} else if isProbe {
			r.refusals = 0
		}
		if isProbe {
			<-r.probing
		}
		return nil
	}, nil
}

func (r *retryer) overload() (until time.Time, lasts bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.until, r.refusals > 0
}

func (r *retryer) awaitTurn(ctx context.Context) (isProbe bool, err error) {
	if _, lasts := r.overload(); !lasts {
		return false, nil
	}
	select {
	case r.probing <- struct{}{}:
	case <-ctx.Done():
		return false, ctx.Err()
	}
	until, lasts := r.overload()
	if lasts {
		select {
		case <-time.After(time.Until(until)):
			return true, nil
		case <-ctx.Done():
		}
	}
	<-r.probing
	return false, ctx.Err()
}
