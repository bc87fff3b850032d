package parts

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/store"
)

// TicketName returns the ticket for the state at an entry. The session's id tells it from an earlier session's.
func TicketName(sessionID string, seq uint64) string {
	return fmt.Sprintf("%s-%d-%s", ticketKind, seq, sessionID)
}

// Expired is the error for a ticket that is not the current state's.
func Expired(ticket string) error {
	return fault.New(pb.Reason_REASON_STALE_STEP,
		"the ticket %.100q is not for the session's current state, which another save or a rewind has replaced; "+
			"ask for a new one", ticket)
}

// IssueTicket stores what other nodes need to know of a state, unless that has been done.
func (s *Shelf) IssueTicket(name string, ticket *storagev1.Ticket) error {
	s.issuing.Lock()
	defer s.issuing.Unlock()
	s.mu.Lock()
	ticket.Damaged = slices.Sorted(maps.Keys(s.damaged))
	s.mu.Unlock()
	version := fmt.Sprint(name, " ", len(ticket.GetDamaged()))
	if s.issued == version {
		return nil
	}
	if err := s.writeMessage(name, ticket); err != nil {
		return err
	}
	s.issued = version
	return nil
}

// ReadTicket returns what IssueTicket stored.
func (s *Shelf) ReadTicket(name string) (*storagev1.Ticket, error) {
	if kind, _ := parsePack(name); kind != ticketKind || store.CheckObjectName(name+manifestSuffix) != nil {
		return nil, fault.Invalid("%.100q is not a ticket; GetTicket gives one", name)
	}
	ticket := &storagev1.Ticket{}
	err := s.readMessage(name, ticket)
	if _, isGone := errors.AsType[*store.DamageError](err); isGone {
		return nil, Expired(name)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, part := range ticket.GetDamaged() {
		s.damaged[part] = true
	}
	return ticket, err
}

// ExplainUnder passes on an error from work under a ticket. A missing part is no damage if the ticket has expired.
func (s *Shelf) ExplainUnder(ticket string, err error) error {
	if _, isDamage := errors.AsType[*store.DamageError](err); !isDamage {
		return err
	}
	_, expired := s.ReadTicket(ticket)
	return cmp.Or(expired, err)
}

// NewContributor begins one process's part of the save that follows a ticket's state, which is the base.
func (s *Shelf) NewContributor(ticket string, base *Values) (*Writer, error) {
	_, seq := parsePack(ticket)
	return s.newWriter(packName(sharedKind, seq), base)
}

// Contribute is Finish for a contributor. It returns the name by which the owner finds the shards.
func (w *Writer) Contribute() (string, error) {
	manifest, err := w.Finish()
	if err == nil {
		err = w.shelf.writeMessage(w.pack.name, manifest)
	}
	if err != nil {
		return "", err
	}
	w.shelf.keep([]string{w.pack.name})
	return w.pack.name, nil
}

// Join returns a manifest of a writer's own shards and of those that were contributed under a ticket.
func (s *Shelf) Join(own *Manifest, ticket string, contributions []string) (*Manifest, error) {
	if len(slices.Compact(slices.Sorted(slices.Values(contributions)))) < len(contributions) {
		return nil, fault.Invalid("a contribution is named twice")
	}
	manifests := make([]*Manifest, len(contributions))
	var readers errgroup.Group
	var blocks atomic.Int64
	readers.SetLimit(partsAtOnce)
	for i, name := range contributions {
		readers.Go(func() (err error) {
			if blocks.Load() > maxBlocks {
				return tooManyBlocks()
			}
			manifests[i], err = s.readContribution(ticket, name)
			for _, shard := range manifests[i].GetShards() {
				blocks.Add(int64(max(1, len(shard.GetParts()))))
			}
			return err
		})
	}
	if err := readers.Wait(); err != nil {
		return nil, s.ExplainUnder(ticket, err)
	}
	return merge(append([]*Manifest{own}, manifests...)), nil
}

func (s *Shelf) readContribution(ticket, name string) (*Manifest, error) {
	_, wanted := parsePack(ticket)
	kind, seq := parsePack(name)
	if ticket == "" || kind != sharedKind || seq != wanted || store.CheckObjectName(name+manifestSuffix) != nil {
		return nil, fault.Invalid("%.100q is not a contribution under this save's ticket", name)
	}
	manifest := &Manifest{}
	return manifest, s.readMessage(name, manifest)
}

func (s *Shelf) writeMessage(pack string, message proto.Message) error {
	objects, err := s.store()
	if err != nil {
		return err
	}
	encoded, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	return store.WriteObject(objects, pack+manifestSuffix, encoded)
}

func (s *Shelf) readMessage(pack string, message proto.Message) error {
	objects, err := s.store()
	if err != nil {
		return err
	}
	encoded, err := store.ReadObject(objects, pack+manifestSuffix)
	if err != nil {
		return err
	}
	return proto.Unmarshal(encoded, message)
}
