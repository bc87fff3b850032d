package committer

import (
	"context"
	"io"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// Backup writes all that the session has stored, but for what an offer has. Changes go on meanwhile, and pruning waits.
func (s *Session) Backup(ctx context.Context, w io.Writer, offer []byte) error {
	if err := s.copying.Acquire(ctx); err != nil {
		return err
	}
	defer s.copying.Release()
	if err := s.saveForBackup(ctx); err != nil {
		return err
	}
	release, err := s.archive.Hold(ctx)
	if err != nil {
		return err
	}
	defer s.pruneAfterBackup()
	defer release()
	view, err := s.View(ctx)
	if err != nil {
		return err
	}
	summary := s.summarize(&view.Version)
	summary.Position.Step = view.StoredStep
	encoded, err := proto.Marshal(summary)
	if err != nil {
		return err
	}
	paced := &yieldingWriter{Writer: w, session: s, seen: view, resumed: time.Now()}
	err = s.archive.Send(ctx, paced, &view.Version, encoded, offer)
	if failure := s.Err(); err != nil && failure != nil { // Its files may have gone with it.
		return failure
	}
	return err
}

// saveForBackup stores the last whole state if checkpoint durability has kept it only in memory.
func (s *Session) saveForBackup(ctx context.Context) error {
	view, err := s.View(ctx)
	if err != nil || view.LastWhole().GetSeq() != 0 {
		return err
	}
	_, err = s.change(ctx, &ledger.Request{}, func(c *change) error {
		view, _, err := c.takeTurn()
		if err != nil || view.LastWhole().GetSeq() != 0 {
			return err
		}
		return c.saveWholeWhileStepping(view, &ledger.Note{})
	})
	return err
}

// pruneAfterBackup catches up before the next backup can begin.
func (s *Session) pruneAfterBackup() {
	view := s.view.Load()
	if view == nil || s.Err() != nil || s.inDoubt.Load() {
		return
	}
	if err := s.archive.Prune(context.Background(), view.Retention()); err != nil && s.Err() == nil {
		s.options.Logger.Warn("could not prune old history", "error", err)
	}
}

const (
	// While a session is being changed, its backup rests this many times as long as it works, in turns of about
	// backupTurn. That leaves most of the disk and the cores to the steps.
	backupRest = 2
	backupTurn = time.Millisecond
	maxRest    = 50 * time.Millisecond
	// idleAfter is how long after its last change a session counts as busy.
	idleAfter = time.Second
)

type yieldingWriter struct {
	io.Writer
	session *Session
	// seen is the latest view, since changed. resumed is when the last rest ended.
	seen             *View
	changed, resumed time.Time
}

func (w *yieldingWriter) Write(p []byte) (int, error) {
	if view := w.session.view.Load(); view != w.seen {
		w.seen, w.changed = view, time.Now()
	}
	if worked := time.Since(w.resumed); worked >= backupTurn {
		if time.Since(w.changed) < idleAfter {
			time.Sleep(min(backupRest*worked, maxRest))
		}
		w.resumed = time.Now()
	}
	return w.Writer.Write(p)
}

// Verify checks a log that no session has open, and writes nothing.
func Verify(
	ctx context.Context, name string, log store.Log, pool *state.Pool, options Options,
) (*pb.VerifySessionResponse, error) {
	return newSession(name, log, pool, options).archive.Verify(ctx)
}

// FinishRestore verifies a copy that has all of its plan but the last entry, and writes that. It starts a timeline, so
// that no client of the original takes the restored session for its own. It returns the summary to commit with.
func FinishRestore(
	ctx context.Context, name string, to store.Copy, request *ledger.Request, pool *state.Pool, options Options,
) ([]byte, error) {
	staged, err := to.Staged()
	if err != nil {
		return nil, err
	}
	s := newSession(name, staged, pool, options)
	report, err := s.archive.Verify(ctx)
	if err != nil {
		return nil, err
	} else if problems := report.GetProblems(); len(problems) > 0 {
		return nil, fault.New(pb.Reason_REASON_DAMAGED,
			"the backup of session %q is damaged, and was not restored: %s; `optstate verify --data` on it says more",
			name, problems[0])
	}
	found, err := s.archive.Load()
	if err != nil {
		return nil, err
	}
	defer found.State.Release()
	if _, err := ledger.CheckSettings(found.Ledger.GetSettings(), found.State.Rule); err != nil {
		return nil, err
	}
	note := found.Ledger.NewNote(found.State.Step)
	ledger.ReplaceState(note, "restore from a backup", nil)
	note.Requests, note.Unsaved = []*ledger.Request{request}, new(false)
	found.Ledger = found.Ledger.After(note)
	summary := s.storedSummary(&found.Version)
	encoded, err := proto.Marshal(note)
	if err != nil {
		return nil, err
	}
	record, err := to.Append(found.Seq + 1)
	if err != nil {
		return nil, err
	}
	return summary, record.Commit(encoded, summary)
}
