package registry

import (
	"context"
	"errors"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// Delete removes a session. If id is set, it must be the session's.
func (g *Registry) Delete(ctx context.Context, name, id string) error {
	_, release, err := g.Hold(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	e, err := g.lookUp(ctx, name)
	if err != nil {
		return err
	}
	g.whileReserved(e, func() bool {
		if e.Run != nil {
			err = e.Run.Confirm()
			switch {
			case errors.Is(err, store.ErrConflict):
				g.unload(e)
			case err != nil:
				return true
			case isAnother(e.Run, id):
				err = store.ErrNotFound
				return true
			default:
				// Its files are going.
				_ = e.close(fault.New(pb.Reason_REASON_SESSION_NOT_FOUND, "session %q was deleted", name),
					e.Run.Discard)
				err = e.Run.Delete()
				return false
			}
		}
		err = g.deleteUnopened(name, id)
		return false
	})
	if errors.Is(err, store.ErrNotFound) {
		return NotFound(name)
	}
	return err
}

func (g *Registry) deleteUnopened(name, id string) error {
	if id == "" {
		return g.Store.Delete(name)
	}
	run, err := committer.Open(name, &state.Pool{}, g.Options.Options)
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrConflict) {
		return err
	} else if err != nil {
		return g.Store.Delete(name)
	}
	another := isAnother(run, id)
	_ = run.Discard(nil) // It was only read.
	if another {
		return store.ErrNotFound
	}
	return run.Delete()
}

// isAnother reports whether a run is known to have another id. That of a damaged session may not be.
func isAnother(run *committer.Session, id string) bool {
	if id == "" {
		return false
	}
	found := run.ID()
	return found != "" && found != id
}
