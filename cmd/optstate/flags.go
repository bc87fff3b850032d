package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/optimizer"
	"github.com/optstate/optstate/optimizer/quadratic"
)

// maxGroupIndex keeps a mistyped index from allocating a long list of groups.
const maxGroupIndex = 1 << 16

// byteSize is a flag such as 512MiB.
type byteSize int64

func (s *byteSize) Type() string   { return "size" }
func (s *byteSize) String() string { return strconv.FormatInt(int64(*s), 10) }

func (s *byteSize) Set(text string) error {
	// The parser drops commas, and would read 1,5GiB as fifteen.
	size, err := humanize.ParseBytes(text)
	if err != nil || size > math.MaxInt64 || strings.Contains(text, ",") {
		return errors.New("write a size such as 512MiB or 1.5GB")
	}
	*s = byteSize(size)
	return nil
}

// parseCount reads decimal only: the flag package would take 010, as from a padded file name, for eight.
func parseCount(text string, bits int) (uint64, error) {
	count, err := strconv.ParseUint(strings.TrimSpace(text), 10, bits)
	if err != nil {
		return 0, fmt.Errorf("write a whole number from 0 to %d", uint64(math.MaxUint64)>>(64-bits))
	}
	return count, nil
}

// count is a decimal flag.
type count uint64

func (c *count) Type() string   { return "number" }
func (c *count) String() string { return strconv.FormatUint(uint64(*c), 10) }

func (c *count) Set(text string) error {
	value, err := parseCount(text, 64)
	*c = count(value)
	return err
}

// capped keeps a count that is too large for its field from wrapping around to a valid one.
func (c count) capped() uint32 { return uint32(min(c, math.MaxUint32)) }

// pointFlags adds --step and --checkpoint, of which at most one selects a state.
func pointFlags(cmd *cobra.Command, point *client.Point) {
	cmd.Flags().Func("step", "the state after this `number` of steps", func(text string) error {
		step, err := parseCount(text, 64)
		*point = client.AtStep(step)
		return err
	})
	cmd.Flags().Func("checkpoint", "the state of the checkpoint with this `name`", func(name string) error {
		*point = client.AtCheckpoint(name)
		return nil
	})
	cmd.Flags().BoolFunc("whole", "the last state that ended an iteration", func(text string) error {
		if text != "true" {
			return errors.New("it takes no value")
		}
		*point = client.LastWhole()
		return nil
	})
	cmd.MarkFlagsMutuallyExclusive("step", "checkpoint", "whole")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("checkpoint", completer(checkpointNames).complete))
}

// changeFlags adds the flags that change a state on its way into a new session.
func changeFlags(cmd *cobra.Command, changes *client.Changes) {
	flags, rules := cmd.Flags(), each(append(optimizer.Rules(), client.NoRule), sprint)
	flags.StringVar(&changes.Rule, "rule", "", "the new session's `rule`: "+strings.Join(rules, ", "))
	flags.BoolVar(&changes.ConvertVelocity, "convert-velocity", false,
		"convert the velocity between momentum and heavy-ball")
	flags.BoolVar(&changes.ZeroVelocity, "zero-velocity", false, "keep only the parameters")
	for _, name := range []string{"lr", "momentum"} {
		flags.Func(name, "short for --set "+name+"=`number`", func(text string) error {
			return set(changes, name+"="+text)
		})
	}
	flags.Func("set", "change a hyperparameter, as in `[GROUP:]NAME=VALUE`; may be repeated", func(text string) error {
		return set(changes, text)
	})
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("rule",
		cobra.FixedCompletions(rules, cobra.ShellCompDirectiveNoFileComp)))
}

func set(changes *client.Changes, assignment string) error {
	name, text, ok := strings.Cut(assignment, "=")
	if !ok {
		return errors.New("write NAME=VALUE, such as weight_decay=0.01, or 1:lr=0.1 for one group")
	}
	target := &changes.Hyperparameters
	if group, rest, ok := strings.Cut(name, ":"); ok {
		index, err := parseCount(group, 64)
		if err != nil || index >= maxGroupIndex {
			return fmt.Errorf("%q is not the index of a group", group)
		}
		for uint64(len(changes.Groups)) <= index {
			changes.Groups = append(changes.Groups, &client.Hyperparameters{})
		}
		name, target = rest, &changes.Groups[index]
	}
	if *target == nil {
		*target = &client.Hyperparameters{}
	}
	return setField((*target).ProtoReflect(), strings.ReplaceAll(strings.TrimSpace(name), "-", "_"),
		strings.TrimSpace(text))
}

func setField(message protoreflect.Message, name, text string) (err error) {
	fields := message.Descriptor().Fields()
	field := fields.ByName(protoreflect.Name(name))
	if field == nil {
		names := make([]string, fields.Len())
		for i := range names {
			names[i] = string(fields.Get(i).Name())
		}
		return fmt.Errorf("there is no hyperparameter %q, only %s", name, strings.Join(names, ", "))
	}
	var value any
	if field.Kind() != protoreflect.BoolKind {
		value, err = quadratic.ParseFloat(text)
	} else {
		value, err = strconv.ParseBool(text)
		if err != nil {
			return fmt.Errorf("%s is true or false", name)
		}
	}
	message.Set(field, protoreflect.ValueOf(value))
	return err
}

// retentionFlags adds the flags that bound a history.
func retentionFlags(cmd *cobra.Command, retention *client.Retention) {
	cmd.Flags().Func("keep-bytes", "`size` of the history to keep, such as 10GiB", func(text string) error {
		var size byteSize
		err := size.Set(text)
		retention.Bytes = new(uint64(size))
		return err
	})
	cmd.Flags().Func("keep-snapshots", "`number` of snapshots to keep whatever their size", func(text string) error {
		snapshots, err := parseCount(text, 32)
		retention.Snapshots = new(uint32(snapshots))
		return err
	})
	cmd.Flags().Func("keep-every", "also keep the state every so many `steps`, or none", func(text string) error {
		if slices.Contains([]string{"none", "off"}, strings.TrimSpace(text)) {
			text = "0"
		}
		steps, err := parseCount(text, 64)
		retention.KeepEvery = &steps
		return err
	})
	usage := "`METRIC=min`, or =max, keeps the best state as the checkpoint best.METRIC; =off stops that"
	cmd.Flags().Func("keep-best", usage, func(text string) error {
		at := strings.LastIndex(text, "=")
		if at < 0 {
			return errors.New("write METRIC=min, METRIC=max or METRIC=off")
		}
		best := map[string]string{strings.TrimSpace(text[:at]): strings.TrimSpace(text[at+1:])}
		proto.Merge(retention, &client.Retention{KeepBest: best})
		return nil
	})
}

// settingFlags holds the flags that say how a new session is stored.
type settingFlags struct {
	durability client.Durability
	retention  client.Retention
}

func (f *settingFlags) register(cmd *cobra.Command) {
	retentionFlags(cmd, &f.retention)
	cmd.Flags().Func("durability", "`when` steps reach the disk: step or checkpoint", func(text string) error {
		for _, f.durability = range []client.Durability{client.DurableSteps, client.DurableCheckpoints} {
			if text == durabilityName(f.durability) {
				return nil
			}
		}
		return errors.New("write step or checkpoint")
	})
}

func (f *settingFlags) given() bool { return f.durability != 0 || proto.Size(&f.retention) > 0 }

// over returns the settings of parent, which may be nil, with the flags' changes.
func (f *settingFlags) over(parent *client.Info) *client.Settings {
	settings := client.SettingsOf(parent)
	if f.durability != 0 {
		settings.Durability = f.durability
	}
	proto.Merge(settings.Retention, &f.retention)
	return &settings
}

func durabilityName(durability client.Durability) string {
	if durability == client.DurableCheckpoints {
		return "checkpoint"
	}
	return "step"
}
