package main

import (
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
)

func inspectCommand() *cobra.Command {
	var step, offset, length count
	cmd := &cobra.Command{
		Use:     "inspect SESSION [TENSOR]",
		Short:   "Show what one step did to a slice of a tensor",
		Long:    "Show what one step did to a slice of a tensor. The tensor may be left out if it is the only one.",
		Example: "  optstate inspect run fc.weight --step 137 --offset 512 --count 8",
		Args:    cobra.RangeArgs(1, 2),
	}
	cmd.Flags().Var(&step, "step", "the step to show, from 1 (default the latest)")
	cmd.Flags().Var(&offset, "offset", "the first element to show")
	cmd.Flags().Var(&length, "count", "how many elements to show (default up to 16)")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		info, err := in.session().Info(ctx)
		if err != nil {
			return err
		}
		if !cmd.Flags().Changed("step") {
			step = count(info.GetPosition().GetStep())
		}
		var name string
		if len(in.args) > 1 {
			name = in.args[1]
		}
		inspection, err := in.session().Inspect(ctx, uint64(step), name, uint64(offset), length.capped())
		if err != nil {
			return err
		}
		bits := 64
		for _, t := range info.GetTensors() {
			if t.GetName() == inspection.GetTensor() && t.GetDtype() == client.Float32 {
				bits = 32
			}
		}
		return in.print(inspection, func(p *page) { p.inspection(uint64(step), inspection, bits) })
	})
}

// inspection prints as many digits as tell numbers of the given width apart.
func (p *page) inspection(step uint64, s *client.Inspection, bits int) {
	p.row("step:", step)
	p.row("tensor:", s.GetTensor())
	p.row("rule:", s.GetRule())
	p.row("hyperparameters:", formatHyperparameters(s.GetHyperparameters()))
	p.row("carry factor:", s.GetMomentum())
	p.section("INDEX", "OLD PARAMETER", "OLD VELOCITY", "GRADIENT", "CARRY", "VELOCITY", "DISPLACEMENT", "PARAMETER")
	columns := [][]float64{
		s.GetPreviousParameters(), s.GetPreviousVelocity(), s.GetGradient(), s.GetCarry(),
		s.GetVelocity(), s.GetDisplacement(), s.GetParameters(),
	}
	for i := range s.GetParameters() {
		cells := each(columns, func(column []float64) any {
			if i >= len(column) {
				return "-"
			}
			return strconv.FormatFloat(column[i], 'g', -1, bits)
		})
		p.row(append([]any{s.GetOffset() + uint64(i)}, cells...)...)
	}
}
