package web

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/optstate/optstate/client"
)

func BenchmarkTrace(b *testing.B) {
	s := newSite(b)
	for _, c := range [][2]string{{"canonical", "steps=24"}, {"heaviest", heaviestTrace(1)}} {
		b.Run(c[0], func(b *testing.B) {
			for b.Loop() {
				require.Equal(b, http.StatusOK, s.send(http.MethodGet, tracePath(c[1])).status)
			}
		})
	}
}

func BenchmarkWholeList(b *testing.B) {
	for _, sessions := range []int{10, 10_000} {
		b.Run(fmt.Sprint(sessions), func(b *testing.B) {
			s := newSite(b)
			for i := range sessions {
				s.create(fmt.Sprint("run-", i)).Close()
			}
			for b.Loop() {
				for listed := getJSON[sessionPage](s, "/api/sessions"); listed.Next != ""; {
					listed = getJSON[sessionPage](s, "/api/sessions?page="+listed.Next)
				}
			}
		})
	}
}

func BenchmarkFirstChart(b *testing.B) {
	for _, steps := range []int{1000, 1_000_000} {
		b.Run(fmt.Sprint(steps), func(b *testing.B) {
			s := newSite(b)
			s.train(s.create("run", client.WithSettings(client.Settings{Durability: client.DurableCheckpoints})), steps)
			var got answer
			for b.Loop() {
				got = s.send(http.MethodGet, "/api/sessions/run/curve")
			}
			require.Equal(b, http.StatusOK, got.status)
			b.ReportMetric(float64(len(got.body)), "bytes")
		})
	}
}
