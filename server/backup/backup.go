// Package backup copies sessions from a running server into a store, and back, with their history, checkpoints,
// metrics and settings. A backup is an ordinary store, so a server can also be started on it.
package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/internal/transfer"
	"github.com/optstate/optstate/server/store"
)

// Options say how to treat an earlier backup of the same name.
type Options struct {
	// Full copies everything again, which repairs a backup that has been damaged.
	Full bool
	// Replace allows the backup to be that of another session, which had the name before.
	Replace bool
}

// Result describes a backup.
type Result struct {
	// Session is as a listing of the backup shows it.
	Session *client.Info
	// Copied is how many bytes were sent.
	Copied int64
}

// refusal has its own words, and matches one of the client's errors.
type refusal struct {
	kind    error
	message string
}

func (r refusal) Error() string { return r.message }
func (r refusal) Unwrap() error { return r.kind }

func refuse(kind error, format string, args ...any) error {
	return refusal{kind, fmt.Sprintf(format, args...)}
}

// Save backs a session up. It copies only what an earlier backup in the store lacks, and replaces that all or nothing.
func Save(ctx context.Context, from *client.Client, name string, to store.CopyStore, options Options) (*Result, error) {
	if err := fault.CheckName("session", name); err != nil {
		return nil, refuse(client.ErrInvalid, "%v", err)
	}
	offer, earlierID, err := readEarlier(to, name, options)
	if err != nil {
		return nil, err
	}
	var result *Result
	var refused error
	err = from.Handle(name).Backup(ctx, offer, func(r io.Reader) error {
		stream, err := transfer.Open(r)
		if err != nil {
			return err
		}
		result = &Result{Session: &client.Info{}}
		if err := proto.Unmarshal(stream.GetSummary(), result.Session); err != nil {
			return err
		}
		if earlierID != "" && earlierID != result.Session.GetId() && !options.Replace {
			refused = refuse(client.ErrExists, "the backup holds another session that was named %q; "+
				"back up to another place, or give --replace to lose that one", name)
			return nil
		}
		err = write(stream, to, name)
		result.Copied = stream.Bytes
		return err
	})
	if err := errors.Join(refused, err); err != nil {
		return nil, err
	}
	return result, nil
}

// readEarlier returns what the store's backup of a name holds, and its session's id, if there is one.
func readEarlier(in store.CopyStore, name string, options Options) (offer []byte, id string, err error) {
	log, through, err := in.Inspect(name)
	if errors.Is(err, store.ErrNotFound) {
		return nil, "", nil
	} else if err != nil {
		return nil, "", err
	}
	defer log.Close()
	if through == 0 {
		return nil, "", refuse(client.ErrExists,
			"the destination has a session %q that is no backup, or that a server "+
				"has gone on with; back up to another place, or delete it there", name)
	}
	summary, _ := committer.StoredSummary(in, name) // A damaged backup may be replaced.
	if !options.Full && log.Tail() == (store.Tail{}) {
		offer, err = transfer.Offer(log, through)
	}
	return offer, summary.GetId(), err
}

func write(stream *transfer.Stream, to store.CopyStore, name string) error {
	plan := stream.Plan()
	plan.Backup = true
	staged, err := to.BeginCopy(name, plan)
	if err != nil {
		return err
	}
	defer staged.Abort()
	if err := stream.CopyTo(staged); err != nil {
		return err
	}
	return staged.Commit(stream.GetSummary())
}

// Restore starts a session on a server from its backup, under the name as. It fails if that name is taken.
func Restore(
	ctx context.Context, from store.CopyStore, name string, to *client.Client, as string,
) (*client.Info, error) {
	log, through, err := inspect(from, name)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	if through == 0 {
		through = log.Last()
	}
	failure := log.Tail().Damage
	var info *client.Info
	if failure == nil {
		info, err = to.Restore(ctx, as, func(w io.Writer) error {
			failure = transfer.Send(w, transfer.Source{Name: name, Log: log, Last: through}, nil)
			return failure
		})
	}
	if damage, ok := errors.AsType[*store.DamageError](failure); ok {
		return nil, refuse(client.ErrDamaged, "the backup of session %q is damaged, and was not restored: %v", name,
			damage)
	}
	return info, err
}

func inspect(in store.CopyStore, name string) (store.Log, uint64, error) {
	if err := fault.CheckName("session", name); err != nil {
		return nil, 0, refuse(client.ErrInvalid, "%v", err)
	}
	log, through, err := in.Inspect(name)
	if errors.Is(err, store.ErrNotFound) {
		return nil, 0, refuse(client.ErrNotFound, "there is no session %q there", name)
	} else if damage, ok := errors.AsType[*store.DamageError](err); ok {
		return nil, 0, refuse(client.ErrDamaged, "session %q is damaged: %v", name, damage)
	}
	return log, through, err
}

// verifyTries allows for an owner that prunes what is being read.
const verifyTries = 3

// Verify checks a session in a store as a server would. It changes nothing, and takes the session from nobody.
func Verify(ctx context.Context, in store.CopyStore, name string) (*client.Verification, error) {
	for range verifyTries {
		report, before, err := verifyOnce(ctx, in, name)
		if err != nil || len(report.GetProblems()) == 0 {
			return report, err
		}
		log, _, err := inspect(in, name)
		if err != nil {
			return nil, err
		}
		unchanged := slices.Equal(before, log.Snapshots())
		if err := log.Close(); unchanged || err != nil {
			return report, err
		}
	}
	return nil, refuse(client.ErrUnavailable,
		"session %q keeps changing while it is read; verify it through its server, with --server", name)
}

func verifyOnce(ctx context.Context, in store.CopyStore, name string) (*client.Verification, []store.Snapshot, error) {
	log, _, err := inspect(in, name)
	if err != nil {
		return nil, nil, err
	}
	defer log.Close()
	pool := &state.Pool{Admit: func(int64) error { return nil }}
	defer pool.Advance(nil, nil) // That gives back its spare memory.
	report, err := committer.Verify(ctx, name, log, pool, committer.Options{Logger: slog.New(slog.DiscardHandler)})
	return report, log.Snapshots(), err
}
