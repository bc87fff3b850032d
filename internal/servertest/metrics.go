package servertest

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Metric returns the value of a series, written with its labels, in Prometheus's text format.
func Metric(t testing.TB, text, series string) float64 {
	_, rest, found := strings.Cut(text, "\n"+series+" ")
	require.True(t, found, "there is no series %s", series)
	line, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(line, 64)
	require.NoError(t, err)
	return value
}
