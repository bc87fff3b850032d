package access

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A change counts once two looks at the file agree, so that one that is half written revokes nothing.
const pollInterval = 250 * time.Millisecond

// The causes with which a Key ends.
var (
	ErrRevoked = errors.New("the token was revoked")
	ErrChanged = errors.New("the token's grant was changed")
)

// Key is a grant that is in force.
type Key struct {
	Grant
	// Valid is done once the grant has been revoked or changed.
	Valid context.Context
	end   context.CancelCauseFunc
}

type keyKey struct{}

// WithKey returns the context of a call that is made with a key.
func WithKey(ctx context.Context, key *Key) context.Context {
	return context.WithValue(ctx, keyKey{}, key)
}

// KeyOf returns nil for a call that needs no token.
func KeyOf(ctx context.Context) *Key {
	key, _ := ctx.Value(keyKey{}).(*Key)
	return key
}

// Keyring holds the tokens of a file, and follows its changes. A line that goes bad stops only its own token,
// and removing the file stops all.
type Keyring struct {
	path    string
	logger  *slog.Logger
	stop    context.CancelFunc
	polling sync.WaitGroup

	mu   sync.Mutex
	keys map[hash]*Key
	// added is the version of the file whose new tokens are in keys.
	added version
	// quotas follows keys.
	quotas atomic.Pointer[[]Quota]
}

// Watch reads a token file, which must be free of errors, and follows it until Close.
func Watch(path string, logger *slog.Logger) (*Keyring, error) {
	current := versionOf(path)
	t, err := read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; `optstate token create` makes one", err)
	} else if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	k := &Keyring{path: path, logger: logger, stop: stop, keys: map[hash]*Key{}, added: current}
	k.add(t)
	k.polling.Go(func() { k.poll(ctx, current) })
	return k, nil
}

// Close stops following the file. It may be called on nil.
func (k *Keyring) Close() {
	if k != nil {
		k.stop()
		k.polling.Wait()
	}
}

// Find returns a token's key, or nil. A token that has just been made is found at once.
func (k *Keyring) Find(token string) *Key {
	sum := hashOf(token)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.keys[sum] == nil {
		if current := versionOf(k.path); !current.equal(k.added) {
			t, _ := read(k.path) // poll reports what is wrong with it.
			k.add(t)
			k.added = current
		}
	}
	return k.keys[sum]
}

func (k *Keyring) add(t table) {
	for _, e := range t.entries {
		if k.keys[e.hash] == nil {
			key := &Key{Grant: e.Grant}
			key.Valid, key.end = context.WithCancelCause(context.Background())
			k.keys[e.hash] = key
		}
	}
	k.quotas.Store(new(quotasOf(k.keys)))
}

func (k *Keyring) poll(ctx context.Context, applied version) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for seen, unreadable := applied, false; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		previous := seen
		seen = versionOf(k.path)
		if !seen.equal(previous) {
			applied = nil
		} else if applied == nil {
			err := k.reload(seen)
			if err == nil {
				applied = seen
			} else if !unreadable && !errors.Is(err, errMoving) {
				k.logger.Error("the token file cannot be read, so its changes are not in force", "error", err)
			}
			unreadable = err != nil
		}
	}
}

var errMoving = errors.New("the file is being written")

func (k *Keyring) reload(expected version) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	t, err := read(k.path)
	if !versionOf(k.path).equal(expected) {
		return errMoving
	} else if _, failed := errors.AsType[*fs.PathError](err); failed && !errors.Is(err, fs.ErrNotExist) {
		return err
	} else if err != nil {
		k.logger.Error("only the valid lines of the token file are in force", "error", err)
	}
	grants := map[hash]Grant{}
	for _, e := range t.entries {
		grants[e.hash] = e.Grant
	}
	for sum, key := range k.keys {
		if grant, kept := grants[sum]; !kept {
			k.logger.Info("a token was revoked", "token", key.Name)
			key.end(ErrRevoked)
		} else if grant != key.Grant {
			key.end(ErrChanged)
		} else {
			continue
		}
		delete(k.keys, sum)
	}
	k.add(t)
	return nil
}

// version tells whether files have changed. A file that cannot be found is nil.
type version []fs.FileInfo

func versionOf(paths ...string) version {
	v := make(version, len(paths))
	for i, path := range paths {
		v[i], _ = os.Stat(path)
	}
	return v
}

func (v version) equal(other version) bool {
	return slices.EqualFunc(v, other, func(a, b fs.FileInfo) bool {
		if a == nil || b == nil {
			return a == b
		}
		return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
	})
}
