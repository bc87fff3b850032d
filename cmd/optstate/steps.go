package main

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

// maxLatestSteps is the most that the server finds by counting back from the present.
const maxLatestSteps = 1000

func stepsCommand() *cobra.Command {
	after, limit, asCSV := count(0), count(20), false
	cmd := &cobra.Command{
		Use:     "steps SESSION",
		Aliases: []string{"history"},
		Short:   "List steps with their norms, metrics and contributors",
		Args:    cobra.ExactArgs(1),
	}
	cmd.Flags().Var(&after, "after", "begin after this step, instead of showing the latest")
	cmd.Flags().VarP(&limit, "limit", "n", "the most steps to show, or 0 for all")
	cmd.Flags().BoolVar(&asCSV, "csv", false, "write a table for a spreadsheet, by default of all steps")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		if asCSV && in.json {
			return failf(errUsage, "ask for --csv or --json, not both")
		}
		if asCSV && !cmd.Flags().Changed("limit") {
			limit = 0
		}
		chosen := in.session().AllSteps(ctx)
		if cmd.Flags().Changed("after") {
			chosen = in.session().Steps(ctx, uint64(after))
		} else if limit > 0 {
			start, err := startOfLatest(ctx, in.session(), uint64(limit))
			if err != nil {
				return err
			} else if start > 0 {
				chosen = in.session().Steps(ctx, start-1)
			}
		}
		chosen = atMost(limit, chosen)
		if asCSV {
			return writeCSV(os.Stdout, chosen)
		}
		var steps []*client.StepSummary
		for step, err := range chosen {
			if err != nil {
				return err
			}
			steps = append(steps, step)
		}
		info, err := in.session().Info(ctx)
		if err != nil {
			return err
		}
		table := (*page).steps
		if info.GetRule() == string(client.NoRule) {
			table = (*page).savedSteps
		}
		return in.print(object{"steps": each(steps, plain)}, func(p *page) { table(p, steps) })
	})
}

// savedSteps leaves out what the server knows only of steps that it computes.
func (p *page) savedSteps(steps []*client.StepSummary) {
	p.row("STEP", "TIME", "METRICS")
	for _, step := range steps {
		p.row(step.GetPosition().GetStep(), formatTime(step.GetTime()), cmp.Or(formatPairs(step.GetMetrics()), "-"))
	}
}

// startOfLatest returns the step at which so many of the latest begin. A session of saves need not list every number.
func startOfLatest(ctx context.Context, session *client.Handle, wanted uint64) (uint64, error) {
	latest, err := session.LatestSteps(ctx, uint32(min(wanted, maxLatestSteps)))
	if len(latest) == 0 {
		return 0, err
	}
	first := latest[0].GetPosition().GetStep()
	return first - min(first, wanted-uint64(len(latest))), nil
}

// atMost ends a sequence after a number of its items, unless that is 0.
func atMost[T any](limit count, items iter.Seq2[T, error]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		yielded := count(0)
		for item, err := range items {
			yielded++
			if !yield(item, err) || yielded == limit {
				return
			}
		}
	}
}

func (p *page) steps(steps []*client.StepSummary) {
	p.row("STEP", "TIME", "LR", "GRADIENT", "VELOCITY", "DISPLACEMENT", "METRICS", "WORKERS")
	for _, step := range steps {
		workers := join(step.GetContributors(), " ", func(c *client.Contributor) string {
			return fmt.Sprintf("%s=%v", c.GetWorker(), c.GetWeight())
		})
		for _, c := range step.GetLeftOut() {
			workers = strings.TrimSpace(fmt.Sprintf("%s (%s: %s)", workers, c.GetWorker(), enumName(c.GetOutcome())))
		}
		p.row(step.GetPosition().GetStep(), formatTime(step.GetTime()), step.GetLr(),
			formatNorm(step.GetGradientNorm()), formatNorm(step.GetVelocityNorm()),
			formatNorm(step.GetDisplacementNorm()),
			cmp.Or(formatPairs(step.GetMetrics()), "-"), cmp.Or(workers, "-"))
	}
}
