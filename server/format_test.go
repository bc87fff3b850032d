package server_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/clustertest"
	"github.com/optstate/optstate/server"
)

// A directory under testdata/formats holds data that a release wrote. It is never regenerated: every later
// version must open it. A new format adds a directory, with -write-format.
var writeFormat = flag.String("write-format", "", "write a new directory under testdata/formats")

var rules = []string{"momentum", "heavy-ball", "nesterov", "sgd", "adam", "adamw", "yogi", "adagrad", "rmsprop", "lion"}

// digests reads every kept step and every checkpoint.
func (h *harness) digests() map[string]string {
	listed, err := h.ListSessions(h.ctx, &pb.ListSessionsRequest{})
	require.NoError(h.t, err)
	digests := map[string]string{}
	for _, summary := range listed.GetSessions() {
		name := summary.GetName()
		session := h.show(name)
		for _, kept := range session.GetKept() {
			for step := kept.GetFirst(); step <= kept.GetLast(); step++ {
				digests[fmt.Sprint(name, "@", step)] = h.digest(name, atStep(step))
			}
		}
		for _, checkpoint := range session.GetCheckpoints() {
			digests[name+"@"+checkpoint.GetName()] = h.digest(name, atCheckpoint(checkpoint.GetName()))
		}
		require.Empty(h.t, h.verify(name).GetProblems())
	}
	return digests
}

var lastContribution = from("b", 0, 1)

func (h *harness) tellStory() {
	h.create("Story", everything())
	h.stepEverything("Story", 0, 2)
	h.checkpoint("Story", "best")
	h.stepEverything("Story", 2, 5)
	h.rewind("Story", atStep(4))
	h.stepWith(&pb.StepHeader{Session: "Story", Step: 4, Restart: true, Extra: []byte("later"), AddTensors: []*pb.Tensor{{Name: "new"}}},
		slotValues("new", parameters, 1), values("new", 1), slotValues("w", parameters, 5, 6), values("seen", 4, 5, 6))
}

func writeFixture(t *testing.T, dir string) {
	require.NoDirExists(t, dir)
	h := start(t, server.Config{Data: filepath.Join(dir, "data"), SnapshotRecords: 4})
	for _, rule := range rules { // Replay makes each rule's arithmetic part of the format.
		state := everything()
		state.Rule, state.Groups = rule, []*pb.Hyperparameters{{Lr: new(0.1)}, {Lr: new(0.3)}}
		if rule == "momentum" || rule == "heavy-ball" || rule == "nesterov" || rule == "sgd" {
			state.Groups[0].Momentum = new(0.9)
		}
		if rule == "rmsprop" {
			state.Groups[0].Momentum, state.Groups[0].Centered = new(0.9), new(true)
		}
		h.create(rule, state)
		h.stepEverything(rule, 0, 3)
	}
	h.tellStory()
	h.createWith("rare", counter(), &pb.Settings{Durability: pb.Durability_DURABILITY_CHECKPOINT})
	h.count("rare", 0, 3)
	h.federate(&pb.Rounds{Workers: 2})
	h.contribute(from("a", 0, 3), values("w", 1))
	h.stepWith(lastContribution, values("w", 5))
	h.writeSaves()
	h.writeLongLife()
	h.writeElasticRounds()
	h.restart()
	h.writeAccount(dir)

	digests, err := json.MarshalIndent(h.digests(), "", "  ")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "digests.json"), append(digests, '\n'), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "export.safetensors"), h.export("Story", nil), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "saved.safetensors"), h.export("run", nil), 0o600))
	h.stop()

	endpoint, location := clustertest.StartFakeS3(t), clustertest.NewLocation()
	endpoint.SetEnv(t)
	h = startAt(t, location, server.Config{SnapshotRecords: 4})
	h.tellStory()
	h.writeSaves()
	h.writeBucket(endpoint, location, dir)
}

func TestEveryStoredFormatOpens(t *testing.T) {
	if *writeFormat != "" {
		writeFixture(t, filepath.Join("testdata", "formats", *writeFormat))
	}
	dirs, err := filepath.Glob("testdata/formats/*")
	require.NoError(t, err)
	require.NotEmpty(t, dirs)
	for _, dir := range dirs {
		data := t.TempDir()
		require.NoError(t, os.CopyFS(data, os.DirFS(filepath.Join(dir, "data"))))
		text, err := os.ReadFile(filepath.Join(dir, "digests.json"))
		require.NoError(t, err)
		var want map[string]string
		require.NoError(t, json.Unmarshal(text, &want))

		// Insecure, because QEMU, which runs this for arm64, cannot tell whose a connection is.
		h := start(t, server.Config{Data: data, Insecure: true})
		require.Equal(t, want, h.digests())
		if filepath.Base(dir) != "1" {
			h.requireFormat2(dir, want)
		}
		require.True(t, h.stepWith(lastContribution, values("w", 5)).GetRepeated(), "receipts still match their requests")
		require.Equal(t, []float64{-2}, h.w("fed", nil))

		export, err := os.ReadFile(filepath.Join(dir, "export.safetensors"))
		require.NoError(t, err)
		require.NoError(t, second(h.tryImport(&pb.ImportRequest{Session: "imported"}, export)))
		require.Equal(t, want["Story@5"], h.digest("imported", nil))
		require.Equal(t, "later", string(h.state("imported", nil).GetExtra()))
		h.stepEverything("imported", 5, 7)
		h.stepEverything("Story", 5, 7)
		require.Equal(t, h.state("Story", nil).String(), h.state("imported", nil).String())
	}
}
