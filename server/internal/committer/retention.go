package committer

import (
	"cmp"
	"context"
	"errors"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/archive"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	roundsettings "github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/store"
)

const (
	// A snapshot is due after this many records, or after a log of this many states or of a quarter of the
	// retention, whichever is larger. So snapshots add at most a quarter to what is written.
	defaultSnapshotRecords = 4096
	snapshotStates         = 4
	maxSnapshotInterval    = 256 << 20
	minSnapshotInterval    = 64 << 10
	// recordPadding is what a record takes on average beyond its contents, since it fills whole blocks.
	recordPadding = 2 << 10
	// smallLog is too little to be worth a file or a snapshot of its own.
	smallLog = 4 << 20
)

// backlog is the log since the last snapshot.
type backlog struct {
	archive.Backlog
	// splitAt is how large it was when the log last began a new file.
	splitAt int64
	// oneSnapshot says that the session has no other snapshot that it could give up to make room on a full disk.
	oneSnapshot bool
	// journalUnsaved says that no snapshot has all of the journal, which came from a log of format 1.
	journalUnsaved bool
}

func (s *Session) resetBacklog(to archive.Backlog) {
	s.backlog = backlog{Backlog: to, oneSnapshot: len(s.archive.Log().Snapshots()) == 1}
}

// snapshotIsDue needs the turn.
func (s *Session) snapshotIsDue(view *View) bool {
	if view.Ledger.GetUnsaved() || s.snapshotting.Load() {
		return false
	}
	retention := view.Retention()
	interval := min(retention.Bytes/4, maxSnapshotInterval)
	if s.backlog.oneSnapshot {
		interval = min(interval, smallLog)
	}
	dueBytes := cmp.Or(s.options.SnapshotBytes, max(interval, snapshotStates*retention.StateBytes, minSnapshotInterval))
	dueRecords := cmp.Or(s.options.SnapshotRecords, defaultSnapshotRecords)
	if view.State.IsSaved() {
		dueRecords = min(dueRecords, savesPerSnapshot)
	}
	if view.Ledger.Unfinished() { // Once its log is pruned, a snapshot is of use only if it ends an iteration.
		dueBytes, dueRecords = 2*dueBytes, 2*dueRecords
	}
	return s.backlog.Records >= dueRecords || s.backlog.Bytes+int64(s.backlog.Records)*recordPadding >= dueBytes
}

// announceSnapshot publishes a view of which a snapshot will be written, and retains its state for that.
func (s *Session) announceSnapshot(view *View) {
	view.StateSeq = view.Seq
	view.State.Retain()
	s.publish(view)
	s.backlog = backlog{}
	s.archive.Log().Split()
}

// publishWithSnapshot publishes a view, then writes its snapshot and prunes in the background.
func (s *Session) publishWithSnapshot(view *View) {
	s.announceSnapshot(view)
	s.snapshotting.Store(true)
	s.background.Go(func() {
		stepping := func() bool { return s.view.Load().State == view.State && s.contest.isStepping() }
		if err := s.archive.WriteSnapshot(&view.Version, stepping); err != nil {
			s.options.Logger.Warn("a snapshot failed; the log still holds every step", "error", err)
		}
		s.snapshotting.Store(false)
		s.prune()
	})
}

// pruneInBackground needs the turn.
func (s *Session) pruneInBackground() { s.background.Go(s.prune) }

func (s *Session) prune() {
	if s.inDoubt.Load() {
		return
	}
	if err := s.archive.Prune(context.Background(), s.view.Load().Retention()); err != nil {
		s.options.Logger.Warn("could not prune old history", "error", err)
	}
}

// splitLogAtCheckpoint lets the records after a checkpoint be pruned apart from those that rebuild it. On a full disk,
// that makes the room for its snapshot.
func (s *Session) splitLogAtCheckpoint(view *View) {
	if s.backlog.Bytes-s.backlog.splitAt >= max(view.Retention().StateBytes, smallLog) {
		s.backlog.splitAt = s.backlog.Bytes
		s.archive.Log().Split()
	}
}

// Update changes the retention and the rounds as a request says. It returns once the history that the retention does
// not cover is gone.
func (s *Session) Update(ctx context.Context, request *ledger.Request, update *pb.UpdateSessionRequest) error {
	retention := update.GetRetention()
	_, err := s.change(ctx, request, func(c *change) error {
		view, note, err := c.takeTurn()
		if err != nil {
			return err
		}
		settings := proto.CloneOf(view.Ledger.GetSettings())
		proto.Merge(settings, &pb.Settings{Retention: retention})
		settings.Rounds, err = roundsettings.Update(s.name, settings.GetRounds(), update)
		if err != nil {
			return err
		}
		note.Settings, err = ledger.CheckSettings(settings, view.State.Rule)
		if err != nil {
			return err
		}
		if err := c.appendNote(note, retention != nil); err != nil || retention == nil {
			return err
		}
		return c.applyRetention(retention.Bytes != nil)
	})
	return err
}

// applyRetention prunes while steps go on. Snapshots were spaced for the earlier budget, so the log that the last two
// keep may be far over a new one. It is then replaced by a snapshot of the current state.
func (c *change) applyRetention(newBudget bool) error {
	c.Wait()
	c.releaseTurn()
	view := c.view.Load()
	retention := view.Retention()
	isOversized := func() bool { return c.archive.LogBytes() > max(retention.Bytes, retention.StateBytes, smallLog/4) }
	compact := newBudget && view.Ledger.GetSettings().GetRetention().GetSnapshots() <= 1 && isOversized()
	if compact {
		retention.Snapshots = 1
	}
	before := c.archive.StoredBytes()
	prune := func() error {
		defer c.archive.Log().DropSpares()
		return c.archive.Prune(c.ctx, retention)
	}
	err := prune()
	if compact && isOversized() && (err == nil || errors.Is(err, store.ErrFull)) {
		err = c.snapshotNow()
		if err == nil {
			err = prune()
		}
	}
	if errors.Is(err, store.ErrFull) {
		return fault.New(pb.Reason_REASON_DISK_FULL,
			"session %q has its new retention, and went from %s to %s, but the disk needs room for a snapshot "+
				"of %s before the rest can go; free that much, as by deleting a checkpoint or a session, "+
				"and set the retention again",
			c.name, humanize.IBytes(before), humanize.IBytes(c.archive.StoredBytes()),
			humanize.IBytes(uint64(retention.StateBytes)))
	}
	return err
}

// snapshotNow writes a snapshot after which all of the log so far can be pruned.
func (c *change) snapshotNow() error {
	defer c.releaseTurn()
	view, _, err := c.takeTurn()
	if err != nil {
		return err
	}
	c.Wait()
	if c.backlog.Records == 0 { // A step has just made one.
		return nil
	}
	view = new(*view)
	c.announceSnapshot(view)
	if err := c.archive.WriteSnapshot(&view.Version, nil); err != nil {
		return err
	}
	return c.appendNote(&ledger.Note{}, false) // The file that holds the last entry is never pruned.
}
