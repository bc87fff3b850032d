package machine

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/round/settings"
)

const (
	maxAbsent = 16
	// maxShownRecords is for all workers together, so that their list fits a message.
	maxShownRecords = 1024
	// maxNamed is how many workers the advice names.
	maxNamed = 4
)

// Waits reports whether an entry is in a round that is not closing.
func (m *Machine) Waits(e *Entry) bool {
	return e.phase == admitted && (m.plan == nil || m.plan.stage != sealed)
}

// Workers describes every worker that the session knows, in name order.
func (m *Machine) Workers(now time.Time) []*pb.Worker {
	var workers []*pb.Worker
	for _, name := range m.sortedNames() {
		worker, member := m.describe(now, name), m.session.Members[name]
		worker.Counted, worker.LeftOut = member.GetCounted(), member.GetLeftOut()
		worker.InnerSteps, worker.Last = member.GetInnerSteps(), member.GetLast()
		unlisted := member.GetUnlisted()
		worker.Unlisted = unlisted[max(0, len(unlisted)-maxShownRecords/len(m.session.Members)):]
		workers = append(workers, worker)
	}
	return workers
}

func (m *Machine) sortedNames() []string {
	if m.names == nil {
		m.names = slices.Sorted(maps.Keys(m.session.Members))
	}
	return m.names
}

func (m *Machine) describe(now time.Time, name string) *pb.Worker {
	member := m.session.Members[name]
	p := cmp.Or(m.pulses[name], &pulse{})
	worker := &pb.Worker{Name: name, State: pb.WorkerState_WORKER_STATE_WORKING}
	since := cmp.Or(p.since, m.born)
	switch {
	case member.GetLeft():
		worker.State = pb.WorkerState_WORKER_STATE_LEFT
		if member.GetSince() != nil {
			since = member.GetSince().AsTime()
		}
	case m.in[name] != nil:
		worker.State, since = pb.WorkerState_WORKER_STATE_WAITING, m.in[name].completed
	case !now.Before(m.silentAt(name)):
		worker.State, since = pb.WorkerState_WORKER_STATE_SILENT, cmp.Or(p.heard, m.born)
	case m.sending[name] != nil:
		worker.State = pb.WorkerState_WORKER_STATE_SENDING
	}
	worker.Since = timestamppb.New(since)
	if !p.heard.IsZero() {
		worker.HeardTime = timestamppb.New(p.heard)
	}
	return worker
}

// Round describes the open round.
func (m *Machine) Round(now time.Time) *pb.Round {
	rounds, c := m.session.Rounds, m.census(now)
	round := &pb.Round{
		Step: m.session.Position.GetStep(), Quorum: uint32(settings.Quorum(rounds)), Unnamed: uint32(c.unnamed),
	}
	// A silent worker is missed only if the round would wait for it, and one that left only if the quorum needs it.
	needsMore := c.alive+c.unnamed < settings.Quorum(rounds)
	missesSilent := needsMore || settings.WorkerTimeout(rounds) == settings.Never
	var left []string
	for _, name := range m.sortedNames() {
		switch {
		case m.in[name] != nil:
			round.Contributed = append(round.Contributed, name)
		case m.session.Members[name].GetLeft():
			left = append(left, name)
		case missesSilent || now.Before(m.silentAt(name)):
			round.Missing = append(round.Missing, name)
		}
	}
	if settings.IsElastic(rounds) {
		round.Unnamed = uint32(max(0, settings.Quorum(rounds)-c.present-len(left)))
	}
	absent := round.GetMissing()
	if needsMore {
		slices.SortStableFunc(left, func(a, b string) int {
			return m.session.Members[b].GetSince().AsTime().Compare(m.session.Members[a].GetSince().AsTime())
		})
		absent = slices.Concat(absent, left)
	}
	for _, name := range absent[:min(len(absent), maxAbsent)] {
		round.Absent = append(round.Absent, m.describe(now, name))
	}
	if len(m.in) == 0 {
		return round
	}
	round.OpenTime = timestamppb.New(m.opened)
	if rounds.GetDeadline() != nil {
		round.Deadline = timestamppb.New(m.opened.Add(settings.Deadline(rounds)))
	}
	round.Advice = m.situation(now, round, len(absent)) + " " + m.remedy(now, round, c)
	return round
}

var doings = map[pb.WorkerState]string{
	pb.WorkerState_WORKER_STATE_WORKING: "%q has been working for %v",
	pb.WorkerState_WORKER_STATE_SENDING: "%q has been sending for %v",
	pb.WorkerState_WORKER_STATE_SILENT:  "%q has been silent for %v",
	pb.WorkerState_WORKER_STATE_LEFT:    "%q left %v ago",
}

func (m *Machine) situation(now time.Time, round *pb.Round, absent int) string {
	var who []string
	for _, worker := range round.GetAbsent()[:min(absent, maxNamed)] {
		duration := seconds(now.Sub(worker.GetSince().AsTime()))
		who = append(who, fmt.Sprintf(doings[worker.GetState()], worker.GetName(), duration))
	}
	if absent > maxNamed {
		who = append(who, fmt.Sprintf("%d more are absent", absent-maxNamed))
	}
	if unnamed := round.GetUnnamed(); unnamed == 1 {
		who = append(who, "1 worker has not joined")
	} else if unnamed > 1 {
		who = append(who, fmt.Sprintf("%d workers have not joined", unnamed))
	}
	has := fmt.Sprintf("%d of the %d contributions that it needs", len(m.in), round.GetQuorum())
	if m.hasQuorum() {
		has = "its quorum"
	}
	text := fmt.Sprintf("The round at step %d has %s, and has waited for %v",
		round.GetStep(), has, seconds(now.Sub(m.opened)))
	if len(who) > 0 {
		text += ": " + strings.Join(who, ", ")
	}
	return text + "."
}

func (m *Machine) remedy(now time.Time, round *pb.Round, c census) string {
	name := m.session.Name
	const goOn = "or go on with fewer: `optstate rounds %s --quorum %d`."
	switch {
	case !m.hasQuorum() && c.alive < int(round.GetQuorum()):
		return fmt.Sprintf("Start the missing workers, "+goOn, name, c.alive)
	case !m.hasQuorum():
		return fmt.Sprintf("If a worker is stuck, start it again, "+goOn, name, len(m.in))
	}
	text := "It closes when they have contributed"
	if wait := m.closesBy().Sub(now); wait < settings.Never/2 {
		text += fmt.Sprintf(", or in %v", seconds(wait))
	}
	if len(round.GetMissing()) == 0 {
		return text + "."
	}
	return text + fmt.Sprintf(". To stop waiting for a worker: `optstate evict %s %s`.", name, round.GetMissing()[0])
}

func seconds(d time.Duration) time.Duration { return max(0, d).Round(time.Second) }
