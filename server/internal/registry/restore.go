package registry

import (
	"context"
	"errors"

	"github.com/optstate/optstate/server/internal/committer"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/transfer"
	"github.com/optstate/optstate/server/store"
)

// Restore stores a new session from the stream of a backup. The name stays free for others until the stream has been
// verified.
func (g *Registry) Restore(
	ctx context.Context, name string, request *ledger.Request, from *transfer.Stream,
) (*Entry, error) {
	entry, err := g.restore(ctx, name, request, from)
	if errors.Is(err, store.ErrExists) {
		return nil, Exists(name)
	}
	return entry, err
}

func (g *Registry) restore(
	ctx context.Context, name string, request *ledger.Request, from *transfer.Stream,
) (*Entry, error) {
	copies, canCopy := g.Store.(store.CopyStore)
	plan := from.Plan()
	if !canCopy {
		return nil, fault.Invalid("this server's store cannot take in a backup; import an export instead")
	} else if !from.IsWhole() {
		return nil, fault.Invalid("the stream holds only what is new since a backup, and a restore needs all")
	}
	plan.Snapshots[len(plan.Snapshots)-1].Through++ // For the record that starts a timeline.
	to, err := copies.BeginCopy(name, plan)
	if err != nil {
		return nil, err
	}
	defer to.Abort()
	if err := from.CopyTo(to); err != nil {
		return nil, err
	}
	checking := g.NewMemory()
	summary, err := committer.FinishRestore(ctx, name, to, request, checking.Pool, g.Options.Options)
	checking.Advance(nil, nil) // That gives back its spare memory.
	checking.Close()
	if err != nil {
		return nil, err
	}

	e, err := g.lookUp(ctx, name)
	if err != nil {
		return nil, err
	}
	if e.Run != nil {
		g.mu.Unlock()
		return nil, store.ErrExists
	}
	memory, committed := g.NewMemory(), false
	err = g.start(ctx, e, memory, func() (*committer.Session, error) {
		if err := to.Commit(summary); err != nil {
			return nil, err
		}
		committed = true
		return committer.Open(name, memory.Pool, g.Options.Options)
	})
	if err == nil {
		return e, nil
	}
	memory.Close()
	if committed {
		return nil, errors.Join(store.ErrUnknown, errors.New(err.Error()))
	}
	return nil, err
}
