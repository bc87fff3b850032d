package machine

import (
	"cmp"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/state"
)

// Displaced is the error for a writer whose worker name another has taken.
func Displaced(worker string) error {
	return fault.New(pb.Reason_REASON_DISPLACED, "another process holds the worker name %q, and this request did not "+
		"count; give each worker its own name, or join again to take it over", worker)
}

// Gone is the error for a worker that has left or was evicted.
func Gone(worker string) error {
	return fault.New(pb.Reason_REASON_DISPLACED, "worker %q has left, and its contribution did not count", worker)
}

func isPresent(member *storagev1.Member) bool { return member != nil && !member.GetLeft() }

// MayUse reports whether a writer may act under a name. One that was taken without a writer id is anyone's.
func (s Session) MayUse(worker, writer string) bool {
	holder := s.Members[worker].GetWriter()
	return holder == "" || holder == writer
}

// CheckHolder refuses a writer that is not at work under a name.
func (s Session) CheckHolder(worker, writer string) error {
	switch {
	case !isPresent(s.Members[worker]):
		return fault.New(pb.Reason_REASON_DISPLACED, "worker %.130q has left session %q, or never joined it",
			worker, s.Name)
	case !s.MayUse(worker, writer):
		return Displaced(worker)
	}
	return nil
}

// Holds reports whether a writer has joined under a worker's name, and has not left.
func (s Session) Holds(worker, writer string) bool {
	return isPresent(s.Members[worker]) && s.Members[worker].GetWriter() == writer
}

func (s Session) hasRoomFor(worker string) bool {
	return s.Members[worker] != nil || len(s.Members) < state.MaxWorkers
}

// MakeRoom returns the name that must be forgotten before a worker can be seated: the one that left or fell silent
// longest ago. It is empty if there is room, or if nobody is gone.
func (m *Machine) MakeRoom(now time.Time, worker string) string {
	if m.session.hasRoomFor(worker) {
		return ""
	}
	var oldest string
	var oldestAt time.Time
	for name, member := range m.session.Members {
		atWork := isPresent(member) && now.Before(m.silentAt(name))
		if atWork || m.in[name] != nil || m.sending[name] != nil {
			continue
		}
		at := member.GetSince().AsTime()
		if p := m.pulses[name]; isPresent(member) && p != nil && p.heard.After(at) {
			at = p.heard
		}
		if oldest == "" || cmp.Or(at.Compare(oldestAt), cmp.Compare(name, oldest)) < 0 {
			oldest, oldestAt = name, at
		}
	}
	delete(m.pulses, oldest)
	return oldest
}

// Forget drops a name with its totals. The steps keep their records of it. The empty name is ignored.
func (a *Account) Forget(worker string) {
	if a.Session.Members[worker] != nil {
		delete(a.Changed, worker)
		a.Forgotten = append(a.Forgotten, worker)
	}
}

// Seat gives a name to a writer.
func (a *Account) Seat(now time.Time, worker, writer string) error {
	was := a.Session.Members[worker]
	if !a.Session.hasRoomFor(worker) && len(a.Forgotten) == 0 {
		return fault.Limit("session %q has %d workers that have neither left nor fallen silent, which is the limit; "+
			"evict one, or use its name", a.Session.Name, state.MaxWorkers)
	}
	if !isPresent(was) && a.Session.Vacancies > 0 {
		a.Session.Vacancies--
	}
	member := a.member(worker)
	member.Writer, member.Left, member.Since = writer, false, timestamppb.New(now)
	return nil
}

// Unseat frees a name that the writer holds, or with force one that anybody holds. It reports whether it was held.
func (a *Account) Unseat(now time.Time, worker, writer string, force bool) (bool, error) {
	switch was := a.Session.Members[worker]; {
	case was == nil:
		return false, fault.Invalid("no worker %.130q has joined session %q", worker, a.Session.Name)
	case !force && !a.Session.MayUse(worker, writer):
		return false, Displaced(worker)
	case was.GetLeft():
		return false, nil
	}
	present := 0
	for _, member := range a.Session.Members {
		if isPresent(member) {
			present++
		}
	}
	if present <= int(a.Session.Rounds.GetWorkers()) { // Otherwise another has its seat already.
		a.Session.Vacancies++
	}
	member := a.member(worker)
	member.Writer, member.Left, member.Since = "", true, timestamppb.New(now)
	return true, nil
}
