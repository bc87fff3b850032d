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
		Long: "Print the current state or a kept one. The table shows the first values of each array, " +
			"and --json all of them.",
		Args: cobra.MinimumNArgs(1),
	}, func(ctx context.Context, in *invocation) error {
		names := in.args[1:]
		state, err := readState(ctx, in, at, names)
		if err != nil {
			return err
		}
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

// readState downloads no more of a saved state than is printed, since it may be larger than this machine.
func readState(ctx context.Context, in *invocation, at client.Point, names []string) (*client.State, error) {
	info, err := in.session().Info(ctx)
	if err != nil {
		return nil, err
	}
	if info.GetRule() != string(client.NoRule) {
		return in.session().State(ctx, at)
	}
	return in.session().Load(ctx, at, func(name string, t client.Tensor) (client.Block, bool) {
		chosen := len(names) == 0 || slices.Contains(names, name)
		if in.json || tensor.IsPacked(t.DType) {
			return client.Block{}, chosen
		}
		return firstElements(t.Shape, previewLength+1), chosen
	})
}

// firstElements returns a small block with which a tensor begins, of at least count elements if it has them.
func firstElements(shape []int, count int) client.Block {
	block := client.Block{Offsets: make([]int, len(shape)), Sizes: make([]int, len(shape))}
	for d, extent := range slices.Backward(shape) {
		block.Sizes[d] = min(extent, count)
		count = (count + max(extent, 1) - 1) / max(extent, 1)
	}
	return block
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
		fields := object{
			"dtype": tensor.TypeName(t.DType), "shape": t.Shape, "group": t.Group, "buffer": t.Buffer,
			"updates": t.Updates,
		}
		for slot, values := range state.Slots(name) {
			fields[slot] = elements(values)
		}
		tensors[name] = fields
	}
	return object{
		"rule": state.Rule, "step": state.Step, "groups": each(state.Groups, plain), "tensors": tensors,
		"extra": state.Extra,
	}
}

func (p *page) state(state *client.State, names []string) {
	p.row("rule:", state.Rule)
	p.row("step:", state.Step)
	p.row("harness state:", formatBytes(uint64(len(state.Extra))))
	p.groups(string(state.Rule), state.Groups)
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
