package s3

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/optstate/optstate/server/store"
)

// A copy is written where nobody looks, and commits by replacing the head. For a name that has no session, that is
// below the floor, which the copy first raises to make the room. The commit lowers it again, but not so far that an
// earlier owner could commit. For a backup that is being replaced, it is past the head's last entry.

// recordsAtOnce is how many records of a copy travel together.
const recordsAtOnce = 16

var _ store.CopyStore = (*Store)(nil)

// Inspect implements store.CopyStore. What it reads may be pruned meanwhile, which looks like damage.
func (s *Store) Inspect(name string) (store.Log, uint64, error) {
	l, err := s.survey(name, false)
	if err != nil {
		return nil, 0, err
	} else if l.last.Deletion {
		return nil, 0, store.ErrNotFound
	}
	l.inspects = true
	log := l.inOwnNumbers()
	if !l.head.Backup {
		return log, 0, nil
	}
	return log, log.Last(), nil
}

// endBackup makes a backup that is being taken over an ordinary session.
func (l *sessionLog) endBackup() error {
	if err := l.removeUncommitted(); err != nil {
		return err
	}
	return l.change(func(h *head) { h.Backup = false })
}

// removeUncommitted removes what a backup has written past the last entry.
func (l *sessionLog) removeUncommitted() error {
	for _, dir := range []string{logDir(l.name), partsDir(l.name)} {
		var keys []string
		for found, err := range l.bucket.list(dir, "", maxKeys) {
			if err != nil {
				return err
			} else if seqOf(found.name) > l.head.Last {
				keys = append(keys, dir+found.name)
			}
		}
		if err := l.bucket.remove(keys); err != nil {
			return err
		}
	}
	return nil
}

type sessionCopy struct {
	log   *sessionLog
	plan  store.CopyPlan
	shift uint64
	// reserved is the floor below which a new session is written, and 0 if a backup is being replaced.
	reserved uint64

	// snapshots holds those that have been written or are taken over, by their number in the bucket.
	snapshots map[uint64]snapshot
	// newest is the last record that has been begun, or else the previous backup's last entry.
	newest  *entry
	records *errgroup.Group
	failed  context.Context //nolint:containedctx // It only tells that a record has failed.
	ended   bool
}

// BeginCopy implements store.CopyStore.
func (s *Store) BeginCopy(name string, plan store.CopyPlan) (store.Copy, error) {
	l, err := s.survey(name, false)
	if err == nil {
		err = l.writable()
	}
	if err != nil {
		return nil, err
	}
	c := &sessionCopy{log: l, plan: plan, snapshots: map[uint64]snapshot{}}
	switch {
	case l.last.Deletion:
		err = c.reserve()
	case l.head.Backup && plan.Backup:
		err = c.claimBackup()
	default:
		err = store.ErrExists
	}
	if err != nil {
		return nil, err
	}
	c.newest = l.last
	c.beginRecords()
	return c, nil
}

// placeAbove shifts the copy so that it begins past an entry.
func (c *sessionCopy) placeAbove(seq uint64) {
	c.shift = seq + 1 - min(seq+1, c.plan.Snapshots[0].Seq)
}

func (c *sessionCopy) reserve() error {
	l := c.log
	if err := l.bury(); err != nil {
		return err
	}
	born := l.head.Floor
	c.placeAbove(born) // Not at the floor itself, where someone may be creating a session.
	c.reserved = c.plan.Last() + c.shift + 1
	key := headsDir + l.name
	etag, err := l.bucket.put(key, encodeHead(key, &head{Floor: c.reserved}), l.etag)
	if errors.Is(err, errCondition) {
		return store.ErrExists
	} else if err != nil {
		return storeError(err)
	}
	l.head, l.etag = head{Owner: l.owner, Born: born}, etag
	return errors.Join(l.sweep(born, nil), l.sweepObjects(born)) // A copy before this one may have been broken off.
}

func (c *sessionCopy) claimBackup() error {
	l := c.log
	if err := l.change(func(h *head) { h.claim(l.owner) }); err != nil {
		return err
	}
	c.placeAbove(l.head.Last)
	if c.plan.Extends {
		c.shift = l.head.Shift
		for _, s := range l.head.Snapshots {
			c.snapshots[s.Seq] = s
		}
	}
	return l.removeUncommitted()
}

func (c *sessionCopy) beginRecords() {
	c.records, c.failed = errgroup.WithContext(context.Background())
	c.records.SetLimit(recordsAtOnce)
}

func (c *sessionCopy) Objects() store.Objects { return c.log.Objects() }

func (c *sessionCopy) Snapshot(seq, step uint64, write func(io.Writer) error) error {
	u, written, err := c.log.uploadSnapshot(seq+c.shift, step, write)
	u.end(err)
	written.Position = c.newest.Position
	if written.Seq < c.newest.Seq { // It lies among the entries of the previous backup.
		written.Position = c.log.head.positionBefore(written.Seq)
	}
	c.snapshots[written.Seq] = written
	return err
}

func (c *sessionCopy) Append(seq uint64) (store.RecordWriter, error) {
	if err := context.Cause(c.failed); err != nil {
		return nil, err
	}
	return copiedRecord{recordWriter{c.log.newUpload(blob{Seq: seq + c.shift, Nonce: rand.Text()})}, c}, nil
}

type copiedRecord struct {
	recordWriter
	copy *sessionCopy
}

func (r copiedRecord) Commit(note, summary []byte) error {
	c := r.copy
	e := &entry{
		blob: r.blob, Position: c.newest.Position + max(r.bytes+int64(len(note)), leastRecordBytes),
		Summary: slices.Clone(summary), Note: slices.Clone(note),
	}
	c.newest = e
	c.records.Go(func() (err error) {
		defer func() { r.end(err) }()
		if err := r.wait(); err != nil {
			return err
		}
		return c.create(e, *r.rest)
	})
	return nil
}

// create puts an entry in its place, where it commits nothing.
func (c *sessionCopy) create(e *entry, rest []byte) error {
	ours, err := c.log.create(e, rest)
	if errors.Is(err, store.ErrUnknown) {
		return errors.Join(store.ErrUnavailable, errors.New(err.Error()))
	} else if err == nil && !ours {
		return store.ErrConflict
	}
	return err
}

// describe waits for the records, and makes the head in memory that of the copy so far.
func (c *sessionCopy) describe() error {
	err := c.records.Wait()
	c.beginRecords()
	l := c.log
	l.mu.Lock()
	defer l.mu.Unlock()
	h := &l.head
	h.Snapshots, h.Floor, h.Shift, h.Backup = nil, 0, c.shift, c.plan.Backup
	for i, planned := range c.plan.Snapshots {
		s, has := c.snapshots[planned.Seq+c.shift]
		if !has {
			return errors.New("the backup has changed since its copy was planned")
		}
		s.Through = planned.Through + c.shift
		if i+1 == len(c.plan.Snapshots) {
			s.Through = 0
		}
		if s.Through != s.Seq {
			h.Floor = cmp.Or(h.Floor, s.Seq)
		}
		h.Snapshots = append(h.Snapshots, s)
	}
	l.last = c.newest
	if newest := h.Snapshots[len(h.Snapshots)-1]; newest.Seq > c.newest.Seq {
		l.last = &entry{blob: newest.blob, Position: newest.Position, Base: &newest}
	}
	return err
}

func (c *sessionCopy) Staged() (store.Log, error) {
	err := c.describe()
	return c.log.inOwnNumbers(), err
}

func (c *sessionCopy) Commit(summary []byte) error {
	defer c.Abort()
	l := c.log
	if err := c.describe(); err != nil {
		return err
	}
	if l.last != c.newest { // The last entry is a base, whose own object says where the log ends.
		l.last.Summary = summary
		if err := c.create(l.last, nil); err != nil {
			return err
		}
	}
	c.ended = true // Whatever the outcome, the head may name what was written.
	err := l.change(func(*head) {})
	switch {
	case errors.Is(err, store.ErrConflict) && c.reserved != 0:
		return store.ErrExists
	case err != nil:
		return l.doubt(err)
	case c.reserved == 0:
		// Or the next does.
		_ = errors.Join(l.sweep(l.head.Floor, slices.Clone(l.head.Snapshots)), c.removeOtherObjects())
	}
	return nil
}

func (c *sessionCopy) removeOtherObjects() error {
	objects, wanted := c.Objects(), slices.Sorted(slices.Values(c.plan.Objects))
	list, err := objects.List()
	var others []string
	for _, object := range list {
		if _, isWanted := slices.BinarySearch(wanted, object.Name); !isWanted {
			others = append(others, object.Name)
		}
	}
	return errors.Join(err, objects.Remove(others...))
}

// Abort need not succeed, since the next copy under the name removes what this one leaves.
func (c *sessionCopy) Abort() {
	if c.ended {
		return
	}
	c.ended = true
	_ = c.records.Wait()
	if l := c.log; c.reserved != 0 {
		_ = errors.Join(l.sweep(c.reserved, nil), l.sweepObjects(c.reserved))
	} else if l.Confirm() == nil {
		_ = l.removeUncommitted()
	}
}
