package parts

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"

	"github.com/optstate/optstate/server/store"
)

const (
	ownKind    = "part"
	sharedKind = "share"
	ticketKind = "ticket"
	// manifestSuffix stands in the place of a part's number.
	manifestSuffix = "-m"
)

func packName(kind string, seq uint64) string {
	return fmt.Sprintf("%s-%d-%s", kind, seq, strings.ToLower(rand.Text()[:16]))
}

// packOf returns the pack that an object belongs to.
func packOf(object string) string { return object[:max(0, strings.LastIndexByte(object, '-'))] }

// PackOf returns the pack that an object belongs to, or nothing if it is not of this package.
func PackOf(object string) string {
	if kind, _ := parsePack(packOf(object)); kind == "" {
		return ""
	}
	return packOf(object)
}

// parsePack returns no kind for a name that is not of this package.
func parsePack(pack string) (kind string, seq uint64) {
	kind, rest, _ := strings.Cut(pack, "-")
	digits, _, _ := strings.Cut(rest, "-")
	seq, err := strconv.ParseUint(digits, 10, 64)
	if err != nil || kind != ownKind && kind != sharedKind && kind != ticketKind {
		return "", 0
	}
	return kind, seq
}

// Shelf is the parts of one session.
type Shelf struct {
	// issuing guards issued, which is the last ticket that was stored.
	issuing sync.Mutex
	issued  string

	mu      sync.Mutex
	objects store.Objects
	// log is nil on a node that does not own the session.
	log store.Log
	// pins counts the states and writers in this process that need each pack.
	pins map[string]int
	// drafts holds the objects of the packs that no commit names. They go with their last pin.
	drafts map[string][]string
	// damaged holds the parts in which a read has failed, so that later saves store their blocks afresh.
	damaged map[string]bool
	// lastWritten is how much the last writer stored, and so about what the next will.
	lastWritten int64
	closed      error
}

// NewShelf returns the shelf of a session that this process owns.
func NewShelf(log store.Log) *Shelf {
	s := Visit(log.Objects())
	s.log = log
	return s
}

// Visit returns the shelf of a session that another node may own. It serves only tickets.
func Visit(objects store.Objects) *Shelf {
	return &Shelf{objects: objects, pins: map[string]int{}, drafts: map[string][]string{}, damaged: map[string]bool{}}
}

// Log returns the log of the session.
func (s *Shelf) Log() store.Log {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log
}

// Reopen moves the shelf to the log that has replaced its own.
func (s *Shelf) Reopen(log store.Log) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.log, s.objects = log, log.Objects()
}

// Close makes later reads and writes fail with a cause.
func (s *Shelf) Close(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = cause
}

func (s *Shelf) store() (store.Objects, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.objects, s.closed
}

// explain passes on an error from the store. A missing part is no damage if the session has gone elsewhere.
func (s *Shelf) explain(part string, err error) error {
	if err == nil {
		return nil
	}
	s.mu.Lock()
	log, closed := s.log, s.closed
	s.mu.Unlock()
	if closed != nil {
		return closed
	}
	if _, isDamage := errors.AsType[*store.DamageError](err); !isDamage {
		return err
	}
	if shared, isShared := log.(store.SharedLog); isShared {
		if lost := shared.Confirm(); lost != nil {
			return fmt.Errorf("%w: %w", store.ErrUnavailable, lost)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.damaged[part] = true
	return err
}

func (s *Shelf) pin(packs []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, pack := range packs {
		s.pins[pack]++
	}
}

func (s *Shelf) unpin(packs []string) {
	var abandoned []string
	s.mu.Lock()
	for _, pack := range packs {
		s.pins[pack]--
		if s.pins[pack] == 0 {
			abandoned = append(abandoned, s.drafts[pack]...)
			delete(s.pins, pack)
			delete(s.drafts, pack)
		}
	}
	objects := s.objects
	s.mu.Unlock()
	_ = objects.Remove(abandoned...) // If this fails, Collect finds them.
}

// keep stops packs from going with their last pin.
func (s *Shelf) keep(packs []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, pack := range packs {
		delete(s.drafts, pack)
	}
}

// Kept is what a session's history needs of its shelf.
type Kept struct {
	// Packs holds the names that kept manifests have.
	Packs map[string]bool
	// Seq is the last entry, and StateSeq the last that changed the state.
	Seq, StateSeq uint64
	// Busy says that saves are going on, which can write over what is removed.
	Busy bool
}

// Collect removes the packs that nothing needs. It calls ask once, which returns false to leave everything.
func (s *Shelf) Collect(ask func() (Kept, bool)) error {
	objects, err := s.store()
	if err != nil {
		return nil //nolint:nilerr // Whoever opens the session next collects.
	}
	// In this order, a pack that a save commits meanwhile is unlisted, pinned or kept.
	list, err := objects.List()
	if err != nil {
		return err
	}
	s.mu.Lock()
	pins := maps.Clone(s.pins)
	s.mu.Unlock()
	kept, known := ask()
	if !known {
		return nil
	}
	var needless []string
	for _, object := range list {
		pack := packOf(object.Name)
		kind, seq := parsePack(pack)
		isDecided := kind == ownKind && seq <= kept.Seq || kind != "" && seq < kept.StateSeq
		if isDecided && pins[pack] == 0 && !kept.Packs[pack] {
			needless = append(needless, object.Name)
		}
	}
	if kept.Busy {
		return objects.Recycle(needless...)
	}
	return objects.Remove(needless...)
}
