package archive

import (
	"context"
	"io"
	"slices"

	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
	"github.com/optstate/optstate/server/internal/transfer"
	"github.com/optstate/optstate/server/store"
)

// Hold keeps everything that is stored from being removed, until release. It keeps nobody from reading.
func (a *Archive) Hold(ctx context.Context) (release func(), err error) {
	set := func(ctx context.Context, held bool) error {
		return a.withFiles(ctx, func() error {
			a.held = held
			return nil
		})
	}
	return func() { _ = set(context.Background(), false) }, set(ctx, true) // Once it is closed, nothing is removed.
}

// Send writes all that is stored up to a version, but for what an offer has. The files must have been held since
// before that version was the latest.
func (a *Archive) Send(ctx context.Context, w io.Writer, v *Version, summary, offer []byte) error {
	packs := usedBy(v.Ledger.GetSaves()).users
	err := transfer.Send(w, transfer.Source{
		Name: a.name, Log: a.Log(), Last: v.Seq, Summary: summary,
		Needs: func(object string) bool {
			pack := parts.PackOf(object)
			return pack == "" || packs[pack] > 0
		},
		Check: func(objects []string) error { return a.checkObjects(ctx, v, objects) },
	}, offer)
	return a.explain(err)
}

// checkObjects reads the blocks of the journal and of the saves that lie in some objects.
func (a *Archive) checkObjects(ctx context.Context, v *Version, objects []string) error {
	packs := map[string]bool{}
	for _, name := range objects {
		if pack := parts.PackOf(name); pack != "" {
			packs[pack] = true
		} else if _, err := store.ReadObject(a.Log().Objects(), name); err != nil {
			return err
		}
	}
	if err := a.checkListed(v); err != nil {
		return err
	}
	var blocks parts.Audit
	for _, save := range v.Ledger.GetSaves() {
		if !slices.ContainsFunc(save.GetPacks(), func(pack *storagev1.Pack) bool { return packs[pack.GetName()] }) {
			continue
		}
		if err := a.checkSave(ctx, save, &blocks); err != nil {
			return err
		}
	}
	return nil
}

// checkListed reports an object that a version needs and that is missing, since a backup would only leave it out.
func (a *Archive) checkListed(v *Version) error {
	missing := map[string]bool{}
	for _, block := range v.Ledger.Journal.Blocks() {
		if block.IsStored() {
			missing[block.Name()] = true
		}
	}
	for _, save := range v.Ledger.GetSaves() {
		for _, pack := range save.GetPacks() {
			missing[pack.GetName()] = true
		}
	}
	objects := a.Log().Objects()
	list, err := objects.List() // After the above, since a block may be stored meanwhile.
	if err != nil {
		return err
	}
	for _, object := range list {
		delete(missing, object.Name)
		delete(missing, parts.PackOf(object.Name))
	}
	for name := range missing {
		return &store.DamageError{File: objects.Locate(name), Offset: -1, Cause: "the file is missing"}
	}
	return nil
}

// checkSave needs no lock on the files, since they are held and a manifest takes little memory.
func (a *Archive) checkSave(ctx context.Context, save *ledger.Save, blocks *parts.Audit) error {
	found, err := a.rebuild(ctx, save.GetSeq())
	if err != nil {
		return err
	}
	defer found.State.Release()
	damage, err := blocks.Check(found.State.Values)
	if len(damage) > 0 {
		return damage[0]
	}
	return err
}
