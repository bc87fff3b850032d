package crashtest

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/server/internal/vfs/simdisk"
	"github.com/optstate/optstate/server/store"
)

var long = os.Getenv("OPTSTATE_LONG") != ""

// smallSize makes a record of two blocks.
const smallSize = 600

// trial is one run of the workload, with a fault at one operation and more soon after.
type trial struct {
	Seed      uint64
	Size      int
	Operation int
	Fault     simdisk.Fault
	PowerLoss bool
	SkipSync  string
	Workload  func(size int) []action
}

// execution is a trial in progress.
type execution struct {
	trial
	disk   *simdisk.Disk
	random *rand.Rand
	p      process
	// known is what has been acknowledged or served. doubt is what the request in flight would make of it.
	known, doubt model
	// timelines holds the last timeline that was seen for each session.
	timelines map[string]string
	crashes   int
}

func (t trial) run() (*execution, error) {
	e := &execution{trial: t, disk: simdisk.New(t.Seed<<32 + uint64(t.Operation)), known: model{}, timelines: map[string]string{}}
	e.random = rand.New(rand.NewPCG(t.Seed, uint64(t.Operation)<<8+uint64(t.Fault)))
	e.disk.SkipSync = t.SkipSync
	e.disk.Plan(t.Operation, t.Fault)
	err := e.recover()
	sinceFault := 0
	for i, a := range t.Workload(t.Size) {
		// What a fault leaves behind shows within a few requests.
		if t.Operation > 0 && (e.crashes > 0 || !e.disk.Pending()) {
			sinceFault++
		}
		if err != nil || sinceFault > 4 {
			break
		}
		if err = e.perform(a, uint64(i+1)); err != nil {
			err = fmt.Errorf("%s (request %d): %w", a.name, i+1, err)
		}
	}
	if err == nil {
		err = e.finish()
	}
	e.kill()
	return e, err
}

// perform repeats a request until it is acknowledged.
func (e *execution) perform(a action, number uint64) error {
	before := e.known
	for applied, tries := false, 0; tries < 10; tries++ {
		after := e.known
		if !applied {
			before = e.known
			after = a.effect(before, number)
		}
		pending := e.disk.Pending()
		err := a.do(e.p, before, request(number))
		struck := pending && !e.disk.Pending()
		switch {
		case err == nil:
			e.known, e.doubt = after, nil
		case !struck && !e.disk.Halted():
			return err
		case e.disk.Halted() || errors.Is(err, store.ErrUnknown):
			e.doubt = after
		}
		if err == nil && !e.disk.Halted() {
			e.noteTimelines()
		}
		if e.disk.Halted() || struck && e.random.IntN(3) == 0 {
			doubted := e.doubt
			if err := e.recover(); err != nil {
				return err
			}
			applied = doubted != nil && !e.known.equal(before.crashed()) && !e.known.equal(before) || applied
		}
		if err == nil {
			return nil
		}
	}
	return errors.New("the request keeps failing")
}

func (e *execution) noteTimelines() {
	for name, r := range e.known {
		if r.saved > 0 {
			described, _ := e.p.describe(name)
			e.timelines[name] = described.GetPosition().GetTimeline()
		}
	}
}

func (e *execution) kill() {
	e.disk.Halt()
	if e.p.Registry != nil {
		_ = e.p.Close() // Nothing of this reaches the disk.
	}
	e.p = process{}
}

// recover restarts the process until it has served what it recovered. The first crash is the trial's own, and
// may be followed by a power loss: during recovery, right after it, or a few requests later.
func (e *execution) recover() error {
	for first := e.p.Registry == nil && e.disk.Changes() == 0; ; first = false {
		if !first {
			e.kill()
			e.disk.Restart(e.PowerLoss || e.crashes > 0)
			if e.crashes++; e.crashes == 1 && e.Operation > 0 {
				e.disk.Plan(1+e.random.IntN(24), simdisk.Halt)
			}
		}
		var seen model
		var err error
		pending := e.disk.Pending()
		if e.p, err = boot(e.disk); err == nil {
			seen, err = e.p.observe()
		}
		if e.disk.Halted() || err != nil && pending && !e.disk.Pending() {
			continue
		} else if err != nil {
			return fmt.Errorf("recovery: %w", err)
		}
		if err := e.accept(seen); err != nil || e.crashes != 1 || e.Operation == 0 || e.random.IntN(3) > 0 {
			return err
		}
	}
}

// accept checks what a recovery served, which from then on counts as acknowledged.
func (e *execution) accept(seen model) error {
	// A rewind first saves the state that it leaves, so unsaved steps may have survived.
	candidates := []model{e.known.crashed(), e.known.each(run.save)}
	if e.doubt != nil {
		candidates = append(candidates, e.doubt.crashed())
	}
	i := slices.IndexFunc(candidates, seen.equal)
	if i < 0 {
		return fmt.Errorf("recovered %v, with %v acknowledged and %v in doubt", seen.steps(), e.known.steps(), e.doubt.steps())
	}
	for name, r := range candidates[i] {
		if had, existed := e.known[name]; existed && had.saved > 0 && !had.now().equal(r.now()) {
			if described, _ := e.p.describe(name); described.GetPosition().GetTimeline() == e.timelines[name] {
				return fmt.Errorf("%s lost steps, but kept its timeline", name)
			}
		}
	}
	e.known, e.doubt = candidates[i], nil
	e.noteTimelines()
	return nil
}

// finish cuts the power twice more: at once, and after a clean stop, which must leave no record unsealed.
func (e *execution) finish() error {
	e.disk.Plan(0, 0)
	e.crashes++
	if e.Operation > 0 && e.random.IntN(4) > 0 {
		e.Operation = 0
		if err := e.recover(); err != nil {
			return err
		}
	}
	if err := e.p.Close(); err != nil {
		return err
	}
	e.disk.Restart(true)
	var err error
	if e.p, err = boot(e.disk); err != nil {
		return err
	}
	if seen, err := e.sealed(); err != nil {
		return err
	} else if !seen.equal(e.known) {
		return fmt.Errorf("a clean stop at %v came back as %v", e.known.steps(), seen.steps())
	}
	return e.p.checkHistory(e.known)
}

func (e *execution) sealed() (model, error) {
	for name := range e.known {
		log, err := e.p.Store.Open(name)
		if err != nil {
			return nil, err
		}
		if unsealed := log.Tail().Unsealed; log.Close() == nil && unsealed && e.Fault <= simdisk.Halt {
			return nil, fmt.Errorf("a clean stop left %s unsealed", name)
		}
	}
	return e.p.observe()
}

// trials returns one for every operation of the workload and every kind of fault.
func trials(t *testing.T, seed uint64, size int) (all []trial, syncSites []string) {
	return trialsOf(t, trial{Seed: seed, Size: size, Workload: workload})
}

func trialsOf(t *testing.T, faultless trial) (all []trial, syncSites []string) {
	clean, err := faultless.run()
	require.NoError(t, err)
	for operation := 1; operation <= clean.disk.Changes(); operation++ {
		for _, kind := range []trial{{Fault: simdisk.Halt, PowerLoss: true}, {Fault: simdisk.Halt}, {Fault: simdisk.IOError}, {Fault: simdisk.NoSpace, PowerLoss: true}} {
			kind.Seed, kind.Size, kind.Workload = faultless.Seed, faultless.Size, faultless.Workload
			kind.Operation = operation
			all = append(all, kind)
		}
	}
	return all, slices.Sorted(maps.Keys(clean.disk.SyncSites))
}

func TestNothingAcknowledgedIsLostAtAnyOperation(t *testing.T) {
	sizes := []int{smallSize}
	if long { // The last takes several buffers a record, which a second goroutine writes.
		sizes = append(slices.Repeat([]int{smallSize, 1, 5000}, 4), 140_000)
	}
	count := 0
	for seed, size := range sizes {
		all, _ := trials(t, uint64(seed), size)
		for _, one := range all {
			_, err := one.run()
			require.NoError(t, err, "%+v", one)
		}
		count += len(all)
	}
	t.Logf("%d crash and failure points", count)
	require.True(t, !long || count >= 10_000)
}

func TestTheSuiteNoticesEachMissingSync(t *testing.T) {
	all, sites := trials(t, 0, smallSize)
	sources, err := filepath.Glob("../../store/local/*.go")
	require.NoError(t, err)
	written := 0
	for _, source := range sources {
		text, err := os.ReadFile(source)
		require.NoError(t, err)
		written += len(regexp.MustCompile(`\.Sync(Dir)?\(`).FindAll(text, -1))
	}
	require.Len(t, sites, written, "the workload must reach every sync in the store")

	for _, site := range sites {
		require.True(t, slices.ContainsFunc(all, func(one trial) bool {
			one.SkipSync = site
			_, err := one.run()
			return err != nil
		}), "no trial fails without the sync at %s", site)
	}
}
