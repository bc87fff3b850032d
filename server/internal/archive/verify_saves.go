package archive

import (
	"context"
	"slices"

	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/state"
	"github.com/optstate/optstate/server/store"
)

// savesAudit is what a pass over the parts of a session without a rule found.
type savesAudit struct {
	// lost holds the entries of the saves that cannot be read.
	lost []uint64
	// newestLost says that the newest state is one of those. Fallback is then the save to go back to, or nil.
	newestLost bool
	fallback   *ledger.Save
	// needed holds the files of the saves that can be read. Damage elsewhere in one is no reason to move it.
	needed map[string]bool
	blocks parts.Audit
}

// checkValues reports whether a state can be read.
func (a *Archive) checkValues(d *audit, held *state.State) (bool, error) {
	damage, err := d.saves.blocks.Check(held.Values)
	for _, found := range damage {
		_ = d.collect(found) // It is damage.
	}
	if err != nil || len(damage) > 0 {
		return false, err
	}
	objects := a.Log().Objects()
	for _, part := range held.Values.Manifest.GetParts() {
		d.saves.needed[objects.Locate(part.GetName())] = true
	}
	return true, nil
}

// auditSaves reads every block of every kept save.
func (a *Archive) auditSaves(ctx context.Context, d *audit) error {
	if d.ledger.LastSave() == nil {
		return nil
	}
	d.saves.needed = map[string]bool{}
	if err := a.auditKeptSaves(ctx, d); err != nil {
		return err
	}
	newest, err := a.newestVersion(ctx, d)
	if err != nil {
		return err
	}
	defer newest.State.Release()
	whole, err := a.checkValues(d, newest.State)
	if whole || err != nil {
		return err
	}
	d.saves.newestLost = true
	for _, save := range slices.Concat(d.ledger.GetSaves(), newest.ancestors()) { // An ancestor is best.
		if !slices.Contains(d.saves.lost, save.GetSeq()) {
			d.saves.fallback = save
		}
	}
	return nil
}

func (a *Archive) auditKeptSaves(ctx context.Context, d *audit) error {
	var found *replica
	discard := func() {
		if found != nil {
			found.State.Release()
			found = nil
		}
	}
	defer discard()
	var from uint64
	for _, save := range d.ledger.GetSaves() {
		if save.GetSeq() > d.last { // It was committed while the audit began.
			break
		}
		s, readable := d.reaching(save.GetSeq())
		var err error
		if readable && found != nil && s.seq == from {
			err = a.replay(ctx, found, save.GetSeq(), watcher{})
		} else if readable {
			discard()
			from = s.seq
			found, err = a.replayFrom(ctx, s.seq, save.GetSeq(), watcher{})
		}
		if readable && err == nil {
			readable, err = a.checkValues(d, found.State)
		}
		if err != nil {
			return err
		}
		if !readable {
			d.saves.lost = append(d.saves.lost, save.GetSeq())
		}
	}
	if len(d.saves.lost) > 0 && len(d.damage) == 0 {
		d.damage = append(d.damage, a.inconsistent("the save in entry %d cannot be rebuilt", d.saves.lost[0]))
	}
	return nil
}

// newestVersion returns the loaded version, or else the newest that can be rebuilt. Its state must be released.
func (a *Archive) newestVersion(ctx context.Context, d *audit) (*Version, error) {
	for loaded := d.loaded; loaded != nil; loaded = a.latest() {
		if loaded.State.TryRetain() {
			return loaded, nil
		}
	}
	newest := d.sound[len(d.sound)-1]
	found, err := a.replayFrom(ctx, newest.seq, newest.lastSeq, watcher{})
	if err != nil {
		return nil, err
	}
	return &found.Version, nil
}

// rebuildFallback returns the save that a recovery goes back to, with the newest ledger.
func (a *Archive) rebuildFallback(ctx context.Context, d *audit) (*Version, error) {
	seq := d.saves.fallback.GetSeq()
	s, _ := d.reaching(seq)
	found, err := a.replayFrom(ctx, s.seq, seq, watcher{})
	if err != nil {
		return nil, err
	}
	found.Ledger = d.ledger.WithPastOf(found.Ledger)
	return &found.Version, nil
}

// movable returns the damage whose files nothing needs any longer.
func (d *audit) movable() []*store.DamageError {
	return slices.DeleteFunc(slices.Clone(d.damage), func(damage *store.DamageError) bool {
		return d.saves.needed[damage.File]
	})
}
