package machine_test

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
	"github.com/optstate/optstate/server/internal/fault"
	"github.com/optstate/optstate/server/internal/round/aggregate"
	"github.com/optstate/optstate/server/internal/round/machine"
	"github.com/optstate/optstate/server/internal/round/settings"
	"github.com/optstate/optstate/server/internal/state"
)

// TestRandomSchedules throws joins, leaves, freezes, restarts, rewinds, lost replies, and late, lying and bad
// contributions at a machine whose commits take time. No contribution counts twice, every wait ends, and the
// parameter is what a replay of the record makes it.
func TestRandomSchedules(t *testing.T) {
	schedules := uint64(1000)
	if os.Getenv("OPTSTATE_LONG") != "" {
		schedules = 100_000
	}
	seen := map[string]int{}
	for seed := range schedules {
		s := newSimulation(t, seed, seen)
		for range 150 {
			s.disturb()
		}
		s.checkThatEveryWaitEnds()
		s.checkTheRecord()
	}
	t.Log(seen)
	for _, event := range []string{
		"COUNTED", "LATE", "OUTLIER", "REWOUND", "repeat", "BELOW_QUORUM", "DISPLACED", "NOT_FINITE", "INVALID",
		"draft sealed", "draft abandoned", "clipped", "stale",
	} {
		require.Positive(t, seen[event], "no schedule had the event %q", event)
	}
}

type simulation struct {
	observed store
	*store
	t      *testing.T
	seed   uint64
	random *rand.Rand
	seen   map[string]int

	m          *machine.Machine
	now, alarm time.Time
	// plan has been started. parameters holds the session's one parameter after each step.
	plan              *machine.Plan
	sealed, abandoned bool
	parameters        []float64
	// open holds the entries that have no verdict, and says whether each is complete.
	open map[*machine.Entry]bool

	processes []*process
	started   int
	// gradients holds what every request sent, by the number that its record has as its inner steps.
	gradients []float64
	// counted holds the requests that went into a step, and acknowledged those whose workers were told so.
	counted, acknowledged map[uint64]bool
}

// process is a worker's. request stays through its tries, and try is nil between them.
type process struct {
	name, writer  string
	frozen, ended bool
	at            *pb.Position
	request       *pb.StepHeader
	try           *machine.Entry
}

const longestWait = 10 * time.Minute

func newSimulation(t *testing.T, seed uint64, seen map[string]int) *simulation {
	r := rand.New(rand.NewPCG(seed, 0))
	workers := 1 + r.Uint32N(4)
	rounds := &pb.Rounds{
		Workers: workers * r.Uint32N(2), Quorum: quorum(1 + r.Uint32N(workers)), MaxStaleness: r.Uint32N(3),
		Aggregate: pb.Aggregate(r.IntN(4)), Trim: new(0.3),
		Clip: new(float64(r.IntN(2))), MaxWeight: new(3 * float64(r.IntN(2))), Outlier: new(100 * float64(r.IntN(2))),
	}
	if r.IntN(2) == 0 {
		rounds.Deadline = durationpb.New(time.Duration(r.IntN(60)) * time.Second)
	}
	if r.IntN(3) == 0 {
		rounds.WorkerTimeout = durationpb.New(time.Duration(r.IntN(20)) * time.Second)
	}
	if rounds.GetMaxStaleness() == 0 {
		rounds.Fragments = r.Uint32N(3)
	}
	s := &simulation{
		store: newStore(rounds), t: t, seed: seed, random: r, seen: seen, now: epoch, parameters: []float64{0},
		open: map[*machine.Entry]bool{}, counted: map[uint64]bool{}, acknowledged: map[uint64]bool{},
	}
	s.m = s.start(s.now)
	for i := range workers {
		s.startProcess(fmt.Sprint("w", i))
	}
	return s
}

func (s *simulation) check(ok bool, claim string) {
	if !ok {
		s.t.Helper()
		s.t.Fatalf("seed %d, with %v: it does not hold that %s", s.seed, s.rounds, claim)
	}
}

func (s *simulation) disturb() {
	p := s.processes[s.random.IntN(len(s.processes))]
	switch dice := s.random.IntN(100); {
	case dice < 62:
		s.advance(p)
	case dice < 76:
		s.endPlan()
	case dice < 85:
		s.pass(time.Duration(s.random.ExpFloat64() * float64(10*time.Second)))
	case dice < 88:
		s.disconnect(p)
	case dice < 91:
		p.frozen = !p.frozen
	case dice < 95:
		s.startProcess(fmt.Sprint("w", s.random.IntN(5)))
	case dice < 97:
		s.evict(p.name)
	case dice < 98:
		s.restartServer()
	case dice < 99:
		s.whilePaused(func() { s.rewindTo(s.random.Uint64N(s.step() + 1)) })
	default:
		changed := settings.Declare(s.rounds) // A copy.
		changed.Declared, changed.Quorum = nil, quorum(1+s.random.Uint32N(max(1, s.rounds.GetWorkers())))
		s.rounds = changed
		s.decide()
	}
}

func (s *simulation) decide() {
	if !s.isSame(s.observed) { // As in a server, so that the alarm is carried from one event to the next.
		s.observed = *s.store
		s.m.Observe(s.session())
	}
	decided := s.m.Decide(s.now)
	s.alarm = decided.Wake
	if decided.Start != nil {
		s.check(s.plan == nil, "one plan runs at a time")
		s.plan, s.sealed, s.abandoned = decided.Start, false, false
	}
	if decided.Abandon != nil {
		s.check(decided.Abandon == s.plan && !s.sealed, "only a draft is abandoned")
		s.abandoned = true
		s.seen["draft abandoned"]++
	}
	if decided.Seal != nil {
		s.check(decided.Seal == s.plan && !s.abandoned, "the running plan is sealed")
		s.check(len(s.plan.Parts) >= settings.Quorum(s.rounds), "a round has its quorum")
		for _, part := range s.plan.Parts {
			s.check(s.open[part.Entry], "a sealed plan has only complete entries")
		}
		s.sealed = true
		if decided.Start == nil {
			s.seen["draft sealed"]++
		}
	}
	for _, verdict := range decided.Verdicts {
		s.deliver(verdict)
	}
}

func (s *simulation) deliver(verdict machine.Verdict) {
	header := verdict.Entry.Header
	_, open := s.open[verdict.Entry]
	s.check(open, "an entry has one verdict")
	delete(s.open, verdict.Entry)
	if verdict.Record != nil {
		s.amend(func(account *machine.Account) { account.Enter(header.GetId(), verdict.Record) })
	}
	counts := verdict.Repeat || verdict.Outcome == pb.Outcome_OUTCOME_COUNTED
	if verdict.Err == nil {
		s.check(counts == s.counted[header.GetInnerSteps()], "a worker is told truly whether it counted")
	}
	refusal, _ := errors.AsType[*fault.Error](verdict.Err)
	switch {
	case refusal != nil:
		s.seen[refusal.Reason.String()[len("REASON_"):]]++
	case verdict.Repeat:
		s.seen["repeat"]++
	default:
		s.seen[verdict.Outcome.String()[len("OUTCOME_"):]]++
	}
	for _, p := range s.processes {
		if p.try != verdict.Entry {
			continue
		}
		p.try = nil
		if !fault.Has(verdict.Err, pb.Reason_REASON_INTERRUPTED) {
			p.request, p.at = nil, s.session().Position
			p.ended = fault.Has(verdict.Err, pb.Reason_REASON_DISPLACED)
			s.acknowledged[header.GetInnerSteps()] = counts
		}
	}
}

// advance has a process begin to send, or finish.
func (s *simulation) advance(p *process) {
	switch {
	case p.frozen || p.ended || s.open[p.try]:
		return
	case p.try == nil:
		if p.request == nil {
			p.request = s.newRequest(p)
		}
		if !s.session().Holds(p.name, p.writer) && s.session().MayUse(p.name, p.writer) {
			s.whilePaused(func() { s.seat(p) })
		}
		p.try = &machine.Entry{Header: p.request, Early: s.random.IntN(4) > 0}
		s.open[p.try] = false
		s.m.Begin(s.now, p.try)
	case math.IsNaN(s.gradients[p.request.GetInnerSteps()]):
		s.m.Refuse(s.now, p.try, fault.NotFinite("w", 0, "NaN"))
	default:
		s.open[p.try] = true
		s.m.Complete(s.now, p.try, math.Abs(s.gradients[p.request.GetInnerSteps()]), 0)
	}
	s.decide()
}

func (s *simulation) newRequest(p *process) *pb.StepHeader {
	r, number := s.random, uint64(len(s.gradients))
	gradient := r.NormFloat64()
	header := &pb.StepHeader{
		Worker: p.name, Step: p.at.GetStep(), Timeline: p.at.GetTimeline(), InnerSteps: number,
		Id: &pb.RequestId{Writer: p.writer, Number: number + 1}, Weight: new(float64(1 + r.IntN(5))),
		WaitFor: durationpb.New(time.Duration(1+r.IntN(20)) * longestWait / 20), FollowRewinds: r.IntN(2) == 0,
	}
	switch r.IntN(30) {
	case 0:
		gradient = math.NaN()
	case 1, 2:
		gradient *= 1e6
	case 3:
		header.Hyperparameters = &pb.Hyperparameters{Lr: new(2.0)}
	}
	if truthful := r.IntN(10); truthful > 1 {
		header.Norm = new(math.Abs(gradient))
	} else if truthful == 1 {
		header.Norm = new(0.5)
	}
	s.gradients = append(s.gradients, gradient)
	return header
}

// disconnect loses a process's connection. It will send the same request again.
func (s *simulation) disconnect(p *process) {
	if try := p.try; try != nil {
		p.try = nil
		s.m.BreakOff(s.now, try, fault.Interrupted("the connection broke"))
		s.decide()
	}
}

func (s *simulation) endPlan() {
	switch {
	case s.plan == nil || !s.sealed && !s.abandoned:
		return
	case s.abandoned:
		s.m.Wasted()
	case s.random.IntN(20) == 0:
		s.m.Failed(s.now, fault.Interrupted("a write failed"))
	default:
		s.m.Stored(s.now, s.storePlan())
	}
	s.plan = nil
	s.decide()
}

// storePlan steps the parameter as the server would.
func (s *simulation) storePlan() *pb.StepSummary {
	s.check(s.plan.From.GetStep() == s.step() && s.plan.From.GetTimeline() == s.timeline, "a plan starts where the session is")
	var gradients, weights, scales []float64
	for _, part := range s.plan.Parts {
		if number := part.Entry.Header.GetInnerSteps(); !part.Outlier {
			s.check(!s.counted[number], "a contribution counts at most once")
			s.check(s.session().Holds(part.Entry.Header.GetWorker(), part.Entry.Header.GetId().GetWriter()),
				"only the holder of a name counts")
			s.counted[number] = true
			gradients, weights, scales = append(gradients, s.gradients[number]), append(weights, part.Weight), append(scales, part.Scale)
		}
	}
	update := []float64{0}
	if len(gradients) > 0 {
		read := func(i int, _ []byte, _ int) ([]byte, error) { return tensor.Bytes(gradients[i : i+1]), nil }
		err := aggregate.New(s.plan.Rounds, weights, scales).Combine(&state.Spec{DType: tensor.Float64}, tensor.Bytes(update), read)
		s.check(err == nil, "the aggregate has no error")
	}
	s.parameters = append(s.parameters, s.parameters[s.step()]-update[0])
	return s.commit(s.now, s.plan)
}

func (s *simulation) whilePaused(change func()) {
	s.m.Pause()
	s.decide()
	s.endPlan()
	s.check(s.m.Idle(), "a pause ends every plan")
	change()
	s.m.Resume()
	s.decide()
}

func (s *simulation) seat(p *process) {
	s.amend(func(account *machine.Account) {
		s.check(account.Seat(s.now, p.name, p.writer) == nil, "a name is free")
	})
}

// startProcess starts a worker. One that had the name runs on until it is told.
func (s *simulation) startProcess(name string) {
	s.started++
	p := &process{name: name, writer: fmt.Sprint("process ", s.started)}
	s.processes = append(slices.DeleteFunc(s.processes, func(p *process) bool { return p.ended }), p)
	s.whilePaused(func() {
		s.seat(p)
		s.m.Withdraw(s.now, name, machine.Displaced(name))
		s.m.Greet(s.now, name)
		p.at = s.session().Position
	})
}

func (s *simulation) evict(name string) {
	s.whilePaused(func() {
		s.amend(func(account *machine.Account) {
			_, err := account.Unseat(s.now, name, "", true)
			s.check(err == nil, "anyone can be evicted")
		})
		s.m.Withdraw(s.now, name, machine.Gone(name))
	})
}

func (s *simulation) rewindTo(step uint64) {
	for _, undone := range s.steps[step:] {
		for _, record := range undone.GetContributors() {
			s.gradients[record.GetInnerSteps()] = math.Inf(1) // Which the record must not hold any more.
		}
	}
	s.rewind(step)
	s.parameters = s.parameters[:step+1]
	s.m.Recall(s.steps)
}

// restartServer kills the server, perhaps just after a commit that nobody was told of.
func (s *simulation) restartServer() {
	if s.plan != nil && s.sealed && s.random.IntN(2) == 0 {
		s.storePlan()
	}
	s.m, s.plan, s.open = s.start(s.now), nil, map[*machine.Entry]bool{}
	for _, p := range s.processes {
		p.try = nil
	}
	s.decide()
}

// pass lets time go by. The machine decides only at its alarms, and when a silent worker is heard.
func (s *simulation) pass(duration time.Duration) {
	end := s.now.Add(duration)
	for !s.alarm.IsZero() && !s.alarm.After(end) {
		s.check(s.alarm.After(s.now), "an alarm lies ahead")
		s.now = s.alarm
		s.sendHeartbeats()
		s.decide()
	}
	s.now = end
	s.sendHeartbeats()
}

func (s *simulation) sendHeartbeats() {
	for _, p := range s.processes {
		if !p.frozen && !p.ended && s.session().Holds(p.name, p.writer) {
			if _, wasSilent := s.m.Heartbeat(s.now, p.name); wasSilent {
				s.decide()
			}
		}
	}
}

// checkThatEveryWaitEnds lets every process stay as it is, deadlocked or frozen.
func (s *simulation) checkThatEveryWaitEnds() {
	endPlans := func() {
		for s.plan != nil && (s.sealed || s.abandoned) {
			s.endPlan()
		}
	}
	endPlans()
	if round := s.m.Round(s.now); len(round.GetContributed()) > 0 {
		s.check(len(round.GetAbsent()) > 0 || round.GetUnnamed() > 0, "a wait names whom it is for")
	}
	for range 20 {
		s.pass(longestWait / 20)
		endPlans()
	}
	for _, complete := range s.open {
		s.check(!complete, "every wait ends within its wait_for")
	}
}

// checkTheRecord replays the stored summaries, with arithmetic of its own.
func (s *simulation) checkTheRecord() {
	parameter, scale, recorded := 0.0, 1.0, map[uint64]bool{}
	for step, summary := range s.steps {
		var values, weights []float64
		for _, record := range summary.GetContributors() {
			number, behind := record.GetInnerSteps(), uint64(step)-record.GetStep()
			value := s.gradients[number]
			s.check(!recorded[number] && behind <= uint64(s.rounds.GetMaxStaleness()), "the record has fresh contributions, once")
			s.check(math.Abs(record.GetNorm()-math.Abs(value)) <= 1e-3*math.Abs(value), "the record has the true norm")
			recorded[number] = true
			if clip := s.rounds.GetClip(); clip > 0 && record.GetNorm() > clip {
				value *= clip / record.GetNorm()
				s.seen["clipped"]++
			}
			if behind > 0 {
				s.seen["stale"]++
			}
			values, weights = append(values, value), append(weights, record.GetWeight())
			scale = max(scale, math.Abs(value))
		}
		parameter -= replay(s.rounds.GetAggregate(), values, weights)
		s.check(math.Abs(parameter-s.parameters[step+1]) <= 1e-12*scale, "the parameter is that of a replay")
	}
	for number, counts := range s.acknowledged {
		s.check(counts == recorded[number] || math.IsInf(s.gradients[number], 1), "the record has what was acknowledged")
	}
}

func replay(method pb.Aggregate, values, weights []float64) float64 {
	n := len(values)
	if n == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	if method == pb.Aggregate_AGGREGATE_MEDIAN {
		return (sorted[(n-1)/2] + sorted[n/2]) / 2
	}
	if method == pb.Aggregate_AGGREGATE_TRIMMED {
		values, weights = sorted[3*n/10:n-3*n/10], slices.Repeat([]float64{1}, n)
	}
	sum, total := 0.0, 0.0
	for i, value := range values {
		sum, total = sum+weights[i]*value, total+weights[i]
	}
	return sum / total
}
