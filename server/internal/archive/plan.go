package archive

import (
	"iter"
	"maps"
	"math"
	"slices"

	"github.com/optstate/optstate/server/store"
)

// plan is what to keep of a session. From the snapshot at the floor on, that is every entry. Below it, it is the
// pinned states, those that keep_every asks for, and as many others as the budget has room for.
type plan struct {
	retention Retention
	latest    *Version
	floor     uint64
	// room is what the budget leaves for states below the floor.
	room int64

	snapshots []store.Snapshot
	stretches []stretch
	// fixed holds the entries that stay whatever the budget.
	fixed map[uint64]bool
}

func (a *Archive) plan(latest *Version, retention Retention) *plan {
	p := &plan{retention: retention, latest: latest}
	p.survey(a)
	p.placeFloor()
	return p
}

// survey reads which snapshots there are.
func (p *plan) survey(a *Archive) {
	// A base that is being committed is not in the ledger yet, nor is the checkpoint that comes with it.
	p.snapshots = slices.DeleteFunc(a.Log().Snapshots(), func(s store.Snapshot) bool { return s.Seq > p.latest.Seq })
	p.stretches = a.stretches(p.latest)
	p.fixed = map[uint64]bool{}
	for _, seq := range p.latest.Ledger.Pins() {
		p.fixed[seq] = true
	}
	if p.retention.Every > 0 {
		p.fixMultiples()
	}
}

// fixMultiples keeps the first state from each multiple on, which is the multiple's own if that could be had.
func (p *plan) fixMultiples() {
	every := p.retention.Every
	firsts := map[uint64]stretch{}
	onLineage := map[uint64]bool{}
	for _, s := range p.stretches {
		onLineage[s.seq] = true
		if first, has := firsts[s.step/every]; !has || first.step == s.step {
			firsts[s.step/every] = s
		}
	}
	for _, s := range firsts {
		p.fixed[s.seq] = true
	}
	lastLeft := p.latest.lastCheckpointLeftBehind()
	for _, s := range p.snapshots {
		if !onLineage[s.Seq] && s.Seq <= lastLeft && s.Step%every == 0 {
			p.fixed[s.Seq] = true
		}
	}
}

// lastCheckpointLeftBehind returns the newest entry that has a checkpoint and did not lead to the version, or 0. Up to
// there, a rewind can still be undone, so the states that keep_every asked for stay.
func (v *Version) lastCheckpointLeftBehind() uint64 {
	var last uint64
	for _, checkpoint := range v.Ledger.GetCheckpoints() {
		if seq := checkpoint.GetSeq(); seq > last && !v.followsFrom(seq) {
			last = seq
		}
	}
	return last
}

// charge returns how much of the budget a snapshot takes, without its log.
func (p *plan) charge(s store.Snapshot) int64 {
	if p.fixed[s.Seq] {
		return 0
	}
	return s.Bytes
}

// placeFloor keeps as much log as fits beside the older states, which may take up to half of the budget.
func (p *plan) placeFloor() {
	// older[i] is what the states before snapshot i could use.
	older := make([]int64, len(p.snapshots)+1)
	var largest int64
	for i, s := range p.snapshots {
		older[i+1], largest = older[i]+p.charge(s), max(largest, s.Bytes)
	}
	reserve := min(p.retention.Bytes/2, int64(p.retention.Thinned)*largest)
	var dense int64
	for i, s := range slices.Backward(p.snapshots) {
		dense += p.charge(s) + s.LogBytes
		if len(p.snapshots)-i > p.retention.Snapshots && dense+min(older[i], reserve) > p.retention.Bytes {
			break
		}
		p.floor, p.room = s.Seq, p.retention.Bytes-dense
	}
	// The latest log may pass the budget for a moment, as when a snapshot is slow. That must not cost the whole past.
	p.room = max(p.room, p.retention.Bytes/4)
}

// frees reports whether there is anything to remove.
func (p *plan) frees() bool {
	keep := p.keep(false)
	return slices.ContainsFunc(p.snapshots, func(s store.Snapshot) bool {
		_, kept := slices.BinarySearch(keep, s.Seq)
		return s.Seq < p.floor && (s.LogBytes > 0 || !kept)
	})
}

func (p *plan) pinsBelowFloor() []uint64 {
	return slices.DeleteFunc(p.latest.Ledger.Pins(), func(seq uint64) bool { return seq >= p.floor })
}

// multiplesIn yields the steps that keep_every asks for, and that only the records of a stretch below the floor give.
func (p *plan) multiplesIn(index int) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		s, every := p.stretches[index], p.retention.Every
		if every == 0 || s.seq >= p.floor || s.lastSeq == s.seq {
			return
		}
		end := s.lastStep + 1
		if index+1 < len(p.stretches) {
			end = min(end, p.stretches[index+1].step) // The later stretch has the last word on a shared step.
		}
		for step := s.step; step < end; step++ {
			if step%every == 0 && !yield(step) {
				return
			}
		}
	}
}

// keep returns the entries below the floor that must stay rebuildable, in order. While snapshots are unwritten, that
// includes the records that lead to them.
func (p *plan) keep(unwritten bool) []uint64 {
	keep := slices.AppendSeq(p.thinned(), maps.Keys(p.fixed))
	for i, s := range p.stretches {
		for range p.multiplesIn(i) {
			if unwritten {
				keep = append(keep, min(s.lastSeq, p.floor-1))
			}
			break
		}
	}
	slices.Sort(keep)
	return slices.DeleteFunc(slices.Compact(keep), func(seq uint64) bool { return seq >= p.floor })
}

// thinned returns the snapshots below the floor that the budget has room for.
func (p *plan) thinned() []uint64 {
	optional := map[uint64]int64{}
	var bytes int64
	for _, s := range p.snapshots {
		if s.Seq < p.floor && !p.fixed[s.Seq] {
			optional[s.Seq] = s.Bytes
			bytes += s.Bytes
		}
	}
	// The first to go are the states that a rewind left behind, or that a later one of the same step supersedes.
	var line []stretch
	unreachable := maps.Clone(optional)
	for i, s := range p.stretches {
		if i+1 == len(p.stretches) || p.stretches[i+1].step > s.step {
			line = append(line, s)
			delete(unreachable, s.seq)
		}
	}
	first := slices.Sorted(maps.Keys(unreachable))
	for len(optional) > 0 && (bytes > p.room || len(optional) > p.retention.Thinned) {
		var drop uint64
		if len(first) > 0 {
			drop, first = first[0], first[1:]
		} else {
			step := func(i int) uint64 { return line[i].step }
			mayGo := func(i int) bool { return optional[line[i].seq] > 0 }
			i := leastMissed(len(line), step, mayGo, p.latest.State.Step)
			if i < 0 {
				break
			}
			drop = line[i].seq
			line = slices.Delete(line, i, i+1)
		}
		bytes -= optional[drop]
		delete(optional, drop)
	}
	return slices.Collect(maps.Keys(optional))
}

// leastMissed chooses which of some states to give up, so that those which stay are close together near the present
// and further apart towards the start. It weighs the gap that a state would leave against the square root of its age,
// and the oldest goes last. The steps ascend. It returns -1 if none may go.
func leastMissed(count int, step func(int) uint64, mayGo func(int) bool, now uint64) int {
	chosen, least := -1, math.Inf(1)
	for i := count - 1; i >= 0; i-- {
		if !mayGo(i) {
			continue
		}
		missed, next := math.MaxFloat64, now
		if i+1 < count {
			next = step(i + 1)
		}
		if i > 0 {
			missed = float64(next-step(i-1)) / math.Sqrt(float64(now-step(i)+1))
		}
		if missed < least {
			chosen, least = i, missed
		}
	}
	return chosen
}
