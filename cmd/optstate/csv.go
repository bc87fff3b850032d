package main

import (
	"encoding/csv"
	"errors"
	"io"
	"iter"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/optstate/optstate/client"
)

var fixedColumns = []string{"step", "time", "lr", "gradient_norm", "velocity_norm", "displacement_norm", "workers"}

// writeCSV writes a row for each step, with a column for each metric. Which metrics there are is known only at the end,
// so the rows wait in a temporary file.
func writeCSV(out io.Writer, steps iter.Seq2[*client.StepSummary, error]) error {
	spool, err := os.CreateTemp("", "optstate-steps-")
	if err != nil {
		return err
	}
	defer spool.Close()
	if os.Remove(spool.Name()) != nil { // Windows cannot remove an open file.
		defer os.Remove(spool.Name())
	}
	header, err := spoolRows(csv.NewWriter(spool), steps)
	if err != nil {
		return err
	}
	if _, err := spool.Seek(0, io.SeekStart); err != nil {
		return err
	}
	rows, table := csv.NewReader(spool), csv.NewWriter(out)
	rows.FieldsPerRecord, rows.ReuseRecord = -1, true
	for row := header; err == nil; row, err = rows.Read() {
		if err := table.Write(append(row, make([]string, len(header)-len(row))...)); err != nil {
			return err
		}
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	table.Flush()
	return table.Error()
}

// spoolRows writes each row with the columns that are known by then, and returns the header of all.
func spoolRows(spool *csv.Writer, steps iter.Seq2[*client.StepSummary, error]) ([]string, error) {
	header, columns := slices.Clone(fixedColumns), map[string]int{}
	for step, err := range steps {
		if err != nil {
			return nil, err
		}
		row := fixedCells(step)
		for _, metric := range slices.Sorted(maps.Keys(step.GetMetrics())) {
			if columns[metric] == 0 {
				columns[metric] = len(header)
				header = append(header, metricHeading(metric))
			}
			row = append(row, make([]string, len(header)-len(row))...)
			row[columns[metric]] = formatExactly(step.GetMetrics()[metric])
		}
		if err := spool.Write(row); err != nil {
			return nil, err
		}
	}
	spool.Flush()
	return header, spool.Error()
}

func fixedCells(step *client.StepSummary) []string {
	cells := []string{
		strconv.FormatUint(step.GetPosition().GetStep(),
			10), step.GetTime().AsTime().Format("2006-01-02T15:04:05.000000Z"),
	}
	numbers := []float64{step.GetLr(), step.GetGradientNorm(), step.GetVelocityNorm(), step.GetDisplacementNorm()}
	if slices.Max(numbers) == 0 { // The server did not take this step, as in a session that advances by saves.
		cells = append(cells, "", "", "", "")
	} else {
		cells = append(cells, each(numbers, formatExactly)...)
	}
	return append(cells, join(step.GetContributors(), " ", func(c *client.Contributor) string {
		return c.GetWorker() + "=" + formatExactly(c.GetWeight())
	}))
}

// formatExactly spells NaN and the infinities as Python does.
func formatExactly(value float64) string {
	return strings.TrimPrefix(strings.ToLower(strconv.FormatFloat(value, 'g', -1, 64)), "+")
}

// metricHeading keeps a metric apart from the fixed columns, and keeps a spreadsheet from taking its name for a
// formula, a number or a date.
func metricHeading(name string) string {
	const prefix = "metrics."
	if slices.Contains(fixedColumns, name) || strings.HasPrefix(name, prefix) {
		name = prefix + name
	}
	if first, _ := utf8.DecodeRuneInString(name); !unicode.IsLetter(first) && first != '_' {
		name = "'" + name
	}
	return formulaAfterSemicolon.ReplaceAllString(printable(name), ";'$1")
}

// Where the comma is the decimal mark, a spreadsheet starts a cell at each semicolon, even within quotes.
var formulaAfterSemicolon = regexp.MustCompile(`;([\s"]*[-+=@])`)
