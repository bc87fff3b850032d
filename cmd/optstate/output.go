package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/optstate/optstate/client"
)

// output prints a command's result in the format that was asked for.
type output struct{ json bool }

// print writes value as JSON, or else what text lays out.
func (o output) print(value any, text func(*page)) error {
	if o.json {
		return printJSON(value)
	}
	var buffer bytes.Buffer
	p := &page{tabwriter.NewWriter(&buffer, 0, 0, 2, ' ', 0)}
	text(p)
	if err := p.columns.Flush(); err != nil {
		return err
	}
	_, err := buffer.WriteTo(os.Stdout)
	return err
}

// printLine is print for a result of one line.
func (o output) printLine(value any, format string, args ...any) error {
	return o.print(value, func(p *page) { p.linef(format, args...) })
}

// page is text in columns. All that is put on it passes through printable.
type page struct{ columns *tabwriter.Writer }

func (p *page) row(cells ...any) {
	fmt.Fprintln(p.columns, join(cells, "\t", func(cell any) string { return printable(fmt.Sprint(cell)) }))
}

func (p *page) linef(format string, args ...any) { p.row(fmt.Sprintf(format, args...)) }

// section begins a new table, after an empty line.
func (p *page) section(headings ...any) {
	p.row()
	p.row(headings...)
}

// printable spells out the characters that a terminal would obey or hide. Tensor and metric names may hold any.
func printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

func each[T, U any](items []T, convert func(T) U) []U {
	converted := make([]U, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

func join[T any](items []T, separator string, format func(T) string) string {
	return strings.Join(each(items, format), separator)
}

func sprint[T any](value T) string { return fmt.Sprint(value) }

func formatBytes(size uint64) string { return humanize.IBytes(size) }

func formatTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return "-"
	}
	return t.AsTime().Local().Format(time.DateTime)
}

// formatNorm shows the digits of a norm that can be trusted.
func formatNorm(norm float64) string { return strconv.FormatFloat(norm, 'g', 5, 64) }

func formatPairs[T any](values map[string]T) string {
	return join(slices.Sorted(maps.Keys(values)), " ", func(name string) string {
		return fmt.Sprintf("%s=%v", name, values[name])
	})
}

// formatHyperparameters uses the notation of --set, in the order of the message's fields.
func formatHyperparameters(h *client.Hyperparameters) string {
	var pairs []string
	message := h.ProtoReflect()
	for fields, i := message.Descriptor().Fields(), 0; i < fields.Len(); i++ {
		if field := fields.Get(i); message.Has(field) {
			pairs = append(pairs, fmt.Sprintf("%s=%v", field.Name(), message.Get(field)))
		}
	}
	return strings.Join(pairs, " ")
}

func (p *page) groups(rule string, groups []*client.Hyperparameters) {
	if rule == string(client.NoRule) {
		p.waitingChanges(groups)
		return
	}
	p.section("GROUP", "HYPERPARAMETERS")
	for i, group := range groups {
		p.row(i, formatHyperparameters(group))
	}
}

// waitingChanges shows what a fork has left for the script of a session without a rule.
func (p *page) waitingChanges(changes []*client.Hyperparameters) {
	if len(changes) > 0 {
		p.section("GROUP", "CHANGES THAT WAIT FOR THE SCRIPT")
	}
	for i, change := range changes {
		group := "all"
		if i > 0 {
			group = sprint(i - 1)
		}
		if text := formatHyperparameters(change); text != "" {
			p.row(group, text)
		}
	}
}
