package registry

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/placement"
	"github.com/optstate/optstate/server/store"
)

const (
	summariesAtOnce = 16
	pageLife        = 5 * time.Second
)

// List returns up to limit sessions whose names have a prefix and come after a name, and the name to go on
// from if there are more. It loads only those whose last step a crash has left in doubt. Of those that
// only another node can describe, it gives the name and the node.
func (g *Registry) List(
	ctx context.Context, prefix, after string, limit int,
) (sessions []*pb.Session, next string, err error) {
	names, err := g.namesAfter(prefix, after)
	if err != nil {
		return nil, "", err
	}
	if len(names) > limit {
		next = names[limit-1]
		g.nextPages.Store(&laterNames{prefix: prefix, after: next, names: names[limit:], listed: time.Now()})
		names = names[:limit]
	}
	// An object store takes a while over each. Loading stays one at a time, for the sake of memory.
	summaries, errs := make([]*pb.Session, len(names)), make([]error, len(names))
	var looks errgroup.Group
	looks.SetLimit(summariesAtOnce)
	for i := 0; i < len(names) && ctx.Err() == nil; i++ {
		looks.Go(func() error {
			summaries[i], errs[i] = g.quickSummary(names[i])
			return nil
		})
	}
	_ = looks.Wait() // None fails.
	for i, name := range names {
		summary, err := summaries[i], errs[i]
		if summary == nil && err == nil {
			summary, err = g.loadedSummary(ctx, name)
		}
		elsewhere, isElsewhere := errors.AsType[*placement.ElsewhereError](err)
		switch {
		case ctx.Err() != nil:
			return nil, "", context.Cause(ctx)
		case errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrConflict) ||
			errors.Is(err, placement.ErrApart):
			return nil, "", err
		case errors.Is(err, store.ErrNotFound) || fault.Has(err, pb.Reason_REASON_SESSION_NOT_FOUND):
		case isElsewhere:
			sessions = append(sessions, &pb.Session{Name: name, Node: elsewhere.Node})
		case err != nil: // One session's trouble must not hide the others.
			sessions = append(sessions, &pb.Session{Name: name, Damage: err.Error()})
		default:
			sessions = append(sessions, g.placed(summary))
		}
	}
	return sessions, next, nil
}

// laterNames is what the latest page left over, so that a long listing reads the store's names only once.
type laterNames struct {
	prefix, after string
	names         []string
	listed        time.Time
}

func (g *Registry) namesAfter(prefix, after string) ([]string, error) {
	if later := g.nextPages.Swap(nil); later != nil && later.prefix == prefix && later.after == after &&
		time.Since(later.listed) < pageLife {
		return later.names, nil
	}
	names, err := g.Store.Names()
	return slices.DeleteFunc(names, func(name string) bool {
		return name <= after || !strings.HasPrefix(name, prefix) || fault.CheckName("session", name) != nil
	}), err
}

// quickSummary returns nil if only loading the session can tell.
func (g *Registry) quickSummary(name string) (*pb.Session, error) {
	if e := g.Loaded(name); e != nil && e.Run.Confirm() == nil {
		run := e.Run
		if summary := run.Summary(); summary != nil || run.Err() != nil {
			return summary, nil //nolint:nilerr // Loading reports why the run is out of service.
		}
	}
	summary, err := committer.StoredSummary(g.Store, name)
	if errors.Is(err, store.ErrNotFound) || errors.Is(err, store.ErrUnavailable) {
		return nil, err
	}
	return summary, nil
}

func (g *Registry) loadedSummary(ctx context.Context, name string) (*pb.Session, error) {
	e, err := g.Acquire(ctx, name)
	if err != nil {
		return nil, err
	}
	defer e.Release()
	described, err := e.Run.Describe(ctx)
	if summary := e.Run.Summary(); summary != nil {
		return summary, nil
	}
	return described, err
}

// Describe returns all of the session but its round.
func (e *Entry) Describe(ctx context.Context) (*pb.Session, error) {
	described, err := e.Run.Describe(ctx)
	return e.registry.placed(described), err
}

func (g *Registry) placed(session *pb.Session) *pb.Session {
	if g.Placement != nil && session != nil {
		session.Node = g.Placement.Owner(session.GetName())
	}
	return session
}
