package api

import (
	"context"
	"sync"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/registry"
	"github.com/optstate/optstate/server/internal/state"
)

func (s *Service) GetTicket(ctx context.Context, request *pb.GetTicketRequest) (*pb.GetTicketResponse, error) {
	return with(ctx, s, request, func(entry *registry.Entry) (*pb.GetTicketResponse, error) {
		return entry.Run.Ticket(ctx)
	})
}

type ticketRequest interface {
	GetSession() string
	GetTicket() string
}

// ticketed is the state for which a ticket was issued.
type ticketed struct {
	pool     *state.Pool
	state    *state.State
	position *pb.Position
	close    func()
}

// tickets lets the calls that use one ticket at the same time share its manifest, which may be large.
type tickets struct {
	mu   sync.Mutex
	open map[ticketKey]*sharedTicket
}

type ticketKey struct{ session, ticket string }

type sharedTicket struct {
	users int
	load  func() (*ticketed, error)
}

// underTicket runs use on the state for which a ticket was issued, without taking the session from its owner.
func (s *Service) underTicket(ctx context.Context, request ticketRequest, use func(*ticketed) error) error {
	key := ticketKey{request.GetSession(), request.GetTicket()}
	shared := s.tickets.enter(key, func() (*ticketed, error) { return s.openTicket(context.WithoutCancel(ctx), key) })
	defer s.tickets.leave(key)
	t, err := shared.load()
	if err != nil {
		return err
	}
	return t.pool.Shelf.ExplainUnder(key.ticket, use(t))
}

func (t *tickets) enter(key ticketKey, load func() (*ticketed, error)) *sharedTicket {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil {
		t.open = map[ticketKey]*sharedTicket{}
	}
	if t.open[key] == nil {
		t.open[key] = &sharedTicket{load: sync.OnceValues(load)}
	}
	t.open[key].users++
	return t.open[key]
}

func (t *tickets) leave(key ticketKey) {
	t.mu.Lock()
	shared := t.open[key]
	shared.users--
	isLast := shared.users == 0
	if isLast {
		delete(t.open, key)
	}
	t.mu.Unlock()
	if opened, err := shared.load(); isLast && err == nil {
		opened.close()
	}
}

func (s *Service) openTicket(ctx context.Context, key ticketKey) (*ticketed, error) {
	pool, leave, err := s.sessions.Visit(ctx, key.session)
	if err != nil {
		return nil, err
	}
	ticket, err := pool.Shelf.ReadTicket(key.ticket)
	var held *state.State
	if err == nil {
		held, err = pool.OpenSaved(ticket.GetManifest(), ticket.GetState().GetExtra(), ticket.GetState().GetGroups())
	}
	if err != nil {
		leave()
		return nil, err
	}
	return &ticketed{pool: pool, state: held, position: ticket.GetPosition(), close: func() {
		held.Release()
		leave()
	}}, nil
}
