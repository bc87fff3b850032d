package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/optstate/optstate/client"
	"github.com/optstate/optstate/internal/tensor"
)

func roundsCommand() *cobra.Command {
	var change roundFlags
	var declare bool
	cmd := &cobra.Command{
		Use:   "rounds SESSION",
		Short: "Show or change when and how a session's rounds close",
		Long: "Show or change when and how a session's rounds close. A change also applies to the open round. " +
			"Workers that were written for the settings of the session's creation can still join.",
		Example: "  optstate rounds fed --quorum 2\n  optstate rounds fed --aggregate median --outlier 100",
		Args:    cobra.ExactArgs(1),
	}
	change.register(cmd)
	cmd.Flags().BoolVar(&declare, "declare", false, "refuse workers that still expect the earlier settings")
	return withClient(cmd, func(ctx context.Context, in *invocation) error {
		info, err := in.session().Info(ctx)
		if err != nil {
			return err
		}
		current := client.SettingsOf(info).Rounds
		switch {
		case current == nil:
			return failf(client.ErrInvalid, "session %q has no workers, and so no rounds", info.GetName())
		case declare && len(change.fields) == 0:
			info, err = in.session().DeclareRounds(ctx, *current)
		case declare:
			info, err = in.session().DeclareRounds(ctx, change.rounds, change.fields...)
		case len(change.fields) > 0:
			info, err = in.session().SetRounds(ctx, change.rounds, change.fields...)
		}
		if err != nil {
			return err
		}
		roster, err := in.session().Workers(ctx)
		if err != nil {
			return err
		}
		warnings := append([]string{}, roster.GetWarnings()...)
		result := object{"rounds": plain(roster.GetRounds()), "round": plain(roster.GetRound()), "warnings": warnings}
		return in.print(result, func(p *page) {
			p.rounds(info)
			for _, warning := range warnings {
				p.row("warning:", warning)
			}
		})
	})
}

// roundFlags holds the settings that were given, and their names in the protocol.
type roundFlags struct {
	rounds client.Rounds
	fields []string
}

func (f *roundFlags) register(cmd *cobra.Command) {
	add := func(name, usage string, set func(text string) error) {
		cmd.Flags().Func(name, usage, func(text string) error {
			f.fields = append(f.fields, strings.ReplaceAll(name, "-", "_"))
			return set(strings.ToLower(strings.TrimSpace(text)))
		})
	}
	r := &f.rounds
	add("workers", "`number` of contributions that close a round at once, or 0 for an elastic session",
		setCount(&r.Workers))
	add("quorum", "least `number` of contributions in a round", func(text string) error {
		if err := setCount(&r.Quorum)(text); err != nil || r.Quorum > 0 {
			return err
		}
		return errors.New("a round needs at least 1 contribution")
	})
	add("deadline", "`time` after its first contribution at which a quorum closes a round, or none",
		setDuration(&r.Deadline, 0, time.Nanosecond))
	add("max-staleness", "`number` of steps by which a contribution may be behind", setCount(&r.MaxStaleness))
	add("worker-timeout", "`time` after which a silent worker is not waited for, or none",
		setDuration(&r.WorkerTimeout, client.Forever, client.Forever))
	add("aggregate", "`how` contributions are combined: mean, median or trimmed", func(text string) error {
		for _, r.Aggregate = range []client.Aggregate{client.Mean, client.Median, client.Trimmed} {
			if text == enumName(r.Aggregate) {
				return nil
			}
		}
		return errors.New("write mean, median or trimmed")
	})
	add("trim", "`share` that the trimmed mean drops at each end", func(text string) error {
		r.Trim = new(float64)
		return setNumber(r.Trim)(text)
	})
	add("clip", "largest `norm` of a contribution, or none", setNumber(&r.Clip))
	add("max-weight", "largest `weight` of a contribution, or none", setNumber(&r.MaxWeight))
	add("outlier", "leave out a contribution whose norm is over this many `times` the usual one, or none",
		setNumber(&r.Outlier))
}

func setCount(value *uint32) func(string) error {
	return func(text string) error {
		number, err := parseCount(text, 32)
		*value = uint32(number)
		return err
	}
}

func setNumber(value *float64) func(string) error {
	return func(text string) (err error) {
		if text == "none" {
			text = "0"
		}
		*value, err = strconv.ParseFloat(text, 64)
		if err != nil {
			return errors.New("write a number, such as 0.5 or 1e3")
		}
		return nil
	}
}

// setDuration takes a bare number for seconds, as the Python client does. It sets none and zero for "none" and "0",
// since in client.Rounds a zero stands for the default.
func setDuration(value *time.Duration, none, zero time.Duration) func(string) error {
	return func(text string) error {
		if text == "none" {
			*value = none
			return nil
		}
		duration, err := time.ParseDuration(text)
		if err != nil {
			duration, err = time.ParseDuration(text + "s")
		}
		if err != nil || duration < 0 {
			return errors.New("write a time such as 30s or 5m, or none")
		}
		*value = cmp.Or(duration, zero)
		return nil
	}
}

func (p *page) rounds(info *client.Info) {
	rounds := client.SettingsOf(info).Rounds
	if rounds == nil {
		return
	}
	workers, deadline, timeout := sprint(rounds.Workers), sprint(rounds.Deadline), rounds.WorkerTimeout
	if rounds.Workers == 0 {
		workers, timeout = "any", cmp.Or(timeout, 30*time.Second)
		if rounds.Deadline == 0 {
			deadline = "none"
		}
	}
	p.row("workers:", fmt.Sprintf("%s (quorum %d, deadline %s, staleness up to %d)",
		workers, cmp.Or(rounds.Quorum, rounds.Workers), deadline, rounds.MaxStaleness))
	if timeout != 0 && timeout != client.Forever {
		p.row("worker timeout:", timeout)
	}
	p.row("aggregate:", describeAggregate(rounds))
	if rounds.Wire != 0 {
		p.row("wire:", strings.TrimPrefix(tensor.TypeName(rounds.Wire), "block_"))
	}
	if rounds.Fragments > 1 {
		p.row("fragments:", rounds.Fragments)
	}
	p.round(info.GetRound())
}

func describeAggregate(rounds *client.Rounds) string {
	words := []string{enumName(cmp.Or(rounds.Aggregate, client.Mean))}
	if rounds.Aggregate == client.Trimmed {
		words = append(words, fmt.Sprintf("trim %g", *cmp.Or(rounds.Trim, new(0.2))))
	}
	for _, bound := range []struct {
		name  string
		value float64
	}{{"clip", rounds.Clip}, {"max weight", rounds.MaxWeight}, {"outlier", rounds.Outlier}} {
		if bound.value > 0 {
			words = append(words, fmt.Sprintf("%s %g", bound.name, bound.value))
		}
	}
	return strings.Join(words, ", ")
}

func (p *page) round(round *client.Round) {
	missing := round.GetMissing()
	for _, worker := range round.GetAbsent() {
		if state := enumName(worker.GetState()); state == "left" {
			missing = append(missing, worker.GetName()+" (left)")
		}
	}
	if unnamed := round.GetUnnamed(); unnamed > 0 {
		missing = append(missing, fmt.Sprintf("%d not joined", unnamed))
	}
	p.row("contributed:", cmp.Or(strings.Join(round.GetContributed(), ", "), "-"))
	p.row("waiting for:", cmp.Or(strings.Join(missing, ", "), "-"))
	if advice := round.GetAdvice(); advice != "" {
		p.row("round:", advice)
	}
}
