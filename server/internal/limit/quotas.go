package limit

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/access"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

const (
	// A size is good until a team that writes this fast could have reached its quota, and for longestAge at most.
	fastestBytesPerSecond = 2 << 30
	longestAge            = 10 * time.Second
	// But a team spends no more than one part in measuringShare of its time on measuring.
	measuringShare = 20
)

// Quotas holds teams to their quotas. It measures the store itself, so it counts what any node has written, and
// keeps nothing that a crash could put out of step. One team's measuring holds up no other.
type Quotas struct {
	store store.Store
	// teams maps each prefix to its *team.
	teams sync.Map
}

type team struct {
	mu       sync.Mutex
	bytes    int64
	measured time.Time
	took     time.Duration
	// creating counts the calls that are creating each session.
	creating map[string]int
}

func NewQuotas(store store.Store) *Quotas { return &Quotas{store: store} }

// lock returns a prefix's team, locked.
func (q *Quotas) lock(prefix string) *team {
	found, known := q.teams.Load(prefix)
	if !known {
		found, _ = q.teams.LoadOrStore(prefix, &team{creating: map[string]int{}})
	}
	t := found.(*team)
	t.mu.Lock()
	return t
}

// storedBytes returns a size that is recent enough to tell whether more bytes fit.
func (q *Quotas) storedBytes(quota access.Quota, more int64) (int64, error) {
	t := q.lock(quota.Prefix)
	defer t.mu.Unlock()
	room := float64(quota.MaxBytes - t.bytes - more)
	safe := time.Duration(min(room/fastestBytesPerSecond, longestAge.Seconds()) * float64(time.Second))
	if time.Since(t.measured) < max(safe, measuringShare*t.took) {
		return t.bytes, nil
	}
	began := time.Now()
	bytes, err := q.store.Size(quota.Prefix)
	if err != nil {
		return 0, err
	}
	// One slow look must not begin a long time without another.
	took := time.Since(began)
	t.bytes, t.measured, t.took = bytes, time.Now(), min(took, 2*t.took+100*time.Microsecond)
	return bytes, nil
}

// Changed has a prefix measured again before it is next used.
func (q *Quotas) Changed(prefix string) {
	t := q.lock(prefix)
	defer t.mu.Unlock()
	t.measured = time.Time{}
}

// CheckBytes refuses a request if the quota is used up, or has no room for more bytes.
func (q *Quotas) CheckBytes(quota access.Quota, more int64) error {
	if quota.MaxBytes == 0 {
		return nil
	}
	stored, err := q.storedBytes(quota, more)
	if err != nil || stored+max(more, 1) <= quota.MaxBytes {
		return err
	}
	request := ""
	if more > 0 {
		request = " and the request needs at least " + humanize.IBytes(uint64(more)) + " more,"
	}
	return fault.Limit("the sessions %q take %s of their quota of %s,%s so nothing was changed; delete sessions or "+
		"checkpoints, keep less history with `optstate retention`, "+
		"or ask the server's operator for a larger --max-bytes",
		quota.Prefix+"*", humanize.IBytes(uint64(stored)), humanize.IBytes(uint64(quota.MaxBytes)), request,
	).With("quota", quota.Prefix)
}

func (q *Quotas) names(prefix string) ([]string, error) {
	names, err := q.store.Names()
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, prefix) }), err
}

// Create counts a session that is about to be created, until done. For one that exists, done is nil.
func (q *Quotas) Create(quota access.Quota, session string) (done func(), err error) {
	t := q.lock(quota.Prefix)
	defer t.mu.Unlock()
	names, err := q.names(quota.Prefix)
	if err != nil || slices.Contains(names, session) {
		return nil, err
	}
	count := len(names)
	for name := range t.creating {
		if name != session && !slices.Contains(names, name) {
			count++
		}
	}
	if quota.MaxSessions > 0 && count >= quota.MaxSessions {
		return nil, fault.Limit("there are %d sessions %q, and their quota is %d; delete one, "+
			"or ask the server's operator "+
			"for a larger --max-sessions", count, quota.Prefix+"*", quota.MaxSessions).With("quota", quota.Prefix)
	}
	t.creating[session]++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.creating[session]--
		if t.creating[session] == 0 {
			delete(t.creating, session)
		}
		t.measured = time.Time{}
	}, nil
}

// Use describes a quota and how much of it is used.
func (q *Quotas) Use(quota access.Quota) (*pb.Quota, error) {
	names, err := q.names(quota.Prefix)
	if err != nil {
		return nil, err
	}
	bytes, err := q.storedBytes(access.Quota{Prefix: quota.Prefix}, 0)
	return &pb.Quota{
		Prefix: quota.Prefix,
		Bytes:  uint64(bytes), MaxBytes: uint64(quota.MaxBytes),
		Sessions: uint64(len(names)), MaxSessions: uint64(quota.MaxSessions),
	}, err
}
