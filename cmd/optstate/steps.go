package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func stepsCommand() *cobra.Command {
	after, limit := count(0), count(20)
	cmd := &cobra.Command{
		Use:     "steps SESSION",
		Aliases: []string{"history"},
		Short:   "List kept steps with their norms, metrics and contributors",
		Args:    cobra.ExactArgs(1),
	}
	cmd.Flags().Var(&after, "after", "begin after this step, instead of showing the latest")
	cmd.Flags().VarP(&limit, "limit", "n", "the most steps to show, or 0 for all")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		if !cmd.Flags().Changed("after") && limit > 0 {
			info, err := in.session().Info(ctx)
			if err != nil {
				return err
			}
			last := count(info.GetPosition().GetStep())
			after = last - min(last, limit)
		}
		var steps []*client.StepSummary
		for step, err := range in.session().Steps(ctx, uint64(after)) {
			if err != nil {
				return err
			}
			if steps = append(steps, step); count(len(steps)) == limit {
				break
			}
		}
		return in.print(object{"steps": each(steps, plain)}, func(p *page) { p.steps(steps) })
	})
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
			formatNorm(step.GetGradientNorm()), formatNorm(step.GetVelocityNorm()), formatNorm(step.GetDisplacementNorm()),
			cmp.Or(formatPairs(step.GetMetrics()), "-"), cmp.Or(workers, "-"))
	}
}
