package archive

import (
	"context"
	"slices"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/ledger"
	"github.com/optstate/optstate/server/internal/parts"
)

// The log of a session without a rule holds only manifests. Its ledger lists the saves that are kept, which pins
// their entries. So retention works by dropping saves from that list, and then collecting their parts.

const (
	// maxSaves bounds the list, which every snapshot and description of the session repeats.
	maxSaves = 1000
	// manifestShare is the part of the budget that the log may take beside the saves.
	manifestShare   = 16
	maxManifestsLog = 64 << 20
)

// logRetention returns what to keep of the log of a session without a rule.
func (r Retention) logRetention() Retention {
	return Retention{Bytes: min(r.Bytes/manifestShare, maxManifestsLog), Snapshots: defaultKeptSnapshots}
}

// ancestors returns the kept saves that led to the version, oldest first, and of each step only the last.
func (v *Version) ancestors() []*ledger.Save {
	spans := v.lineage()
	var found []*ledger.Save
	for _, save := range slices.Backward(v.Ledger.GetSaves()) {
		isWithin := func(span *storagev1.Span) bool { return within(span, save.GetSeq()) }
		if len(found) == 0 || save.GetStep() < found[len(found)-1].GetStep() && slices.ContainsFunc(spans, isWithin) {
			found = append(found, save)
		}
	}
	slices.Reverse(found)
	return found
}

func (v *Version) savedSteps() []*pb.StepRange {
	var ranges []*pb.StepRange
	for _, save := range v.ancestors() {
		step := save.GetStep()
		if n := len(ranges); n > 0 && ranges[n-1].GetLast()+1 == step {
			ranges[n-1].Last = step
		} else {
			ranges = append(ranges, &pb.StepRange{First: step, Last: step})
		}
	}
	return ranges
}

func (a *Archive) rebuildSave(ctx context.Context, latest *Version, step uint64) (*replica, error) {
	nearest := latest.State.Step
	for _, save := range latest.ancestors() {
		if save.GetStep() == step {
			return a.rebuild(ctx, save.GetSeq())
		}
		if distance(save.GetStep(), step) < distance(nearest, step) {
			nearest = save.GetStep()
		}
	}
	why := "was not saved, or is no longer kept"
	if step > latest.State.Step {
		why = "has not been reached"
	}
	return nil, notKept(nearest, "step %d of session %q %s; the nearest kept step is %d", step, a.name, why, nearest)
}

// packUse counts the saves that need each pack, and the bytes of those packs.
type packUse struct {
	users map[string]int
	bytes int64
}

func (u *packUse) add(save *ledger.Save, by int) {
	if u.users == nil {
		u.users = map[string]int{}
	}
	for _, pack := range save.GetPacks() {
		before := u.users[pack.GetName()]
		u.users[pack.GetName()] = before + by
		if before == 0 || before+by == 0 {
			u.bytes += int64(by) * int64(pack.GetBytes())
		}
	}
}

func usedBy(saves []*ledger.Save) packUse {
	var use packUse
	for _, save := range saves {
		use.add(save, 1)
	}
	return use
}

// SavesToDrop returns the entries of the saves that the version's retention does not cover. Those that a rewind or
// a later save of the same step has superseded go first. The rest are thinned, so that they lie close together near
// the present and further apart towards the start.
func (v *Version) SavesToDrop() (dropped []uint64) {
	retention, line := v.budget(), v.ancestors()
	exempt := v.exemptSaves(line)
	isExempt := func(save *ledger.Save) bool { return exempt[save.GetSeq()] }
	counted := slices.DeleteFunc(slices.Clone(v.Ledger.GetSaves()), isExempt)
	use := usedBy(counted)
	isOver := func() bool { return use.bytes > retention.Bytes || len(counted)-len(dropped) > maxSaves }
	drop := func(save *ledger.Save) {
		use.add(save, -1)
		dropped = append(dropped, save.GetSeq())
	}
	for i := 0; i < len(counted) && isOver(); i++ {
		if !slices.Contains(line, counted[i]) {
			drop(counted[i])
		}
	}
	for isOver() {
		step := func(i int) uint64 { return line[i].GetStep() }
		mayGo := func(i int) bool { return i < len(line)-retention.Snapshots && !isExempt(line[i]) }
		index := leastMissed(len(line), step, mayGo, step(len(line)-1))
		if index < 0 {
			break
		}
		drop(line[index])
		line = slices.Delete(line, index, index+1)
	}
	return dropped
}

// exemptSaves returns the entries of the saves that are kept beside the budget.
func (v *Version) exemptSaves(line []*ledger.Save) map[uint64]bool {
	exempt := map[uint64]bool{}
	for _, checkpoint := range v.Ledger.GetCheckpoints() {
		exempt[checkpoint.GetSeq()] = true
	}
	every := v.Ledger.GetSettings().GetRetention().GetKeepEvery()
	if every == 0 {
		return exempt
	}
	for i, save := range line { // A multiple that was not saved is stood in for by the next save.
		if i == 0 || line[i-1].GetStep()/every < save.GetStep()/every {
			exempt[save.GetSeq()] = true
		}
	}
	lastLeft := v.lastCheckpointLeftBehind()
	for _, save := range v.Ledger.GetSaves() {
		if save.GetSeq() <= lastLeft && save.GetStep()%every == 0 && !v.followsFrom(save.GetSeq()) {
			exempt[save.GetSeq()] = true
		}
	}
	return exempt
}

// collectParts removes the parts that no kept save needs. It needs the lock on the files, since whoever is rebuilding a
// state has not pinned its parts yet.
func (a *Archive) collectParts() error {
	if !a.latest().State.IsSaved() {
		return nil
	}
	return a.pool.Shelf.Collect(func() (parts.Kept, bool) {
		// In this order, a commit that was in doubt is either still so, or superseded in the version.
		inDoubt := a.InDoubt()
		latest := a.latest()
		last := latest.Ledger.LastSave().GetSeq()
		kept := parts.Kept{Packs: map[string]bool{}, Seq: latest.Seq, StateSeq: last, Busy: latest.Seq == last}
		for pack := range usedBy(latest.Ledger.GetSaves()).users {
			kept.Packs[pack] = true
		}
		return kept, !inDoubt
	})
}
