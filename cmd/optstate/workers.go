package main

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func workersCommand() *cobra.Command {
	limit := count(20)
	cmd := &cobra.Command{
		Use:               "workers SESSION [NAME]",
		Short:             "List a session's workers and whom its round waits for, or one worker's contributions",
		Args:              cobra.RangeArgs(1, 2),
		ValidArgsFunction: complete(sessionNames, workerNames),
	}
	cmd.Flags().VarP(&limit, "limit", "n", "with a name, how many of the latest contributions to show, or 0 for all")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		roster, err := in.session().Workers(ctx)
		if err != nil {
			return err
		}
		if len(in.args) == 1 {
			return in.print(roster, func(p *page) { p.workers(roster) })
		}
		records, err := contributionsOf(ctx, in.session(), roster, in.args[1], limit)
		if err != nil {
			return err
		}
		return in.print(object{"contributions": each(records, plain)}, func(p *page) { p.contributions(records) })
	})
}

func evictCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:   "evict SESSION NAME",
		Short: "Stop waiting for a worker",
		Long: "Free a worker's name, so that rounds that have their quorum no longer wait for it. Its " +
			"contribution to the open round is taken out, with an error. A worker that is still running joins again " +
			"with its next contribution: to keep it out, revoke its token.",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: complete(sessionNames, workerNames),
	}, func(ctx context.Context, in *invocation) error {
		known, err := workerNames(ctx, in.client, in.args)
		if err != nil {
			return err
		}
		if !slices.Contains(known, in.args[1]) {
			return noSuchWorker(in.args[0], in.args[1])
		}
		if err := in.session().Evict(ctx, in.args[1]); err != nil {
			return err
		}
		roster, err := in.session().Workers(ctx)
		if err != nil {
			return err
		}
		return in.print(roster, func(p *page) {
			p.linef("evicted worker %s from %s", in.args[1], in.args[0])
			p.advice(roster.GetRound())
		})
	})
}

func noSuchWorker(session, name string) error {
	return failf(client.ErrNotFound, "no worker %q has joined session %q", name, session)
}

func workerNames(ctx context.Context, c *client.Client, args []string) ([]string, error) {
	roster, err := c.Handle(args[0]).Workers(ctx)
	return each(roster.GetWorkers(), (*client.Worker).GetName), err
}

// contributionsOf returns a worker's latest contributions, oldest first. It reads back as far as it must.
func contributionsOf(
	ctx context.Context, session *client.Handle, roster *client.Roster, name string, limit count,
) ([]*client.Contributor, error) {
	var records []*client.Contributor
	i := slices.IndexFunc(roster.GetWorkers(), func(w *client.Worker) bool { return w.GetName() == name })
	if i >= 0 {
		records = roster.GetWorkers()[i].GetUnlisted()
	}
	const stride = 1000
	for last := roster.GetRound().GetStep(); last > 0 && (limit == 0 || count(len(records)) < limit); {
		first := last - min(last, stride)
		earlier, err := contributionsBetween(ctx, session, name, first, last)
		if err != nil {
			return nil, err
		}
		records, last = append(earlier, records...), first
	}
	if i < 0 && len(records) == 0 {
		return nil, noSuchWorker(session.Name(), name)
	}
	if limit > 0 && count(len(records)) > limit {
		records = records[count(len(records))-limit:]
	}
	return records, nil
}

func contributionsBetween(
	ctx context.Context, session *client.Handle, name string, after, last uint64,
) ([]*client.Contributor, error) {
	var records []*client.Contributor
	for step, err := range session.Steps(ctx, after) {
		if err != nil || step.GetPosition().GetStep() > last {
			return records, err
		}
		for _, record := range slices.Concat(step.GetLeftOut(), step.GetContributors()) {
			if record.GetWorker() == name {
				records = append(records, record)
			}
		}
	}
	return records, nil
}

func (p *page) workers(roster *client.Roster) {
	p.row("WORKER", "STATE", "SINCE", "HEARD", "COUNTED", "LEFT OUT", "INNER STEPS", "LAST", "NORM", "METRICS")
	for _, w := range roster.GetWorkers() {
		outcome, norm := "-", "-"
		if last := w.GetLast(); last != nil {
			outcome, norm = enumName(last.GetOutcome()), normOf(last)
		}
		p.row(w.GetName(), enumName(w.GetState()), formatTime(w.GetSince()), formatTime(w.GetHeardTime()),
			w.GetCounted(), w.GetLeftOut(), w.GetInnerSteps(),
			outcome, norm, cmp.Or(formatPairs(w.GetLast().GetMetrics()), "-"))
	}
	p.advice(roster.GetRound())
}

func (p *page) advice(round *client.Round) {
	if round.GetAdvice() != "" {
		p.section(round.GetAdvice())
	}
}

func (p *page) contributions(records []*client.Contributor) {
	p.row("FROM STEP", "OUTCOME", "WEIGHT", "INNER STEPS", "NORM", "LATENESS", "METRICS", "REASON")
	for _, r := range records {
		lateness := "-"
		if r.GetLateness() != nil {
			lateness = r.GetLateness().AsDuration().Round(time.Millisecond).String()
		}
		p.row(r.GetStep(), enumName(cmp.Or(r.GetOutcome(), client.Counted)), r.GetWeight(), r.GetInnerSteps(),
			normOf(r), lateness, cmp.Or(formatPairs(r.GetMetrics()), "-"), cmp.Or(r.GetReason(), "-"))
	}
}

// normOf has no norm for a contribution that was refused before it was whole, or that version 0.1.0 recorded.
func normOf(record *client.Contributor) string {
	if record.GetNorm() == 0 && record.GetLateness() == nil {
		return "-"
	}
	return formatNorm(record.GetNorm())
}
