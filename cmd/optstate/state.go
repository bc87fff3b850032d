package main

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/tensor"
)

// previewLength is how many elements of each array the table shows.
const previewLength = 6

func stateCommand() *cobra.Command {
	var at client.Point
	cmd := withClient(&cobra.Command{
		Use:   "state SESSION [TENSOR...]",
		Short: "Print the current state or a kept one",
		Long:  "Print the current state or a kept one. The table shows the first values of each array, and --json all of them.",
		Args:  cobra.MinimumNArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		state, err := in.session().State(ctx, at)
		if err != nil {
			return err
		}
		names := in.args[1:]
		if len(names) == 0 {
			names = slices.Sorted(maps.Keys(state.Parameters))
		}
		for _, name := range names {
			if _, ok := state.Parameters[name]; !ok {
				return failf(client.ErrNotFound, "session %s has no tensor %q", in.args[0], name)
			}
		}
		if in.json {
			return printJSON(plainState(state, names))
		}
		return in.print(nil, func(p *page) { p.state(state, names) })
	})
	pointFlags(cmd, &at)
	return cmd
}

// elements returns a tensor's values in types that print them exactly, or the bytes of a type that is only stored.
func elements(t client.Tensor) []any {
	switch t.DType {
	case client.Int64:
		return each(client.Elements[int64](t), func(value int64) any { return value })
	case client.Uint64:
		return each(client.Elements[uint64](t), func(value uint64) any { return value })
	default:
		if tensor.IsOpaque(t.DType) {
			return each(t.Data, func(value byte) any { return fmt.Sprintf("0x%02x", value) })
		}
		return each(t.Values(), plainNumber)
	}
}

func plainState(state *client.State, names []string) object {
	tensors := object{}
	for _, name := range names {
		t := state.Parameters[name]
		fields := object{"dtype": tensor.TypeName(t.DType), "shape": t.Shape, "group": t.Group, "buffer": t.Buffer, "updates": t.Updates}
		for slot, values := range state.Slots(name) {
			fields[slot] = elements(values)
		}
		tensors[name] = fields
	}
	return object{"rule": state.Rule, "step": state.Step, "groups": each(state.Groups, plain), "tensors": tensors, "extra": state.Extra}
}

func (p *page) state(state *client.State, names []string) {
	p.row("rule:", state.Rule)
	p.row("step:", state.Step)
	p.row("harness state:", formatBytes(uint64(len(state.Extra))))
	p.groups(state.Groups)
	p.section("TENSOR", "SLOT", "VALUES")
	for _, name := range names {
		for slot, t := range state.Slots(name) {
			var more string
			if shown := previewLength * tensor.Size(t.DType); len(t.Data) > shown {
				t.Data, more = t.Data[:shown], " ..."
			}
			p.row(name, slot, join(elements(t), " ", sprint)+more)
		}
	}
}
