package machine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server/internal/round/machine"
)

func TestFixedWorkersWaitForOneThatLeftAndAreToldSo(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2}, "a", "b")
	s.leave("b")
	s.pass(10 * time.Second)
	s.send("a")
	s.pass(2 * time.Hour)
	s.expect("a", "nothing")
	require.Equal(t, "The round at step 0 has 1 of the 2 contributions that it needs, and has waited for 2h0m0s: "+
		`"b" left 2h0m10s ago. Start the missing workers, or go on with fewer: `+"`optstate rounds fed --quorum 1`.",
		s.advice())

	s.rounds = &pb.Rounds{Workers: 2, Quorum: quorum(1)}
	s.decide()
	s.expect("a", "counted")
}

func TestAnElasticRoundWaitsForABusyWorkerAndNotForAFrozenOne(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(2)}, "a", "b", "c")
	s.send("a b")
	s.pass(10 * time.Minute)
	s.expect("a b", "nothing")
	require.Contains(t, s.advice(), `"c" has been working for 10m0s. It closes when they have contributed, or in 20m0s.`)
	s.send("c")
	s.expect("a b c", "counted")

	s.freeze("c")
	s.send("a b")
	s.pass(29 * time.Second)
	s.expect("a b", "nothing")
	s.pass(time.Second)
	s.expect("a b", "counted")
	s.send("a")
	require.Equal(t, []string{"b"}, s.m.Round(s.now).GetMissing())
	s.send("b")
	s.expect("a b", "counted")

	s.thaw("c")
	s.send("a b c")
	s.expect("c", "late")
	s.expect("a b", "nothing")
	s.send("c")
	s.expect("a b c", "counted")
}

func TestAWorkerThatJoinsAnElasticRoundIsWaitedFor(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(2)}, "a")
	s.send("a")
	require.Contains(t, s.advice(), "1 worker has not joined")
	s.join("b", "c")
	s.send("b")
	s.expect("a b", "nothing")
	s.leave("c")
	s.expect("a b", "counted")
}

func TestAfterARestartEveryWorkerHasTimeToBeHeard(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(1)}, "a", "b")
	s.freeze("b")
	s.pass(time.Hour)
	s.restartServer()
	s.send("a")
	s.pass(29 * time.Second)
	s.expect("a", "nothing")
	s.pass(time.Second)
	s.expect("a", "counted")
}

func TestAWaitBelowTheQuorumEndsInAnErrorForThatWorker(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(3)}, "a", "b", "c")
	s.freeze("c")
	s.send("a", waitFor(time.Minute))
	s.send("b")
	s.pass(time.Minute)
	s.expect("a", "below_quorum")
	require.ErrorContains(t, s.actors["a"].told.Err, `"c" has been silent for 1m0s`)
	s.expect("b", "nothing")
	require.Equal(t, []string{"b"}, s.m.Round(s.now).GetContributed())
	s.pass(29 * time.Minute)
	s.expect("b", "below_quorum")
}

func TestADeadlockedWorkerThatSendsHeartbeatsIsNotWaitedForForEver(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(1)}, "a", "deadlocked")
	s.send("a")
	s.pass(30 * time.Minute)
	s.expect("a", "counted")
}

func TestAFixedSessionWithATimeoutDoesNotWaitOutItsDeadline(t *testing.T) {
	hour, timeout := durationpb.New(time.Hour), durationpb.New(8*time.Second)
	s := tell(t, &pb.Rounds{Workers: 3, Quorum: quorum(2), Deadline: hour, WorkerTimeout: timeout}, "a", "b", "c")
	s.freeze("c")
	s.send("a b")
	s.pass(8 * time.Second)
	s.expect("a b", "counted")

	s.join("replacement")
	s.send("a b")
	s.pass(time.Minute)
	s.expect("a b", "nothing")
	s.send("replacement")
	s.expect("a b replacement", "counted")
}

func TestTheSlowestWorkerEndsHoweverTheOthersDo(t *testing.T) {
	for ending, end := range map[string]func(*story){
		"they leave":         func(s *story) { s.leave("a", "b") },
		"they stay and rest": func(s *story) { s.pass(5 * time.Second) },
		"they die": func(s *story) {
			s.freeze("a")
			s.freeze("b")
			s.pass(5 * time.Second)
		},
	} {
		t.Run(ending, func(t *testing.T) {
			s := tell(t, &pb.Rounds{Workers: 3, Quorum: quorum(2), MaxStaleness: 1}, "a", "b", "slow")
			s.send("a b slow")
			s.expect("slow", "nothing")
			end(s)
			s.expect("slow", "late")
			require.EqualValues(t, 1, s.actors["slow"].at.GetStep())
		})
	}
}

func TestAStaleContributionWaitsAsLongAsRoundsTake(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3, Quorum: quorum(2), MaxStaleness: 3}, "a", "b", "slow")
	for range 3 {
		s.pass(time.Minute)
		s.send("a b")
	}
	s.restartServer()
	s.send("slow")
	s.pass(time.Minute)
	s.send("a")
	s.expect("a slow", "counted")
	require.Equal(t, time.Minute, s.plan.Records[0].GetLateness().AsDuration())
}

func TestTheWorkerThatDiffersFromTheSessionIsRefusedWhoeverComesFirst(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3}, "a", "b", "c")
	s.send("a", lr(7))
	s.send("b")
	s.expect("a", "invalid")
	s.send("a", lr(7))
	s.expect("a", "invalid")
	s.send("c a", lr(1))
	s.expect("a b c", "counted")

	s.send("a b c", lr(0.5))
	s.expect("a b c", "counted")
}

func TestAnOutlierIsLeftOutHoweverOftenItTries(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3, Outlier: new(100.0)}, "a", "x", "y")
	s.send("a y", norm(2))
	s.send("x", norm(2e6))
	s.expect("x", "outlier")
	require.Equal(t, `the contribution of worker "x" for step 0 did not count: its norm, 2e+06, is over 100 times the usual 2`,
		s.actors["x"].told.Notice)
	for range 20 {
		s.restartServer()
		s.send("x y", norm(201))
		s.send("a", norm(2))
		s.expect("x y", "outlier")
		s.expect("a", "counted")
	}
	s.send("a x y", norm(200))
	s.expect("a x y", "counted")
}

func TestOneOfTwoIsAnOutlierInTheFirstRoundAndZerosSetNoStandard(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Outlier: new(100.0)}, "a", "b")
	s.send("a b", norm(0))
	s.send("a", norm(1))
	s.send("b", norm(1e6))
	s.expect("a", "counted")
	s.expect("b", "outlier")
}

func TestAFastLiarDoesNotBecomeTheStandard(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3, Quorum: quorum(1), MaxStaleness: 100, Outlier: new(100.0)}, "a", "b", "x")
	s.send("a")
	for range 20 {
		s.send("x", norm(1e6))
		s.expect("x", "outlier")
	}
	s.send("b")
	s.expect("b", "counted")
}

func TestWhenAllNormsGrowTrainingGoesOn(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Outlier: new(100.0)}, "a", "b")
	for range 5 {
		s.send("a b", norm(1e-6))
	}
	for range 3 {
		s.send("a b", norm(1))
		s.expect("a b", "outlier")
	}
	for range 10 {
		s.send("a b", norm(1))
		s.expect("a b", "counted")
	}
}

func TestEachFragmentHasItsOwnUsualNorm(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Fragments: 2, Outlier: new(100.0)}, "a", "b")
	for range 3 {
		s.send("a b", norm(1))
		s.send("a b", norm(1e4))
		s.expect("a b", "counted")
	}
	s.send("a", norm(1))
	s.send("b", norm(1e4))
	s.expect("b", "outlier")
}

func TestBoundsApplyToTheTrueNorm(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Clip: new(2.0), MaxWeight: new(10.0)}, "a", "x")
	s.send("a", norm(1), weight(3))
	s.send("x", norm(8), claimedNorm(1), weight(1e9))
	require.Equal(t, []machine.Part{
		{Entry: s.actors["a"].entry, Weight: 3, Scale: 1}, {Entry: s.actors["x"].entry, Weight: 10, Scale: 0.25},
	}, s.plan.Parts)
	require.Equal(t, "its norm was clipped to 2, and its weight was lowered from 1e+09", s.plan.Records[1].GetReason())
}

func TestWhatDidNotCountIsListedOnceWithTheNextStep(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Quorum: quorum(1)}, "a", "slow")
	s.send("a")
	s.pass(7 * time.Second)
	s.send("slow", weight(5))
	retry := &machine.Entry{Header: s.actors["slow"].entry.Header}
	s.m.Begin(s.now, retry)
	s.m.Complete(s.now, retry, 1, 0)
	s.decide()
	s.restartServer()
	s.send("a a")

	require.Len(t, s.steps[1].GetLeftOut(), 1)
	record := s.steps[1].GetLeftOut()[0]
	require.Equal(t, pb.Outcome_OUTCOME_LATE, record.GetOutcome())
	require.Equal(t, 7*time.Second, record.GetLateness().AsDuration())
	require.Equal(t, 5.0, record.GetWeight())
	require.Empty(t, s.steps[2].GetLeftOut())
	workers := s.m.Workers(s.now)
	require.EqualValues(t, 3, workers[0].GetCounted())
	require.EqualValues(t, 1, workers[1].GetLeftOut())
}

func TestLatenessCountsFromTheRoundThatWasMissed(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Quorum: quorum(1)}, "a", "slow")
	for range 20 {
		s.send("a")
		s.pass(time.Second)
	}
	s.send("slow")
	require.Equal(t, 20*time.Second, s.actors["slow"].told.Record.GetLateness().AsDuration())
}

func TestARewindEndsTheRound(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3}, "a", "b", "c")
	s.send("a b c")
	s.send("a")
	s.send("b", followingRewinds)
	s.rewind(0)
	s.decide()
	s.expect("a", "timeline_changed")
	s.expect("b", "rewound")
	require.Zero(t, s.actors["b"].at.GetStep())
}

func TestContributionsThatComeDuringACommitEachGetTheirOwnStep(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 3, Quorum: quorum(1), MaxStaleness: 9}, "a", "b", "c")
	s.m.Pause()
	s.send("c a b")
	s.m.Resume()
	s.decide()
	for i, worker := range []string{"c", "a", "b"} {
		require.Len(t, s.steps[i].GetContributors(), 1)
		require.Equal(t, worker, s.steps[i].GetContributors()[0].GetWorker())
	}
}

func TestADraftBeginsOnceAllHaveStatedTheirNorms(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(1), Outlier: new(100.0)}, "a", "b", "c")
	s.begin("a", norm(1))
	s.send("b")
	require.Empty(t, s.drafts)
	s.begin("c", norm(1))
	require.Equal(t, []string{"started"}, s.drafts)
	s.finish("c", "a")
	s.expect("a b c", "counted")
	require.Equal(t, []string{"started"}, s.drafts)
}

func TestADraftIsMadeAgainWhenAWorkerBreaksOffButNotForEver(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2}, "a", "b")
	s.begin("a")
	for range 5 {
		s.begin("b")
		s.breakOff("b")
	}
	require.Equal(t, []string{"started", "abandoned", "started", "abandoned"}, s.drafts)
	s.send("b")
	s.finish("a")
	s.expect("a b", "counted")
}

func TestADraftThatRestsOnALieIsAbandoned(t *testing.T) {
	s := tell(t, &pb.Rounds{Workers: 2, Outlier: new(100.0)}, "a", "x")
	s.begin("a", norm(1))
	s.begin("x", norm(1e6), claimedNorm(1))
	s.finish("a", "x")
	require.Equal(t, []string{"started", "abandoned"}, s.drafts)
	s.expect("x", "outlier")
}

func TestADraftDoesNotWaitForAWorkerThatFreezesAsItSends(t *testing.T) {
	s := tell(t, &pb.Rounds{Quorum: quorum(1)}, "a", "b")
	s.begin("a")
	s.begin("b")
	s.freeze("b")
	s.finish("a")
	s.pass(30 * time.Second)
	s.expect("a", "counted")
	s.finish("b")
	s.expect("b", "late")
}
