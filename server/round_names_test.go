package server_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/server"
	"github.com/optstate/optstate/server/internal/state"
)

func pod(i int) string { return fmt.Sprintf("pod-%04d", i) }

func TestANewWorkersHarnessStateReplacesThatOfAnUnknownName(t *testing.T) {
	h := start(t, server.Config{})
	initial := vector("momentum", 1, 0, 0)
	initial.WorkerExtra = map[string][]byte{}
	for i := range state.MaxWorkers {
		initial.WorkerExtra[pod(i)] = []byte("place")
	}
	h.createWith("fed", initial, &pb.Settings{Rounds: &pb.Rounds{Workers: 1}})
	h.join(pod(0), "first")
	header := from("new", 0, 1)
	header.Extra = []byte("start")
	h.stepWith(header, values("w", 1))
	h.restart()

	require.Equal(t, "start", string(h.join("new", "second").GetExtra()))
	require.Equal(t, "place", string(h.join(pod(0), "third").GetExtra()))
	require.Empty(t, h.join(pod(1), "fourth").GetExtra())
	require.Equal(t, "place", string(h.join(pod(2), "fifth").GetExtra()))
}

func TestASessionOutlivesMoreWorkerNamesThanItCanKnow(t *testing.T) {
	if os.Getenv("OPTSTATE_LONG") == "" {
		t.Skip("it joins 4,096 times; set OPTSTATE_LONG")
	}
	h := start(t, server.Config{})
	h.federate(&pb.Rounds{Workers: 1})
	for i := range state.MaxWorkers {
		h.join(pod(i), pod(i))
		if i == 7 || i == 9 {
			_, err := h.Leave(h.ctx, &pb.LeaveRequest{Session: "fed", Worker: pod(i), Force: true})
			require.NoError(t, err)
		}
	}
	h.join("joined", "joined")
	require.Equal(t, []string{"unannounced"}, contributors(h.stepWith(from("unannounced", 0, 1), values("w", 1))))
	h.restart()

	listed, err := h.ListWorkers(h.ctx, &pb.ListWorkersRequest{Session: "fed"})
	require.NoError(t, err)
	require.Len(t, listed.GetWorkers(), state.MaxWorkers)
	for _, worker := range listed.GetWorkers() {
		require.NotContains(t, []string{pod(7), pod(9)}, worker.GetName())
	}
}
