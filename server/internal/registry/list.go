package registry

import (
	"context"
	"errors"
	"slices"
	"strings"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/history"
	"github.com/optstate/optstate/server/store"
)

// List returns up to limit sessions whose names have a prefix and come after a name, and the name to go on
// from if there are more. It loads only those whose last step a crash has left in doubt.
func (g *Registry) List(ctx context.Context, prefix, after string, limit int) (sessions []*pb.Session, next string, err error) {
	names, err := g.Store.Names()
	if err != nil {
		return nil, "", err
	}
	names = slices.DeleteFunc(names, func(name string) bool {
		return name <= after || !strings.HasPrefix(name, prefix) || fault.CheckName("session", name) != nil
	})
	if len(names) > limit {
		names, next = names[:limit], names[limit-1]
	}
	for _, name := range names {
		summary, err := g.summary(ctx, name)
		switch {
		case ctx.Err() != nil:
			return nil, "", context.Cause(ctx)
		case errors.Is(err, store.ErrNotFound) || fault.Has(err, pb.Reason_REASON_SESSION_NOT_FOUND):
		case err != nil: // One session's trouble must not hide the others.
			sessions = append(sessions, &pb.Session{Name: name, Damage: err.Error()})
		default:
			sessions = append(sessions, summary)
		}
	}
	return sessions, next, nil
}

func (g *Registry) summary(ctx context.Context, name string) (*pb.Session, error) {
	var run *history.Run
	g.mu.Lock()
	if e := g.entries[name]; e != nil && e.seized == nil {
		run = e.Run
	}
	g.mu.Unlock()
	if run != nil {
		if summary := run.Summary(); summary != nil {
			return summary, nil
		}
	}
	if run == nil || run.Err() == nil {
		if summary, err := history.StoredSummary(g.Store, name); summary != nil || errors.Is(err, store.ErrNotFound) {
			return summary, err
		}
	}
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
