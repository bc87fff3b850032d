package machine_test

import (
	"maps"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/storagev1"
	"github.com/optstate/optstate/server/internal/round/machine"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// store is what a server keeps of a session through a restart.
type store struct {
	rounds    *pb.Rounds
	timeline  string
	members   map[string]*storagev1.Member
	vacancies int
	receipts  map[string]uint64
	steps     []*pb.StepSummary
}

func newStore(rounds *pb.Rounds) *store {
	return &store{rounds: rounds, timeline: "first", members: map[string]*storagev1.Member{}, receipts: map[string]uint64{}}
}

func (s *store) step() uint64 { return uint64(len(s.steps)) }

// isSame reports whether nothing was changed since a copy was made. Every change replaces the rounds or the members.
func (s *store) isSame(earlier store) bool {
	return s.rounds == earlier.rounds && s.timeline == earlier.timeline && maps.Equal(s.members, earlier.members)
}

// session has the learning rate 1.
func (s *store) session() machine.Session {
	receipts := s.receipts
	return machine.Session{
		Name: "fed", Rounds: s.rounds, Position: &pb.Position{Step: s.step(), Timeline: s.timeline},
		TimelineCause: "a rewind", Members: s.members, Vacancies: s.vacancies,
		Applied: func(id *pb.RequestId) (bool, error) { return id.GetNumber() <= receipts[id.GetWriter()], nil },
		Groups: func(header *pb.StepHeader) []*pb.Hyperparameters {
			if asked := header.GetHyperparameters(); asked != nil {
				return []*pb.Hyperparameters{asked}
			}
			return []*pb.Hyperparameters{{Lr: new(1.0)}}
		},
	}
}

// start returns the machine of a server that has just loaded the session.
func (s *store) start(now time.Time) *machine.Machine {
	m := machine.New(now)
	m.Observe(s.session())
	m.Recall(s.steps)
	return m
}

func (s *store) amend(change func(*machine.Account)) {
	account := machine.NewAccount(s.session())
	change(account)
	s.members, s.vacancies = maps.Clone(s.members), account.Session.Vacancies
	maps.Copy(s.members, account.Changed)
	for _, worker := range account.Forgotten {
		delete(s.members, worker)
	}
}

func (s *store) commit(now time.Time, plan *machine.Plan) (summary *pb.StepSummary) {
	s.amend(func(account *machine.Account) { summary = account.Close(plan) })
	summary.Position, summary.Time = &pb.Position{Step: s.step() + 1, Timeline: s.timeline}, timestamppb.New(now)
	s.steps, s.receipts = append(s.steps, summary), maps.Clone(s.receipts)
	for _, part := range plan.Parts {
		if id := part.Entry.Header.GetId(); !part.Outlier {
			s.receipts[id.GetWriter()] = id.GetNumber()
		}
	}
	return summary
}

func (s *store) rewind(step uint64) {
	s.steps, s.timeline, s.members = s.steps[:step], s.timeline+"'", maps.Clone(s.members)
	for name, member := range s.members {
		if member.GetCountedStep() > step {
			s.members[name] = proto.CloneOf(member)
			s.members[name].CountedStep = 0
		}
	}
}
