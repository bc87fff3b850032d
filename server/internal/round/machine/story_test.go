package machine_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/machine"
)

// story drives a machine as a server would whose disk takes no time. Workers send heartbeats unless they are frozen.
type story struct {
	*testing.T
	*store
	m   *machine.Machine
	now time.Time
	// alarm is when the machine asked to be woken.
	alarm   time.Time
	actors  map[string]*actor
	plan    *machine.Plan
	drafts  []string
	request uint64
}

type actor struct {
	frozen bool
	// at is the position of its weights.
	at    *pb.Position
	entry *machine.Entry
	norm  float64
	// told is the verdict on its last contribution.
	told *machine.Verdict
}

func tell(t *testing.T, rounds *pb.Rounds, workers ...string) *story {
	s := &story{T: t, store: newStore(rounds), now: epoch, actors: map[string]*actor{}}
	s.m = s.start(s.now)
	s.join(workers...)
	return s
}

func quorum(n uint32) *uint32 { return &n }

func (s *story) decide() {
	for {
		s.m.Observe(s.session())
		decided := s.m.Decide(s.now)
		s.alarm = decided.Wake
		for _, verdict := range decided.Verdicts {
			s.deliver(verdict)
		}
		if decided.Start != nil && decided.Seal == nil {
			s.drafts = append(s.drafts, "started")
		}
		switch {
		case decided.Abandon != nil:
			s.drafts = append(s.drafts, "abandoned")
			s.m.Wasted()
		case decided.Seal != nil:
			s.plan = decided.Seal
			s.m.Stored(s.now, s.commit(s.now, decided.Seal))
		default:
			return
		}
	}
}

func (s *story) deliver(verdict machine.Verdict) {
	header := verdict.Entry.Header
	if verdict.Record != nil {
		s.amend(func(account *machine.Account) { account.Enter(header.GetId(), verdict.Record) })
	}
	if a := s.actors[header.GetWorker()]; a.entry == verdict.Entry {
		a.told = &verdict
		if verdict.Err == nil {
			a.at = s.session().Position
		}
	}
}

func (s *story) join(workers ...string) {
	for _, worker := range workers {
		s.amend(func(account *machine.Account) {
			account.Forget(s.m.MakeRoom(s.now, worker))
			require.NoError(s, account.Seat(s.now, worker, worker))
		})
		s.actors[worker] = &actor{at: s.session().Position}
		s.m.Greet(s.now, worker)
		s.decide()
	}
}

func (s *story) leave(workers ...string) {
	for _, worker := range workers {
		s.amend(func(account *machine.Account) {
			_, err := account.Unseat(s.now, worker, worker, false)
			require.NoError(s, err)
		})
		s.actors[worker].frozen = true
		s.m.Withdraw(s.now, worker, machine.Gone(worker))
		s.decide()
	}
}

func (s *story) freeze(worker string) { s.actors[worker].frozen = true }

func (s *story) thaw(worker string) {
	s.actors[worker].frozen = false
	s.m.Heartbeat(s.now, worker)
	s.decide()
}

func (s *story) restartServer() {
	s.m = s.start(s.now)
	s.decide()
}

// pass lets time go by, in which the machine decides only when it has asked to.
func (s *story) pass(duration time.Duration) {
	for end := s.now.Add(duration); s.now.Before(end); {
		s.now = s.now.Add(time.Second)
		for worker, a := range s.actors {
			if !a.frozen {
				s.m.Heartbeat(s.now, worker)
			}
		}
		if !s.alarm.IsZero() && !s.now.Before(s.alarm) {
			s.decide()
		}
	}
}

type option func(*actor, *pb.StepHeader)

func norm(norm float64) option {
	return func(a *actor, h *pb.StepHeader) { a.norm, h.Norm = norm, &norm }
}

func claimedNorm(norm float64) option { return func(_ *actor, h *pb.StepHeader) { h.Norm = &norm } }

func weight(weight float64) option { return func(_ *actor, h *pb.StepHeader) { h.Weight = &weight } }

func lr(lr float64) option {
	return func(_ *actor, h *pb.StepHeader) { h.Hyperparameters = &pb.Hyperparameters{Lr: &lr} }
}

func waitFor(limit time.Duration) option {
	return func(_ *actor, h *pb.StepHeader) { h.WaitFor = durationpb.New(limit) }
}

func followingRewinds(_ *actor, h *pb.StepHeader) { h.FollowRewinds = true }

func (s *story) enter(worker string, early bool, options []option) {
	a := s.actors[worker]
	s.request++
	header := &pb.StepHeader{
		Worker: worker, Step: a.at.GetStep(), Timeline: a.at.GetTimeline(),
		Id: &pb.RequestId{Writer: worker, Number: s.request},
	}
	a.norm, a.told = 1, nil
	for _, option := range options {
		option(a, header)
	}
	a.entry = &machine.Entry{Header: header, Early: early}
	s.m.Begin(s.now, a.entry)
	s.decide()
}

// begin has a worker that reads while it sends start to send.
func (s *story) begin(worker string, options ...option) { s.enter(worker, true, options) }

func (s *story) finish(workers ...string) {
	for _, worker := range workers {
		s.m.Complete(s.now, s.actors[worker].entry, s.actors[worker].norm, 0)
		s.decide()
	}
}

func (s *story) breakOff(worker string) {
	s.m.BreakOff(s.now, s.actors[worker].entry, fault.Interrupted("the connection broke"))
	s.decide()
}

// send has each of the workers, with spaces between their names, send a whole contribution.
func (s *story) send(workers string, options ...option) {
	for _, worker := range strings.Fields(workers) {
		s.enter(worker, false, options)
		s.finish(worker)
	}
}

// expect checks what workers were last told: "nothing", an outcome, or the reason of an error.
func (s *story) expect(workers, want string) {
	s.Helper()
	for _, worker := range strings.Fields(workers) {
		got, told := "nothing", s.actors[worker].told
		if told != nil {
			got = strings.TrimPrefix(told.Outcome.String(), "OUTCOME_")
			if refusal, ok := errors.AsType[*fault.Error](told.Err); ok {
				got = strings.TrimPrefix(refusal.Reason.String(), "REASON_")
			}
		}
		require.Equal(s, want, strings.ToLower(got), "worker %s", worker)
	}
}

func (s *story) advice() string { return s.m.Round(s.now).GetAdvice() }
